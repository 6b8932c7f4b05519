//! Reads a folder's files, one at a time and in the order of their paths.
//!
//! A file commits piece by piece, with the number of its records committed so far. So a file can be
//! larger than memory, and other writers get their turns. Its last commit lists it permanently as
//! read.

use std::sync::Arc;

use futures::future::join;
use keelstore_catalog::{FileProgress, Origin, SourceCursor, Start, Stop};
use keelstore_core::{Error, ErrorKind, Micros, Result, SqlState};
use keelstore_formats::{Conventions, Cutting, Piece, Reject};
use tokio::time::sleep;

use super::Source;
use super::decode::{Decoded, Decoding};
use crate::runtime::{Listed, Location};

/// How many ticks to wait after a listing that found no new file.
const LOOK_TICKS: u32 = 2;

pub(super) struct Folder<'a> {
    pub location: Arc<dyn Location>,
    pub cutting: Cutting,
    url: &'a str,
    /// Of the files that have been read, the one that was modified last.
    newest_read: Option<Listed>,
    is_empty: bool,
}

impl Folder<'_> {
    pub fn whole_path(&self, path: &str) -> String {
        if path.is_empty() { self.url.to_owned() } else { format!("{}/{path}", self.url) }
    }

    pub fn name(&self, path: &str) -> String {
        format!("file {:?}", if path.is_empty() { self.url } else { path })
    }
}

/// Lists the unread files, sorted by path. The caller finishes any partly read file first.
pub(super) async fn unread(source: &Source) -> Result<(Folder<'_>, Vec<Listed>)> {
    let (world, definition) = (&source.node().world, &source.record.definition);
    let Origin::Files { url, format } = &definition.origin else { unreachable!("it has no topic") };
    let columns = match definition.transform.as_ref().map(|transform| &transform.columns[..]) {
        Some(own @ [_, ..]) => own.iter().map(|column| column.name.clone()).collect(),
        _ => source.table.schema.columns.iter().map(|column| column.name.clone()).collect(),
    };
    let cutting = Cutting { format: *format, options: definition.input.clone(), columns };
    let location = world.locations.open(url)?;
    let done = world.catalog.source_files(source.record.id).await?;
    let mut files = location.list().await?;
    let newest_read = files
        .iter()
        .filter(|file| done.contains(&file.path))
        .max_by_key(|file| file.modified)
        .cloned();
    let folder = Folder { location, cutting, url, newest_read, is_empty: files.is_empty() };
    files.retain(|file| {
        !file.path.split('/').any(Listed::is_hidden)
            && !done.contains(&file.path)
            && !matches!(definition.start, Start::At(time) if file.modified < time)
            && !matches!(definition.stop, Stop::At(time) if file.modified >= time)
    });
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok((folder, files))
}

/// Reads files until the source reaches its `stop`.
pub(super) async fn read_all(source: &Source) -> Result<()> {
    let mut decoding = Decoding::new(source).await?;
    // Read the cursor before the list of finished files, so that a commit in between fences this
    // reader.
    let mut cursor = source.cursor().await?;
    loop {
        let is_last_look = match source.record.definition.stop {
            Stop::Latest => true,
            Stop::At(time) => time < source.node().world.clock.now(),
            Stop::Never | Stop::Offsets(_) => false,
        };
        let (folder, mut files) = unread(source).await?;
        if is_last_look && folder.is_empty && cursor.files == 0 && cursor.file.is_none() {
            return Err(Error::invalid(format!(
                "there is no file at {:?}; if some come later, RESUME the source",
                folder.url
            )));
        }
        cursor = check_unchanged(source, &folder, cursor).await?;
        if let Some(FileProgress { path, version, records }) = cursor.file.clone() {
            let is_it = |file: &Listed| file.path == path;
            let listed = files.iter().position(is_it).map(|nth| files.remove(nth));
            let modified = listed.as_ref().map(|file| file.modified);
            cursor = match listed.filter(|file| file.version == version) {
                Some(file) => read(source, &mut decoding, &folder, &file, cursor).await?,
                None => {
                    let cause =
                        format!("it was changed or removed after {records} records were read");
                    give_up(source, &folder, (&path, modified), cursor, cause).await?
                }
            };
        }
        for file in &files {
            cursor = read(source, &mut decoding, &folder, file, cursor).await?;
        }
        if is_last_look {
            return Ok(());
        }
        *source.outage.lock() = None;
        if files.is_empty() {
            sleep(source.node().settings.tick * LOOK_TICKS).await;
        }
    }
}

/// Reports, once, a file that was changed after it had been read. Its new records cannot be told
/// from its old ones, so it is not read again.
async fn check_unchanged(
    source: &Source,
    folder: &Folder<'_>,
    cursor: SourceCursor,
) -> Result<SourceCursor> {
    let Some(file) =
        folder.newest_read.as_ref().filter(|file| cursor.newest_file < Some(file.modified))
    else {
        return Ok(cursor);
    };
    let mut decoded = Decoded { now: source.node().world.clock.now(), ..Decoded::default() };
    if cursor.newest_file.is_some() {
        let error = "it has changed since it was read, and is not read again. Put any new records in a new file, and RESUME the source";
        decoded.report.rejects.push(file_reject(error.to_owned()));
    }
    let (name, next) = (
        folder.name(&file.path),
        SourceCursor { newest_file: Some(file.modified), ..cursor.clone() },
    );
    source.commit(&cursor, decoded, Arc::new(move |_| name.clone()), |_| (next.clone(), None)).await
}

fn file_reject(error: String) -> Reject {
    Reject {
        index: 0,
        error,
        state: SqlState::DataException,
        record: String::new(),
        is_fatal: false,
    }
}

fn is_the_files(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge)
}

/// `modified` is the file's time, if it is still there.
fn finished(cursor: SourceCursor, modified: Option<Micros>) -> SourceCursor {
    SourceCursor {
        files: cursor.files + 1,
        file: None,
        newest_file: cursor.newest_file.max(modified),
        ..cursor
    }
}

async fn read(
    source: &Source,
    decoding: &mut Decoding<'_>,
    folder: &Folder<'_>,
    file: &Listed,
    mut cursor: SourceCursor,
) -> Result<SourceCursor> {
    let (mut applied, mut first) = (cursor.file.as_ref().map_or(0, |file| file.records), 0);
    decoding.conventions = Conventions::default();
    let mut pieces = folder.location.read(file, &folder.cutting).await?;
    // `begun` is a piece that is not yet decoded to its end.
    let (mut begun, mut next) = (None::<Piece>, pieces.next().await);
    loop {
        let mut decode = async |piece: &Piece| {
            decoding
                .piece(folder.whole_path(&file.path), piece.clone(), applied.saturating_sub(first))
                .await
        };
        let decoded = match &begun {
            Some(piece) => decode(piece).await,
            None => match std::mem::replace(&mut next, Ok(None)) {
                Ok(Some(piece)) => {
                    let decoded;
                    (decoded, next) = join(decode(begun.insert(piece)), pieces.next()).await;
                    decoded
                }
                end => end.map(|_| Decoded::default()),
            },
        };
        let decoded = match decoded {
            Err(error) if is_the_files(&error) => {
                return give_up(
                    source,
                    folder,
                    (&file.path, Some(file.modified)),
                    cursor,
                    error.message,
                )
                .await;
            }
            decoded => decoded?,
        };
        let (len, name) = (decoded.report.records, folder.name(&file.path));
        let place = Arc::new(move |index| format!("{name}, record {}", first + index + 1));
        begun.take_if(|_| !decoded.report.is_cut_short);
        let is_last = begun.is_none() && matches!(next, Ok(None));
        if is_last || first + len > applied {
            let progress = |stop: Option<u64>| {
                if is_last && stop.is_none() {
                    return (
                        finished(cursor.clone(), Some(file.modified)),
                        Some(file.path.clone()),
                    );
                }
                let (Listed { path, version, .. }, records) =
                    (file.clone(), first + stop.unwrap_or(len));
                let file = (records > 0).then_some(FileProgress { path, version, records });
                (SourceCursor { file, ..cursor.clone() }, None)
            };
            cursor = source.commit(&cursor, decoded, place, progress).await?;
            if is_last {
                return Ok(cursor);
            }
            applied = first + len;
            // Wait until this piece is applied, so that other writes never queue behind many
            // pieces.
            source.table.inspect().await?;
        }
        if begun.is_none() {
            first += len;
        }
    }
}

/// Handles a file whose remainder cannot be read. With `on_error = 'skip'`, the file becomes a
/// reject and counts as read.
async fn give_up(
    source: &Source,
    folder: &Folder<'_>,
    (path, modified): (&str, Option<Micros>),
    cursor: SourceCursor,
    error: String,
) -> Result<SourceCursor> {
    let mut decoded = Decoded { now: source.node().world.clock.now(), ..Decoded::default() };
    decoded.report.rejects.push(file_reject(error));
    let progress = |stop: Option<u64>| match stop {
        Some(_) => (cursor.clone(), None),
        None => (finished(cursor.clone(), modified), Some(path.to_owned())),
    };
    let name = folder.name(path);
    source.commit(&cursor, decoded, Arc::new(move |_| name.clone()), progress).await
}
