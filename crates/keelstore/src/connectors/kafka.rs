//! Apache Kafka as the engine's streams, through librdkafka.
//!
//! No consumer group tracks the read position. Partitions are assigned explicitly at the offsets in
//! the catalog, and what `consumer_group` commits to the broker is never read back.

mod allowed;
mod client;
mod describe;
mod oauth;
mod producer;
mod proto_file;
mod reader;
mod registry;
mod settings;
mod topic;

use std::sync::Arc;

use async_trait::async_trait;
use keelstore_catalog::{Registry, TopicAddress};
use keelstore_core::{Error, Result};
use keelstore_engine::{Producer, Streams, Topic};
use keelstore_formats::{ProtoFiles, RegisteredSchema};

use super::files::Folder;
use super::http::Http;
use crate::platform::blocking::blocking;
use crate::platform::tls::Trust;
use client::{Access, Client};

pub struct Kafka {
    access: Access,
}

impl Kafka {
    pub fn new(folder: Folder, trust: Trust, memory_bytes: u64) -> Self {
        // librdkafka decompresses a whole answer at once, and records can shrink several hundredfold.
        let fetch_bytes = (memory_bytes / 2048).clamp(64 << 10, 16 << 20);
        Self {
            access: Access { http: Arc::new(Http::new(trust.clone())), folder, trust, fetch_bytes },
        }
    }
}

#[async_trait]
impl Streams for Kafka {
    fn check(&self, address: &TopicAddress, registry: &Registry) -> Result<()> {
        registry::check(registry)?;
        topic::pattern_of(address)?;
        oauth::Tokens::of(address)?;
        // A client without brokers connects to nothing, but still reads its certificates.
        let alone = TopicAddress { brokers: String::new(), ..address.clone() };
        Client::new(&alone, &self.access, false)
            .map(drop)
            .map_err(|error| Error::invalid(error.message))
    }

    async fn schema(
        &self,
        registry: &Registry,
        subject: &str,
        id: u32,
    ) -> Result<RegisteredSchema> {
        self.access.http.schema(registry, subject, id).await
    }

    async fn proto_files(&self, path: &str) -> Result<ProtoFiles> {
        let (folder, path) = (self.access.folder.clone(), path.to_owned());
        blocking(move || proto_file::read(folder, &path)).await
    }

    async fn producer(&self, address: &TopicAddress, name: &str) -> Result<Box<dyn Producer>> {
        Ok(Box::new(producer::KafkaProducer::open(address, &self.access, name).await?))
    }

    async fn register(&self, registry: &Registry, subject: &str, schema: &str) -> Result<u32> {
        self.access.http.register(registry, subject, schema).await
    }

    fn topic(&self, address: &TopicAddress) -> Arc<dyn Topic> {
        Arc::new(topic::KafkaTopic::new(address, &self.access))
    }
}
