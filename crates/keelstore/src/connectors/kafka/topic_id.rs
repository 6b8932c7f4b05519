//! Fetches a topic's id, which is the only sign that a topic was recreated and refilled. The
//! `rdkafka` crate does not wrap the call that returns it.

use std::ffi::{CStr, CString};

use keelstore_core::Result;
use rdkafka::bindings as rd;
use rdkafka::consumer::Consumer;

use super::client::{Client, REQUEST_TIMEOUT};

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

/// Returns the topic's id, or `None` if the broker is too old to have topic ids.
pub fn topic_id(client: &Client) -> Result<Option<String>> {
    let name = CString::new(client.topic()).map_err(|error| client.outage(error))?;
    let handle = client.client().native_ptr();
    // SAFETY: `handle` lives as long as `client`. librdkafka copies the names, and takes null for
    // default options. Each pointer is checked before use, and those that are read point into
    // `event`, which is freed last.
    let (high, low) = unsafe {
        let queue = Owned(rd::rd_kafka_queue_new(handle), rd::rd_kafka_queue_destroy);
        let names = rd::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let names = Owned(names, rd::rd_kafka_TopicCollection_destroy);
        rd::rd_kafka_DescribeTopics(handle, names.0, std::ptr::null(), queue.0);
        let event = rd::rd_kafka_queue_poll(queue.0, REQUEST_TIMEOUT.as_millis() as i32);
        let event = Owned(event, rd::rd_kafka_event_destroy);
        if event.0.is_null() {
            return Err(client.outage("the broker does not answer"));
        }
        let result = rd::rd_kafka_event_DescribeTopics_result(event.0);
        if result.is_null() || rd::rd_kafka_event_error(event.0) as i32 != 0 {
            return Err(client.outage(
                CStr::from_ptr(rd::rd_kafka_event_error_string(event.0)).to_string_lossy(),
            ));
        }
        let mut count = 0;
        let topics = rd::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count == 0 {
            return Err(client.outage("the broker did not describe it"));
        }
        let error = rd::rd_kafka_TopicDescription_error(*topics);
        if !error.is_null() && rd::rd_kafka_error_code(error) as i32 != 0 {
            return Err(
                client.outage(CStr::from_ptr(rd::rd_kafka_error_string(error)).to_string_lossy())
            );
        }
        let id = rd::rd_kafka_TopicDescription_topic_id(*topics);
        (rd::rd_kafka_Uuid_most_significant_bits(id), rd::rd_kafka_Uuid_least_significant_bits(id))
    };
    Ok(((high, low) != (0, 0)).then(|| format!("{high:016x}{low:016x}")))
}
