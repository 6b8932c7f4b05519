//! A librdkafka consumer of one topic, or of the topics that a pattern has matched.

use std::fmt::Display;
use std::ops::Deref;
use std::time::Duration;

use keelstore_catalog::TopicAddress;
use keelstore_core::{Error, Result};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, ClientContext};

use super::oauth::{self, Token};
use super::{allowed, settings};
use crate::connectors::files::Folder;
use crate::connectors::http::Http;
use crate::platform::tls::Trust;
use rdkafka::{Offset, TopicPartitionList};
use std::collections::HashMap;
use std::sync::Arc;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Access {
    /// The folder from which certificates may be read.
    pub folder: Folder,
    pub trust: Trust,
    pub http: Arc<Http>,
    /// How many compressed bytes a client asks a broker for at once.
    pub fetch_bytes: u64,
}

pub struct Client {
    consumer: Option<BaseConsumer<LastFailure>>,
    pub address: TopicAddress,
    /// The place of each topic in the address.
    places: HashMap<String, usize>,
    token: Mutex<Option<Arc<Token>>>,
}

/// The cause of the last connection failure, which librdkafka reports only in its log.
#[derive(Default)]
pub struct LastFailure(Mutex<Option<String>>);

impl ClientContext for LastFailure {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        if facility == "FAIL" {
            *self.0.lock() =
                Some(line.split_once("]: ").map_or(line, |(_, cause)| cause).to_owned());
        }
    }
}

impl ConsumerContext for LastFailure {}

impl LastFailure {
    pub fn take(&self) -> Option<String> {
        self.0.lock().take()
    }
}

impl Access {
    /// Adds an address's own settings, and what its protocol needs.
    pub fn configure(
        &self,
        mut config: ClientConfig,
        address: &TopicAddress,
    ) -> Result<ClientConfig> {
        let Self { folder, trust, .. } = self;
        for (name, value) in &address.settings {
            let value = allowed::value(name, value.text()?, folder)?;
            if !name.starts_with(oauth::PREFIX) {
                config.set(name, value);
            }
        }
        let protocol = config.get("security.protocol").unwrap_or_default().to_ascii_lowercase();
        // OpenSSL's own error does not name the file.
        for (name, path) in address.settings.iter().filter(|it| it.0.ends_with(".location")) {
            let path = path.text()?;
            if protocol.ends_with("ssl") && !folder.resolve(path)?.exists() {
                let cause = format!("\"kafka.{name}\": there is no file {path:?} under --files");
                return Err(Error::unavailable(cause));
            }
        }
        // The OpenSSL that is built in does not know where the system keeps its authorities.
        if protocol.ends_with("ssl")
            && !address.settings.keys().any(|name| name.starts_with("ssl.ca."))
            && let authorities = trust.as_pem()
            && !authorities.is_empty()
        {
            config.set("ssl.ca.pem", authorities);
        }
        // Require a mechanism: librdkafka's default is Kerberos, which runs a program.
        if protocol.starts_with("sasl")
            && !address.settings.keys().any(|name| name.starts_with("sasl.mechanism"))
        {
            return Err(Error::invalid(
                "SASL needs \"kafka.sasl.mechanism\": 'PLAIN', 'SCRAM-SHA-256', 'SCRAM-SHA-512' or 'OAUTHBEARER'",
            ));
        }
        Ok(config)
    }
}

pub fn cannot_start(error: KafkaError) -> Error {
    // Report only the cause, because the whole error would reveal the setting's value.
    let cause =
        if let KafkaError::ClientConfig(_, cause, ..) = error { cause } else { error.to_string() };
    Error::unavailable(format!("cannot start a Kafka client: {cause}"))
}

impl Client {
    /// With `sees_uncommitted`, the offsets that the client is told count the records of open transactions.
    pub fn new(address: &TopicAddress, access: &Access, sees_uncommitted: bool) -> Result<Self> {
        let mut config = settings::consumer(&address.brokers);
        // librdkafka wants the first to be at least the second. A broker sends a larger batch all the same.
        for name in ["fetch.max.bytes", "message.max.bytes"] {
            config.set(name, access.fetch_bytes.to_string());
        }
        if sees_uncommitted {
            config.set("isolation.level", "read_uncommitted");
        }
        let mut config = access.configure(config, address)?;
        if let Some(group) = &address.group {
            config.set("group.id", group);
        }
        let consumer = config.create_with_context(LastFailure::default()).map_err(cannot_start)?;
        let places = address.topics().iter().cloned().zip(0..).collect();
        Ok(Self {
            consumer: Some(consumer),
            address: address.clone(),
            places,
            token: Mutex::default(),
        })
    }

    pub fn use_token(&self, token: Option<Arc<Token>>) -> Result<()> {
        let mut own = self.token.lock();
        if let Some(token) =
            token.filter(|token| own.as_ref().is_none_or(|own| !Arc::ptr_eq(own, token)))
        {
            token.give_to(self.client())?;
            *own = Some(token);
        }
        Ok(())
    }

    /// Drains the events that would otherwise pile up, and returns the cause of any connection
    /// failure among them.
    pub fn take_news(&self) -> Option<String> {
        // Poll repeatedly: a log line is an event too, but `poll` returns `None` for it.
        for _ in 0..64 {
            while self.poll(Duration::ZERO).is_some() {}
        }
        self.context().take()
    }

    pub fn has(&self, topic: &str) -> bool {
        self.places.contains_key(topic)
    }

    /// The number by which the source knows a partition of one of its topics.
    #[inline]
    pub fn number(&self, topic: &str, partition: i32) -> i32 {
        if self.places.len() == 1 {
            partition
        } else {
            TopicAddress::first_number(self.places[topic]) + partition
        }
    }

    pub fn list(
        &self,
        offsets: impl IntoIterator<Item = (i32, Offset)>,
    ) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (number, offset) in offsets {
            let (topic, partition) = self.address.partition(number);
            list.add_partition_offset(topic, partition, offset)
                .map_err(|error| self.outage(error))?;
        }
        Ok(list)
    }

    pub fn outage(&self, cause: impl Display) -> Error {
        let TopicAddress { brokers, topic, .. } = &self.address;
        Error::unavailable(format!("cannot read topic {topic:?} from {brokers}: {cause}"))
    }
}

impl Deref for Client {
    type Target = BaseConsumer<LastFailure>;

    fn deref(&self) -> &Self::Target {
        self.consumer.as_ref().expect("it is taken only when dropped")
    }
}

impl Drop for Client {
    /// Closes the consumer on another thread, because that can block for as long as the broker is
    /// down. There is nothing to commit, so nobody waits for the thread, and the process may end
    /// first.
    fn drop(&mut self) {
        let consumer = self.consumer.take();
        let _ = std::thread::Builder::new().name("kafka-close".to_owned()).spawn(|| drop(consumer));
    }
}
