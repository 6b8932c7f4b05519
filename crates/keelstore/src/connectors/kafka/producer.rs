//! A sink's transactional producer.
//!
//! The sink's name is both its transactional id and a consumer group. Its marker is the metadata of that group's offset
//! in the topic's first partition, which Kafka commits with the transaction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use keelstore_catalog::TopicAddress;
use keelstore_core::{Error, Result};
use keelstore_engine::Producer;
use keelstore_formats::{Records, excerpt};
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext};
use rdkafka::types::{RDKafkaErrorCode, RDKafkaRespErr};
use rdkafka::{ClientConfig, ClientContext, Offset};

use super::client::{Access, Client, LastFailure, REQUEST_TIMEOUT, cannot_start};
use super::oauth::{TokenSource, Tokens};
use super::settings;
use crate::platform::blocking::blocking;

/// How long a record or a step of a transaction may take.
const WAIT_MAX: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Reports {
    connection: LastFailure,
    /// The error of the first record that could not be delivered.
    undelivered: Mutex<Option<KafkaError>>,
}

impl ClientContext for Reports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        self.connection.log(level, facility, line);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.undelivered.lock().get_or_insert_with(|| error.clone());
        }
    }
}

struct Clients {
    /// It is taken only when dropped.
    producer: Option<BaseProducer<Reports>>,
    group: Client,
}

pub struct KafkaProducer {
    clients: Arc<Clients>,
    tokens: TokenSource,
    is_in_a_transaction: bool,
}

impl Drop for Clients {
    /// Aborts an open transaction, which would hold up the topic's readers. That can block, so it has its own thread.
    fn drop(&mut self) {
        let Some(producer) = self.producer.take() else { return };
        let abort = move || {
            producer.purge(rdkafka::producer::PurgeConfig::default().queue().inflight());
            let _ = producer
                .flush(REQUEST_TIMEOUT)
                .and_then(|()| producer.abort_transaction(REQUEST_TIMEOUT));
        };
        let _ = std::thread::Builder::new().name("kafka-close".to_owned()).spawn(abort);
    }
}

impl Clients {
    fn producer(&self) -> &BaseProducer<Reports> {
        self.producer.as_ref().expect("it has not been dropped")
    }

    fn failed(&self, error: KafkaError) -> Error {
        let (reports, TopicAddress { brokers, topic, .. }) =
            (self.producer().context(), &self.group.address);
        let error = reports.undelivered.lock().take().unwrap_or(error);
        let news = reports
            .connection
            .take()
            .or_else(|| self.group.take_news())
            .map(|cause| format!("; {cause}"));
        let message = format!(
            "cannot write to topic {topic:?} at {brokers}: {error}{}",
            news.unwrap_or_default()
        );
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::MessageSizeTooLarge) => Error::too_large(format!(
                "{message}; raise the topic's max.message.bytes, and the sink's \"kafka.message.max.bytes\""
            )),
            _ => Error::unavailable(message),
        }
    }

    fn has_topic(&self) -> Result<bool> {
        let all = self
            .group
            .fetch_metadata(Some(&self.group.address.topic), REQUEST_TIMEOUT)
            .map_err(|it| self.failed(it))?;
        Ok(all
            .topics()
            .iter()
            .all(|it| it.error() != Some(RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART)))
    }

    /// Polls until `is_done` returns true, or a record has failed.
    fn wait(&self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let started = Instant::now();
        while !is_done() {
            self.producer().poll(POLL_INTERVAL);
            if self.producer().context().undelivered.lock().is_some()
                || started.elapsed() > WAIT_MAX
            {
                return Err(self.failed(KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut)));
            }
        }
        Ok(())
    }

    fn send(&self, records: &Records) -> Result<()> {
        for (key, payload) in records.iter() {
            let record =
                || BaseRecord { payload, ..BaseRecord::to(&self.group.address.topic).key(key) };
            let mut sent = self.producer().send(record()).map_err(|it| it.0);
            let is_full = |sent: &Result<(), KafkaError>| {
                *sent == Err(KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull))
            };
            if is_full(&sent) {
                self.wait(|| {
                    sent = self.producer().send(record()).map_err(|it| it.0);
                    !is_full(&sent)
                })?;
            }
            sent.map_err(|error| {
                self.failed(error)
                    .at(format_args!("key {}", excerpt(&String::from_utf8_lossy(key))))
            })?;
        }
        Ok(())
    }

    fn commit(&self, marker: &str) -> Result<()> {
        let (producer, offsets) = (self.producer(), self.group.list([(0, Offset::Offset(0))])?);
        offsets.elements()[0].set_metadata(marker);
        let group = self.group.group_metadata().expect("the client has a group");
        // The library's own flush looks only ten times a second.
        self.wait(|| producer.in_flight_count() == 0)?;
        producer
            .send_offsets_to_transaction(&offsets, &group, WAIT_MAX)
            .map_err(|it| self.failed(it))?;
        producer.commit_transaction(WAIT_MAX).map_err(|it| self.failed(it))
    }
}

impl KafkaProducer {
    /// Creates the topic if there is none, and fences every earlier producer of this name.
    pub async fn open(address: &TopicAddress, access: &Access, name: &str) -> Result<Self> {
        let group = Client::new(
            &TopicAddress { group: Some(name.to_owned()), ..address.clone() },
            access,
            false,
        )?;
        let config = access.configure(settings::producer(&address.brokers, name), address)?;
        let producer = Some(config.create_with_context(Reports::default()).map_err(cannot_start)?);
        let tokens = TokenSource { http: access.http.clone(), tokens: Tokens::of(address) };
        let own = Self {
            clients: Arc::new(Clients { producer, group }),
            tokens,
            is_in_a_transaction: false,
        };
        if !own.call(Clients::has_topic).await? {
            let config = access.configure(
                ClientConfig::new().set("bootstrap.servers", &address.brokers).clone(),
                address,
            )?;
            own.create_topic(
                config.create_with_context(LastFailure::default()).map_err(cannot_start)?,
            )
            .await?;
        }
        own.call(|clients| {
            clients.producer().init_transactions(WAIT_MAX).map_err(|it| clients.failed(it))
        })
        .await
        .map(|()| own)
    }

    async fn create_topic(&self, admin: AdminClient<LastFailure>) -> Result<()> {
        self.tokens.current().await?.iter().try_for_each(|token| token.give_to(admin.inner()))?;
        // -1 is the broker's default.
        let topic =
            NewTopic::new(&self.clients.group.address.topic, -1, TopicReplication::Fixed(-1))
                .set("cleanup.policy", "compact");
        let options = AdminOptions::new()
            .request_timeout(Some(WAIT_MAX))
            .operation_timeout(Some(REQUEST_TIMEOUT));
        let created = admin.create_topics([&topic], &options).await;
        blocking(move || {
            drop(admin);
            Ok(())
        })
        .await?;
        match created.map_err(|it| self.clients.failed(it))?.pop() {
            Some(Err((_, code))) if code != RDKafkaErrorCode::TopicAlreadyExists => {
                Err(self.clients.failed(KafkaError::AdminOp(code)).at("the topic does not exist"))
            }
            _ => Ok(()),
        }
    }

    async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Clients) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (clients, token) = (self.clients.clone(), self.tokens.current().await?);
        token.iter().try_for_each(|token| token.give_to(clients.producer().client()))?;
        clients.group.use_token(token)?;
        blocking(move || job(&clients)).await
    }

    fn begin(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.is_in_a_transaction, true) {
            true => Ok(()),
            false => {
                self.clients.producer().begin_transaction().map_err(|it| self.clients.failed(it))
            }
        }
    }
}

#[async_trait]
impl Producer for KafkaProducer {
    async fn marker(&mut self) -> Result<Option<String>> {
        self.call(|clients| {
            let asked = clients.group.list([(0, Offset::Invalid)])?;
            let found = clients
                .group
                .committed_offsets(asked, WAIT_MAX)
                .map_err(|it| clients.failed(it))?;
            let first = &found.elements()[0];
            first.error().map_err(|it| clients.failed(it))?;
            Ok((first.offset() != Offset::Invalid).then(|| first.metadata().to_owned()))
        })
        .await
    }

    async fn send(&mut self, records: Records) -> Result<()> {
        self.begin()?;
        self.call(move |clients| clients.send(&records)).await
    }

    async fn commit(&mut self, marker: String) -> Result<()> {
        self.begin()?;
        // Without a coordinator, the library sends the offsets with no time limit. If that call still commits, the
        // next producer finds its marker.
        let commit =
            tokio::time::timeout(2 * WAIT_MAX, self.call(move |clients| clients.commit(&marker)));
        commit.await.map_err(|_| {
            self.clients.failed(KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut))
        })??;
        // Nothing else drains the consumer's events.
        self.clients.group.take_news();
        self.is_in_a_transaction = false;
        Ok(())
    }
}
