//! The settings for exactly-once reading and writing. The benchmark's plain clients share this file.

use rdkafka::ClientConfig;

pub fn consumer(brokers: &str) -> ClientConfig {
    ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("client.id", "keelstore")
        // librdkafka needs a group id to assign partitions. The group is never joined.
        .set("group.id", "keelstore")
        .set("isolation.level", "read_committed")
        .set("auto.offset.reset", "error")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("check.crcs", "true")
        .set("queued.max.messages.kbytes", "16384")
        // A full queue would otherwise stop fetching for a whole second.
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.wait.max.ms", "100")
        .set("reconnect.backoff.max.ms", "1000")
        .set("socket.nagle.disable", "true")
        .clone()
}

pub fn producer(brokers: &str, transactional_id: &str) -> ClientConfig {
    ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("client.id", "keelstore")
        .set("transactional.id", transactional_id)
        .set("transaction.timeout.ms", "600000")
        .set("message.timeout.ms", "30000")
        // Java's clients place a key in the same partition.
        .set("partitioner", "murmur2")
        .set("compression.type", "lz4")
        .set("queue.buffering.max.kbytes", "32768")
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("reconnect.backoff.max.ms", "1000")
        .set("socket.nagle.disable", "true")
        .clone()
}
