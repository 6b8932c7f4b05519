//! An Iceberg table that has no catalog. Version N of its metadata is the file `vN.metadata.json`, so creating that
//! file is the commit. `version-hint.text` tells readers the number.

use async_trait::async_trait;
use keelstore_core::{Error, Result, Schema};
use keelstore_formats::iceberg::{Commit, Metadata};

use super::Folders;
use crate::runtime::{IcebergCatalog, IcebergVersion, World};

const HINT: &str = "version-hint.text";
const SUFFIX: &str = ".metadata.json";
/// A reader may be between the hint and the file that it names.
const VERSIONS_KEPT: u64 = 10;

pub(super) struct FolderCatalog {
    world: World,
    folders: Folders,
    format_version: u8,
    /// The number of the version that was last returned.
    number: u64,
}

fn name_of(number: u64) -> String {
    format!("v{number}{SUFFIX}")
}

/// The number of a version's file, or of what a crash has left of one.
fn number_in(name: &str) -> Option<u64> {
    name.strip_prefix('v')?.split_once(SUFFIX)?.0.parse().ok()
}

fn latest(names: &[String]) -> Option<u64> {
    names.iter().filter(|name| name.ends_with(SUFFIX)).filter_map(|name| number_in(name)).max()
}

fn overtaken() -> Error {
    Error::conflict("another commit to the Iceberg table has come first")
}

impl FolderCatalog {
    pub fn new(world: &World, folders: Folders, format_version: u8) -> Self {
        Self { world: world.clone(), folders, format_version, number: 0 }
    }

    async fn names(&self) -> Result<Vec<String>> {
        Ok(self.folders.metadata.list().await?.into_keys().collect())
    }

    fn version(&self, metadata: Metadata) -> IcebergVersion {
        IcebergVersion {
            metadata,
            location: Some(format!("{}/metadata/{}", self.folders.location, name_of(self.number))),
        }
    }

    async fn publish(&mut self, metadata: Metadata) -> Result<IcebergVersion> {
        let (folder, number) = (&self.folders.metadata, self.number + 1);
        let is_created = folder.create(&name_of(number), metadata.to_bytes().into()).await?;
        // A writer that was frozen can also create a version that has been deleted since.
        let names = self.names().await?;
        if !is_created || latest(&names) != Some(number) {
            return Err(overtaken());
        }
        self.number = number;
        folder.replace(HINT, number.to_string().into()).await?;
        for name in names
            .iter()
            .filter(|name| number_in(name).is_some_and(|old| old + VERSIONS_KEPT <= number))
        {
            folder.delete(name).await?;
        }
        Ok(self.version(metadata))
    }
}

#[async_trait]
impl IcebergCatalog for FolderCatalog {
    async fn load(&mut self) -> Result<Option<IcebergVersion>> {
        let (folder, names) = (&self.folders.metadata, self.names().await?);
        if let Some(name) =
            names.iter().find(|name| name.ends_with(SUFFIX) && number_in(name).is_none())
        {
            return Err(Error::invalid(format!(
                "{} has {name}, so a catalog keeps its table; name that in the option catalog",
                self.folders.location
            )));
        }
        self.number = latest(&names).unwrap_or(0);
        if self.number == 0 {
            return Ok(None);
        }
        let metadata =
            Metadata::parse(&folder.get(&name_of(self.number)).await?.ok_or_else(overtaken)?)?;
        // A crash, or a writer that was frozen, can leave an older number.
        let hint = folder
            .get(HINT)
            .await?
            .and_then(|hint| str::from_utf8(&hint).ok()?.trim().parse().ok());
        if hint < Some(self.number) {
            folder.replace(HINT, self.number.to_string().into()).await?;
        }
        Ok(Some(self.version(metadata)))
    }

    async fn create(&mut self, schema: &Schema) -> Result<IcebergVersion> {
        let unique =
            u128::from(self.world.random.next()) << 64 | u128::from(self.world.random.next());
        self.publish(Metadata::new(
            &self.folders.location,
            unique,
            self.format_version,
            schema,
            self.world.clock.now(),
        ))
        .await
    }

    async fn commit(&mut self, table: &Metadata, commit: &Commit) -> Result<IcebergVersion> {
        self.publish(table.after(commit, self.world.clock.now())).await
    }
}
