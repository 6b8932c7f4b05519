//! A backup's manifest, and the names of its files.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{
    ExportedFiles, ExportedSource, MirrorRecord, MirroredTable, Object, Privileges, SinkRecord,
    SnapshotDelta, SplitLocation, TableIdentity, UpstreamName, Users, View, record_structs,
};
use keelstore_core::{Micros, Position, TableId};

/// The manifest of a database has no deltas. Each of its tables has an ordinary backup in a subfolder.
#[derive(Debug)]
pub(crate) struct Manifest {
    pub number: u64,
    pub identity: TableIdentity,
    /// The whole table, and then the changes from each position to the next.
    pub deltas: Vec<SnapshotDelta>,
    /// The table's sources and their lists of files, as of the last delta.
    pub sources: Vec<ExportedSource>,
    pub files: Vec<ExportedFiles>,
    /// `None` in format 1, whose folders have one backup.
    pub kept: Option<Kept>,
    pub database: Option<DatabaseBackup>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kept {
    /// The backup has every write that was acknowledged before this time.
    pub at: Micros,
    pub keep: Duration,
    /// No manifest with a lower number counts. One may be there, from a backup that has lost a race.
    pub oldest: u64,
}

#[derive(Debug, Default)]
pub(crate) struct DatabaseBackup {
    pub tables: Vec<BackedUpTable>,
    pub views: BTreeMap<String, View>,
    pub objects: Vec<(String, Object)>,
    pub mirrors: Vec<(MirrorRecord, Vec<(UpstreamName, MirroredTable)>)>,
    pub sinks: BTreeMap<String, SinkRecord>,
    pub users: Users,
    /// By their [keys](keelstore_catalog::Securable::key).
    pub privileges: BTreeMap<String, Arc<Privileges>>,
}

#[derive(Debug)]
pub(crate) struct BackedUpTable {
    pub name: String,
    pub id: TableId,
    /// The number of the manifest in its subfolder.
    pub number: u64,
    pub is_read_only: bool,
    pub mirror: Option<String>,
    /// Whether its rows are those of the same moment as its mirror's other tables.
    pub is_following: bool,
}

record_structs! {
    Manifest {
        number: u64 = "number",
        identity: TableIdentity = "lineage",
        deltas: Vec<SnapshotDelta> = "rounds",
        sources: Vec<ExportedSource> = "sources",
        files: Vec<ExportedFiles> = "files",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        kept: Option<Kept> = "kept",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        database: Option<DatabaseBackup> = "database",
    }
    Kept {
        at: Micros = "at",
        keep: Duration = "keep",
        oldest: u64 = "oldest",
    }
    DatabaseBackup {
        tables: Vec<BackedUpTable> = "tables",
        views: BTreeMap<String, View> = "views",
        objects: Vec<(String, Object)> = "objects",
        mirrors: Vec<(MirrorRecord, Vec<(UpstreamName, MirroredTable)>)> = "mirrors",
        sinks: BTreeMap<String, SinkRecord> = "sinks",
        users: Users = "users",
        #[serde(default)]
        privileges: BTreeMap<String, Arc<Privileges>> = "privileges",
    }
    BackedUpTable {
        name: String = "name",
        id: TableId = "id",
        number: u64 = "number",
        is_read_only: bool = "is_read_only",
        mirror: Option<String> = "mirror",
        is_following: bool = "is_following",
    }
}

/// The sizes of the files in a backup's folder, by name.
pub(super) type Files = BTreeMap<String, u64>;

pub(super) fn name_of_manifest(number: u64) -> String {
    format!("keelstore-{number:08}.manifest")
}

pub(super) fn name_of_rows(number: u64, unique: u64) -> String {
    format!("keelstore-{number:08}.rows-{unique:016x}")
}

/// Returns the manifest number in a file's name, or `None` if a backup did not write the file.
pub(super) fn number_in(name: &str) -> Option<u64> {
    let (number, rest) = name.strip_prefix("keelstore-")?.split_once('.')?;
    let is_ours = rest == "manifest"
        || rest.strip_prefix("rows-").is_some_and(|hex| u64::from_str_radix(hex, 16).is_ok())
        || rest.ends_with(".unfinished");
    number.parse::<u32>().ok().filter(|_| is_ours).map(u64::from)
}

pub(super) fn manifests_in(files: &Files) -> impl Iterator<Item = u64> {
    files.keys().filter_map(|name| number_in(name).filter(|&n| *name == name_of_manifest(n)))
}

pub(super) fn latest_in(files: &Files) -> Option<u64> {
    manifests_in(files).max()
}

/// The folder of a table within the backup of a database.
pub(crate) fn subfolder(url: &str, table: TableId) -> String {
    format!("{}/table-{}", url.trim_end_matches('/'), table.0)
}

impl Manifest {
    pub fn at(&self) -> Micros {
        self.kept.map(|it| it.at).or(self.deltas.last().map(|it| it.asked_at)).unwrap_or_default()
    }

    pub fn oldest(&self) -> u64 {
        self.kept.map_or(self.number, |it| it.oldest)
    }
    pub(super) fn splits(&self) -> impl Iterator<Item = (&String, u64)> {
        self.deltas.iter().flat_map(|delta| &delta.splits).filter_map(|split| match &split.place {
            SplitLocation::File { name, size, .. } => Some((name, *size)),
            SplitLocation::Lease { .. } => None,
        })
    }

    /// Returns the name of a file that the manifest lists, but that is missing or has another size.
    pub fn lacks(&self, files: &Files) -> Option<&String> {
        self.splits().find(|(name, size)| files.get(*name) != Some(size)).map(|(name, _)| name)
    }

    pub(super) fn is_consistent(&self, number: u64) -> bool {
        let follows = |[a, b]: &[SnapshotDelta; 2]| a.position == b.after && b.after < b.position;
        let is_ours = |name: &str| number_in(name).is_some() && !name.contains('/');
        self.number == number
            && self.oldest() <= number
            && self.deltas.first().map_or(self.database.is_some(), SnapshotDelta::is_whole)
            && self.deltas.array_windows().all(follows)
            && self.splits().all(|(name, _)| is_ours(name))
    }

    /// Returns the delta that a table at position `after` needs next.
    pub fn delta(&self, after: Position) -> SnapshotDelta {
        let nth = self.deltas.iter().rposition(|delta| delta.after == after).unwrap_or(0);
        let is_last = nth + 1 == self.deltas.len();
        let (sources, files) =
            if is_last { (self.sources.clone(), self.files.clone()) } else { Default::default() };
        SnapshotDelta { is_last, sources, files, cause: None, ..self.deltas[nth].clone() }
    }
}
