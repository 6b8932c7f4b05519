//! A real Kafka Connect worker with Debezium, on loopback.

use std::fs;
use std::process::{Child, Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::broker::{Broker, reserve_address};
use super::postgresql::{PostgreSQL, log, spawn_logged};
use super::server::{eventually, tool};

const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

pub struct Connect {
    process: Child,
    folder: TempDir,
    pub address: String,
}

impl Connect {
    /// Starts the worker. It takes some seconds to become ready, and `add` waits for that.
    pub fn start(broker: &Broker) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), reserve_address().1);
        let properties = format!(
            "bootstrap.servers={}\nlisteners=http://{address}\nplugin.discovery=service_load\n\
             key.converter={JSON_CONVERTER}\nvalue.converter={JSON_CONVERTER}\n\
             offset.storage.file.filename=offsets\n",
            broker.address
        );
        fs::write(folder.path().join("properties"), properties).unwrap();
        let mut java = Command::new("java");
        java.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp"])
            .arg(tool("debezium/lib").join("*"))
            .args(["org.apache.kafka.connect.cli.ConnectStandalone", "properties"]);
        Self { process: spawn_logged(&mut java, folder.path()), folder, address }
    }

    /// Adds a connector for the schema `public`. Its topics' names start with `name`.
    pub fn add(&mut self, name: &str, database: &PostgreSQL, settings: Value) {
        let mut config = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1", "database.port": database.port,
            "database.user": "postgres", "database.dbname": "postgres",
            "plugin.name": "pgoutput", "slot.name": name, "publication.name": name,
            "topic.prefix": name, "schema.include.list": "public", "poll.interval.ms": 50,
            "key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER,
            "skipped.operations": "none", "value.converter.replace.null.with.default": false,
        });
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        eventually("Kafka Connect is up", || {
            assert!(self.process.try_wait().unwrap().is_none(), "Kafka Connect has ended");
            log(&self.folder).contains("Kafka Connect started").then_some(())
        });
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        let request = agent.put(format!("http://{}/connectors/{name}/config", self.address));
        request.content_type("application/json").send(config.to_string()).unwrap();
    }
}

impl Drop for Connect {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            let log = log(&self.folder);
            let errors =
                log.lines().filter(|line| line.contains("ERROR") || line.contains("Caused"));
            eprintln!("Kafka Connect's errors:\n{}", errors.collect::<Vec<_>>().join("\n"));
        }
    }
}
