//! The folders that sources read, as one process sees them.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use keelstore_catalog::RestCatalog;
use keelstore_core::ErrorKind::Unavailable;
use keelstore_core::{Micros, Result};
use keelstore_engine::{Archive, IcebergCatalog, Listed, Location, Locations, Pieces, Upload};
use keelstore_formats::{Cutting, Format, Piece};

use super::Process;
use super::backups::Backup;
use crate::{Call, Sim, Slot};

struct Folder {
    process: Arc<Process>,
    name: String,
}

impl Locations for Process {
    fn open(&self, url: &str) -> Result<Arc<dyn Location>> {
        Ok(Arc::new(Folder { process: self.this(), name: url.to_owned() }))
    }

    fn iceberg_catalog(
        &self,
        _: &RestCatalog,
        _: Option<String>,
        _: u8,
    ) -> Result<Box<dyn IcebergCatalog>> {
        unreachable!("simulated sinks write to folders")
    }

    fn archive(&self, url: &str, _is_private: bool) -> Result<Arc<dyn Archive>> {
        Ok(Arc::new(Backup { process: self.this(), url: url.to_owned() }))
    }
}

#[async_trait]
impl Location for Folder {
    /// Lists one file for each partition. The file's name is the partition's number, and its
    /// version is the number of records.
    async fn list(&self) -> Result<Vec<Listed>> {
        let name = self.name.clone();
        let list = move |sim: &Sim| Ok(sim.topics.state(&name).partitions);
        let files = self.process.call(Call::List, Unavailable, self.name.clone(), list).await?;
        let listed = files.into_iter().map(|(file, bounds)| Listed {
            path: file.to_string(),
            version: bounds.end.to_string(),
            modified: Micros(0),
        });
        Ok(listed.collect())
    }

    async fn read(&self, file: &Listed, _: &Cutting) -> Result<Box<dyn Pieces>> {
        let (partition, end) =
            file.path.parse().ok().zip(file.version.parse().ok()).expect("it was listed");
        let rest = self.process.sim.topics.slots(&self.name, partition, 0, end).into();
        Ok(Box::new(Reader { process: self.process.clone(), rest }))
    }

    async fn create(&self) -> Result<Box<dyn Upload>> {
        unreachable!("only SQL writes files")
    }
}

struct Reader {
    process: Arc<Process>,
    rest: VecDeque<Slot>,
}

#[async_trait]
impl Pieces for Reader {
    /// Returns a piece of random length, so each pass over a file cuts it in different places.
    async fn next(&mut self) -> Result<Option<Piece>> {
        let len = |sim: &Sim| Ok(sim.random.lock().usize(1..6));
        let len = self.process.call(Call::Fetch, Unavailable, "a piece", len).await?;
        let slots: Vec<_> = self.rest.drain(..len.min(self.rest.len())).collect();
        let bytes = slots.iter().filter_map(Slot::record).collect::<Vec<_>>().join("\n").into();
        Ok((!slots.is_empty()).then_some(Piece { format: Format::Ndjson, bytes }))
    }
}
