//! The stand-ins for a schema registry and a token endpoint, and Confluent's serializers. All are in `registry.py`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use super::server::tool;

pub struct Registry {
    process: Child,
    answers: BufReader<ChildStdout>,
    pub url: String,
}

impl Registry {
    /// Starts the registry. `login` is either empty, or a user and a password.
    pub fn start(login: &[&str]) -> Self {
        let mut process = Command::new(tool("python/bin/python"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/support/registry.py"))
            .args(login)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut registry = Self { process, answers, url: String::new() };
        registry.url = serde_json::from_value(registry.answer()).unwrap();
        registry
    }

    fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("registry.py has failed, and says why on stderr")
    }

    fn ask(&mut self, request: Value) -> Value {
        writeln!(self.process.stdin.as_ref().unwrap(), "{request}").unwrap();
        self.answer()
    }

    /// Registers the schema for the topic's `key` or `value`, and returns the encoded record.
    /// `references` maps each referenced type's name to the subject whose first version defines it.
    /// Bytes in the record are written as `{"base64": …}`.
    pub fn write(
        &mut self,
        (topic, part): (&str, &str),
        schema: &Value,
        references: Value,
        record: Value,
    ) -> Vec<u8> {
        let bytes = self.ask(json!({"write": [topic, part, schema, record, references]}));
        serde_json::from_value(bytes).unwrap()
    }

    /// Decodes a key or a value with Confluent's deserializer.
    pub fn read(&mut self, topic: &str, record: &[u8]) -> Value {
        self.ask(json!({"read": [topic, record]}))
    }

    /// Like `write`. `files` maps the names of `.proto` files to their texts.
    pub fn write_protobuf(
        &mut self,
        (topic, part): (&str, &str),
        files: Value,
        message: &str,
        value: Value,
    ) -> Vec<u8> {
        serde_json::from_value(self.ask(json!({"protobuf": [topic, part, files, message, value]})))
            .unwrap()
    }

    /// Starts to copy topics of Kafka Connect's JSON with schemas into other topics, as Avro.
    /// `twins` has the pairs of topics.
    pub fn relay(&mut self, brokers: &str, twins: impl Iterator<Item = (String, String)>) {
        self.ask(json!({"relay": [brokers, twins.collect::<Value>()]}));
    }

    /// Registers a schema without the serializer, and returns its id.
    pub fn register(&mut self, subject: &str, schema: &Value, references: Value) -> u32 {
        serde_json::from_value(self.ask(json!({"register": [subject, {"schema": schema.to_string(), "references": references}]})))
            .unwrap()
    }

    /// Makes the registry miss this many look-ups of ids, as a replica that lags would.
    pub fn miss_next(&mut self, count: u32) {
        self.ask(json!({"misses": count}));
    }

    /// The paths of the look-ups of ids and the requests for tokens so far.
    pub fn asked(&mut self) -> Vec<String> {
        serde_json::from_value(self.ask(json!({"asked": null}))).unwrap()
    }

    /// Makes the registry answer every request with this status. With 0 it hangs up instead.
    pub fn set_outage(&mut self, status: Option<u16>) {
        self.ask(json!({"outage": status}));
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
