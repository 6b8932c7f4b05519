//! A real Apache Kafka broker on loopback, and the clients that feed it.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::executor::block_on;
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::server::{eventually, tool};

pub const WAIT: Duration = Duration::from_secs(60);

pub struct Broker {
    process: Child,
    folder: TempDir,
    pub address: String,
}

/// Reserves a free address. It refuses connections, and nothing else can bind it until the socket
/// is dropped.
pub fn reserve_address() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

fn java(folder: &TempDir) -> Command {
    let log = File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
    let mut command = Command::new("java");
    command.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp"]).arg(tool("kafka/lib").join("*"));
    command.current_dir(folder.path()).stdout(log.try_clone().unwrap()).stderr(log);
    command
}

fn spawn(folder: &TempDir) -> Child {
    java(folder).args(["kafka.Kafka", "server.properties"]).spawn().expect("Java 17 is needed")
}

impl Broker {
    /// One broker for the tests that are running. It stops when the last of them ends.
    pub fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Broker>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock();
        let broker = running.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *running = Arc::downgrade(&broker);
        broker
    }

    pub fn start() -> Self {
        Self::with([], "", &[]).0
    }

    /// Starts a broker with an extra listener for each of these protocols, and returns their
    /// addresses.
    pub fn with<const N: usize>(
        protocols: [&str; N],
        properties: &str,
        format_options: &[&str],
    ) -> (Self, [String; N]) {
        let folder = tempfile::tempdir().unwrap();
        let mut sockets = Vec::new();
        let mut reserve = || {
            let (socket, address) = reserve_address();
            sockets.push(socket);
            address
        };
        let (address, controller, others) = (reserve(), reserve(), protocols.map(|_| reserve()));
        let listeners: String =
            protocols.iter().zip(&others).map(|(name, at)| format!(",{name}://{at}")).collect();
        let protocols = protocols.map(|name| format!(",{name}:{name}")).concat();
        // Records with fixed timestamps must not expire, and compaction must not take long to
        // start.
        let properties = format!(
            "process.roles=broker,controller\nnode.id=1\nlog.dirs=data\n\
             listeners=PLAINTEXT://{address},CONTROLLER://{controller}{listeners}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT{protocols}\n\
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters=1@{controller}\n\
             offsets.topic.replication.factor=1\noffsets.topic.num.partitions=1\n\
             transaction.state.log.replication.factor=1\ntransaction.state.log.min.isr=1\n\
             transaction.state.log.num.partitions=1\nauto.create.topics.enable=false\n\
             log.retention.ms=-1\nlog.cleaner.backoff.ms=200\n\
             log.cleaner.dedupe.buffer.size=4194304\n{properties}"
        );
        fs::write(folder.path().join("server.properties"), properties).unwrap();
        let format = [
            "kafka.tools.StorageTool",
            "format",
            "-t",
            "a2VlbHN0b3JlLXRlc3RzAA",
            "-c",
            "server.properties",
        ];
        let formatted = java(&folder).args(format).args(format_options).status();
        assert!(formatted.expect("Java 17 is needed").success());
        drop(sockets);
        let mut broker = Self { process: spawn(&folder), folder, address };
        broker.wait_until_up();
        (broker, others)
    }

    fn wait_until_up(&mut self) {
        let admin = self.admin();
        eventually("the broker answers", || {
            let log = || fs::read_to_string(self.folder.path().join("log")).unwrap();
            assert!(self.process.try_wait().unwrap().is_none(), "the broker ended: {}", log());
            admin
                .inner()
                .fetch_metadata(None, Duration::from_secs(1))
                .ok()
                .filter(|all| !all.brokers().is_empty())
        });
    }

    pub fn file(&self, name: &str) -> std::path::PathBuf {
        self.folder.path().join(name)
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    pub fn restart(&mut self) {
        self.process = spawn(&self.folder);
        self.wait_until_up();
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.address).set("reconnect.backoff.max.ms", "200");
        config
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    fn wait_for_partitions(&self, topic: &str, partitions: i32) {
        let admin = self.admin();
        for partition in 0..partitions {
            eventually("the partition has a leader", || {
                admin.inner().fetch_watermarks(topic, partition, Duration::from_secs(1)).ok()
            });
        }
    }

    pub fn create_topic(&self, topic: &str, partitions: i32) {
        self.create_topic_with(topic, partitions, &[]);
    }

    pub fn create_topic_with(&self, topic: &str, partitions: i32, config: &[(&str, &str)]) {
        let (admin, mut new) =
            (self.admin(), NewTopic::new(topic, partitions, TopicReplication::Fixed(1)));
        new.config = config.to_vec();
        // The name of a deleted topic takes a moment to be free.
        eventually("the topic is created", || {
            block_on(admin.create_topics([&new], &AdminOptions::new())).ok()?.remove(0).ok()
        });
        self.wait_for_partitions(topic, partitions);
    }

    pub fn delete_topic(&self, topic: &str) {
        block_on(self.admin().delete_topics(&[topic], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
    }

    pub fn set_partitions(&self, topic: &str, partitions: i32) {
        let new = NewPartitions::new(topic, partitions as usize);
        block_on(self.admin().create_partitions([&new], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        self.wait_for_partitions(topic, partitions);
    }

    fn partitions(&self, topic: &str) -> i32 {
        let metadata = self.admin().inner().fetch_metadata(Some(topic), WAIT).unwrap();
        metadata.topics()[0].partitions().len() as i32
    }

    /// Deletes the records before `offset` in every partition.
    pub fn delete_records_before(&self, topic: &str, offset: i64) {
        let mut list = TopicPartitionList::new();
        for partition in 0..self.partitions(topic) {
            list.add_partition_offset(topic, partition, Offset::Offset(offset)).unwrap();
        }
        block_on(self.admin().delete_records(&list, &AdminOptions::new())).unwrap();
    }

    /// Returns an idempotent producer, so that the topic itself holds each record once.
    pub fn producer(&self) -> BaseProducer {
        self.config().set("enable.idempotence", "true").create().unwrap()
    }

    pub fn produce(
        &self,
        topic: &str,
        partition: i32,
        values: impl IntoIterator<Item = impl AsRef<str>>,
    ) {
        let producer = self.producer();
        for value in values {
            send(&producer, topic, partition, None, Some(value.as_ref()));
        }
        producer.flush(WAIT).unwrap();
    }

    /// Produces records, given as keys and values, that all have the same timestamp.
    pub fn produce_at(
        &self,
        (topic, partition): (&str, i32),
        millis: i64,
        records: impl IntoIterator<Item = (String, Option<String>)>,
    ) {
        let producer = self.producer();
        for (key, value) in records {
            let mut record = BaseRecord::to(topic).partition(partition).key(&key).timestamp(millis);
            record.payload = value.as_ref();
            producer.send(record).map_err(|(error, _)| error).unwrap();
        }
        producer.flush(WAIT).unwrap();
    }
}

pub fn send(
    producer: &BaseProducer,
    topic: &str,
    partition: i32,
    key: Option<&str>,
    value: Option<&str>,
) {
    let mut record = BaseRecord::<str, str>::to(topic).partition(partition);
    (record.key, record.payload) = (key, value);
    producer.send(record).map_err(|(error, _)| error).unwrap();
    producer.poll(Duration::ZERO);
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}
