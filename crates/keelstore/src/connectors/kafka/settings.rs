//! The consumer settings for exactly-once reading. The benchmark's plain reader shares this file.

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
