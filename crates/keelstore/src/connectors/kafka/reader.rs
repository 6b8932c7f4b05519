//! Fetches a topic's records in batches.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_catalog::Offsets;
use keelstore_core::{Micros, Result};
use keelstore_engine::{Fetched, TopicReader, TopicRecord};
use rdkafka::bindings as rd;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::error::RDKafkaErrorCode::{
    AllBrokersDown, BrokerTransportFailure, GroupAuthorizationFailed, Resolve,
};
use rdkafka::{Message, Offset};
use tokio::time::{Instant, sleep_until};

use super::client::Client;
use super::oauth::TokenSource;
use crate::platform::blocking::blocking;
use keelstore_formats::Header;
use rdkafka::message::BorrowedMessage;
use std::ffi::CStr;
use std::ptr::{null, null_mut};

const FIRST_RECORD_WAIT: Duration = Duration::from_millis(100);
const RECORDS_MAX: usize = 65_536;
const BYTES_MAX: usize = 16 << 20;

/// Each batch costs a sync and a request to the broker, so a busy topic is not fetched more often than this.
const INTERVAL_MIN: Duration = Duration::from_millis(15);

pub struct Reader {
    tokens: Arc<TokenSource>,
    client: Arc<Client>,
    with_headers: bool,
    next_fetch: Instant,
}

impl Reader {
    pub fn new(
        client: Client,
        tokens: Arc<TokenSource>,
        from: &Offsets,
        with_headers: bool,
    ) -> Result<Self> {
        let list =
            client.list(from.iter().map(|(&number, &offset)| (number, Offset::Offset(offset))))?;
        client.assign(&list).map_err(|error| client.outage(error))?;
        Ok(Self { tokens, client: Arc::new(client), with_headers, next_fetch: Instant::now() })
    }
}

#[async_trait]
impl TopicReader for Reader {
    async fn fetch(&mut self) -> Result<Fetched> {
        sleep_until(self.next_fetch).await;
        self.client.use_token(self.tokens.current().await?)?;
        let (client, with_headers, started) =
            (self.client.clone(), self.with_headers, Instant::now());
        let fetched = blocking(move || fetch(&client, with_headers)).await?;
        if fetched.bytes.len() < BYTES_MAX / 16 {
            self.next_fetch = started + INTERVAL_MIN;
        }
        Ok(fetched)
    }
}

/// The crate's own accessor panics on a name that is not UTF-8.
fn headers<'a>(message: &'a BorrowedMessage) -> Vec<Header<'a>> {
    let (mut all, mut name, mut value, mut size, mut found) =
        (null_mut(), null(), null(), 0, Vec::new());
    // SAFETY: the pointers point into the message, and each is read only after the call that sets it has succeeded.
    unsafe {
        let has_any = rd::rd_kafka_message_headers(message.ptr(), &mut all) as i32 == 0;
        while has_any
            && rd::rd_kafka_header_get_all(all, found.len(), &mut name, &mut value, &mut size)
                as i32
                == 0
        {
            found.push((
                CStr::from_ptr(name).to_bytes(),
                (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size)),
            ));
        }
    }
    found
}

/// Waits for one record, then takes only what has arrived: batches grow with the backlog, and a
/// quiet topic adds no delay.
fn fetch(client: &Client, with_headers: bool) -> Result<Fetched> {
    let (mut fetched, mut wait) = (Fetched::default(), FIRST_RECORD_WAIT);
    while fetched.records.len() < RECORDS_MAX
        && fetched.bytes.len() < BYTES_MAX
        && let Some(message) = client.poll(wait)
    {
        let message = match message {
            Ok(message) => message,
            // These errors concern one connection, which librdkafka retries by itself. Other
            // brokers may be fine, and the source notices a real outage when it next asks for the
            // topic's state.
            Err(KafkaError::MessageConsumption(
                BrokerTransportFailure | Resolve | AllBrokersDown,
            )) => break,
            // librdkafka looks for the group's coordinator, which this consumer never needs.
            Err(KafkaError::MessageConsumption(GroupAuthorizationFailed)) => break,
            // After this error the source restarts from the catalog's offsets. It then compares
            // them with the broker's, which distinguishes lost records from an outage.
            Err(error) => return Err(client.outage(error)),
        };
        let mut keep = |bytes: &[u8]| {
            fetched.bytes.extend_from_slice(bytes);
            fetched.bytes.len() - bytes.len()..fetched.bytes.len()
        };
        let (key, value) = (message.key().map(&mut keep), message.payload().map(&mut keep));
        let headers = if with_headers { headers(&message) } else { Vec::new() };
        let headers =
            headers.into_iter().map(|(name, value)| (keep(name), value.map(&mut keep))).collect();
        let partition = match client.address.topics() {
            [_] => message.partition(),
            _ => client.number(message.topic(), message.partition()),
        };
        // SAFETY: the message is alive, and the crate does not wrap this call.
        let leader_epoch = unsafe { rd::rd_kafka_message_leader_epoch(message.ptr()) };
        fetched.records.push(TopicRecord {
            partition,
            offset: message.offset(),
            leader_epoch: (leader_epoch >= 0).then_some(leader_epoch),
            timestamp: message
                .timestamp()
                .to_millis()
                .map(|millis| Micros(millis.saturating_mul(1000))),
            key,
            value,
            headers,
        });
        fetched.offsets.insert(partition, message.offset() + 1);
        wait = Duration::ZERO;
    }
    // The consumer's position also moves past transaction markers, which `poll` never returns.
    for position in client.position().map_err(|error| client.outage(error))?.elements() {
        if let Offset::Offset(offset) = position.offset() {
            let next = fetched
                .offsets
                .entry(client.number(position.topic(), position.partition()))
                .or_insert(offset);
            *next = offset.max(*next);
        }
    }
    Ok(fetched)
}
