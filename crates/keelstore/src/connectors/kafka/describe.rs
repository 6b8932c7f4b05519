//! Asks for a topic's id and its settings. The `rdkafka` crate does not wrap these calls for a
//! consumer.

use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use keelstore_core::Result;
use rdkafka::bindings as rd;
use rdkafka::consumer::Consumer;
use rdkafka::types::{RDKafkaErrorCode, RDKafkaResourceType};

use super::client::{Client, REQUEST_TIMEOUT};
use std::collections::HashMap;

/// Kafka's default `delete.retention.ms`.
const TOMBSTONE_RETENTION: Duration = Duration::from_hours(24);

/// A pointer from librdkafka, with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from the constructor that this function belongs to.
            unsafe { self.1(self.0) }
        }
    }
}

/// Copies a C string. A null pointer gives empty text.
///
/// # Safety
/// `text` is null, or points to a C string.
unsafe fn copied(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller promises it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Sends a request about some topics, and returns the answer, which is not null. `send` gets
/// the client's handle, the topics' names, and the queue for the answer.
fn ask(
    client: &Client,
    topics: &[String],
    send: impl FnOnce(*mut rd::rd_kafka_t, &mut [*const c_char], *mut rd::rd_kafka_queue_t),
) -> Result<Owned<rd::rd_kafka_event_t>> {
    let names = topics
        .iter()
        .map(|it| CString::new(it.as_str()))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| client.outage(error))?;
    let handle = client.client().native_ptr();
    // SAFETY: `handle` lives as long as `client`, and the event is checked before it is used.
    unsafe {
        let queue = Owned(rd::rd_kafka_queue_new(handle), rd::rd_kafka_queue_destroy);
        send(handle, &mut Vec::from_iter(names.iter().map(|it| it.as_ptr())), queue.0);
        let event = rd::rd_kafka_queue_poll(queue.0, REQUEST_TIMEOUT.as_millis() as i32);
        let event = Owned(event, rd::rd_kafka_event_destroy);
        if event.0.is_null() {
            return Err(client.outage("the broker does not answer"));
        } else if rd::rd_kafka_event_error(event.0) as i32 != 0 {
            return Err(client.outage(copied(rd::rd_kafka_event_error_string(event.0))));
        }
        Ok(event)
    }
}

/// Returns the topics' ids with commas between them. An id is the only sign that a topic was recreated and
/// refilled. It is `None` if the broker is too old to have topic ids.
pub fn topic_ids(client: &Client) -> Result<Option<String>> {
    let (topics, mut ids) = (client.address.topics(), HashMap::new());
    if topics.is_empty() {
        return Ok(None);
    }
    // SAFETY: librdkafka copies the names, and takes null for default options. The pointers that are
    // read point into `event`, which is the answer to this request and is freed last.
    unsafe {
        let event = ask(client, topics, |handle, names, queue| {
            let names =
                rd::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
            let names = Owned(names, rd::rd_kafka_TopicCollection_destroy);
            rd::rd_kafka_DescribeTopics(handle, names.0, std::ptr::null(), queue);
        })?;
        let (result, mut count) = (rd::rd_kafka_event_DescribeTopics_result(event.0), 0);
        let described = rd::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count < topics.len() {
            return Err(client.outage("the broker did not describe it"));
        }
        for topic in (0..count).map(|nth| *described.add(nth)) {
            let error = rd::rd_kafka_TopicDescription_error(topic);
            match if error.is_null() {
                RDKafkaErrorCode::NoError
            } else {
                rd::rd_kafka_error_code(error).into()
            } {
                RDKafkaErrorCode::NoError => {}
                RDKafkaErrorCode::UnknownTopicOrPartition if client.address.matched.is_some() => {
                    continue;
                }
                _ => return Err(client.outage(copied(rd::rd_kafka_error_string(error)))),
            }
            let id = rd::rd_kafka_TopicDescription_topic_id(topic);
            let (high, low) = (
                rd::rd_kafka_Uuid_most_significant_bits(id),
                rd::rd_kafka_Uuid_least_significant_bits(id),
            );
            if (high, low) == (0, 0) {
                return Ok(None);
            }
            ids.insert(
                copied(rd::rd_kafka_TopicDescription_name(topic)),
                format!("{high:016x}{low:016x}"),
            );
        }
    }
    Ok(Some(
        Vec::from_iter(topics.iter().map(|topic| ids.remove(topic).unwrap_or_default())).join(","),
    ))
}

/// How long the topic keeps a tombstone, or `None` if it is not compacted. A topic whose settings
/// may not be read is taken to be compacted, with Kafka's default.
pub fn tombstone_retention(client: &Client, topic: &str) -> Result<Option<Duration>> {
    // SAFETY: as in `topic_ids`.
    let settings: Vec<_> = unsafe {
        let event = ask(client, &[topic.to_owned()], |handle, names, queue| {
            let topic = rd::rd_kafka_ConfigResource_new(
                RDKafkaResourceType::RD_KAFKA_RESOURCE_TOPIC,
                names[0],
            );
            let topic = Owned(topic, rd::rd_kafka_ConfigResource_destroy);
            rd::rd_kafka_DescribeConfigs(
                handle,
                [topic.0].as_mut_ptr(),
                1,
                std::ptr::null(),
                queue,
            );
        })?;
        let (result, mut count) = (rd::rd_kafka_event_DescribeConfigs_result(event.0), 0);
        let topics = rd::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
        if count == 0 {
            return Err(client.outage("the broker did not describe it"));
        }
        match RDKafkaErrorCode::from(rd::rd_kafka_ConfigResource_error(*topics)) {
            RDKafkaErrorCode::NoError => {}
            RDKafkaErrorCode::UnknownTopicOrPartition if client.address.matched.is_some() => {
                return Ok(None);
            }
            RDKafkaErrorCode::TopicAuthorizationFailed => return Ok(Some(TOMBSTONE_RETENTION)),
            error => return Err(client.outage(error)),
        }
        let entries = rd::rd_kafka_ConfigResource_configs(*topics, &mut count);
        let entries = (0..count).map(|nth| *entries.add(nth));
        entries
            .map(|it| {
                (
                    copied(rd::rd_kafka_ConfigEntry_name(it)),
                    copied(rd::rd_kafka_ConfigEntry_value(it)),
                )
            })
            .collect()
    };
    let value = |name: &str| settings.iter().find(|it| it.0 == name).map(|it| it.1.as_str());
    let millis = value("delete.retention.ms").and_then(|millis| millis.parse().ok());
    let is_compacted = value("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
    Ok(is_compacted.then(|| millis.map_or(TOMBSTONE_RETENTION, Duration::from_millis)))
}
