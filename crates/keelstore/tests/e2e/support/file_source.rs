//! A server with a place for files: a folder under `--files`, or a prefix on S3.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use super::s3::{KEY, SECRET, Store};
use super::server::{Server, eventually};

/// A table in which a record that is applied twice, or never, shows in the sum `n`.
pub const SUMS: &str = "CREATE TABLE t (k BIGINT PRIMARY KEY, n BIGINT MERGE SUM, a TEXT)";
pub const TOTAL: &str = "SELECT sum(n) FROM t";

pub struct FileSourceFixture {
    pub server: Server,
    /// The S3 store, if the fixture uses one, and the fixture's own prefix in it.
    store: Option<(&'static Store, String)>,
}

/// Starts a server whose `--files` is `lake`. It gets only these environment variables, so that
/// none of the user's can lead it to a real cloud.
pub fn serve(variables: &[&str], flags: &[&str]) -> Server {
    let start = ["sh", "-c", r#"mkdir -p lake && exec env -i "$@""#, "sh"];
    let serve = ["serve", "--data", "data", "--files", "lake"];
    Server::under(&[&start, variables].concat(), &[&serve, flags].concat())
}

pub fn serve_with_s3(address: &str, secret: &str) -> Server {
    let variables = [
        &format!("AWS_ENDPOINT=http://{address}"),
        &format!("AWS_ACCESS_KEY_ID={KEY}"),
        &format!("AWS_SECRET_ACCESS_KEY={secret}"),
        "AWS_ALLOW_HTTP=true",
    ];
    serve(&variables, &[])
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

/// Returns a little over `mebibytes` MiB of NDJSON, which is read in several pieces. Its records
/// add 1 to each key below `mebibytes * 1024`. They are padded to keep their number small.
pub fn padded(mebibytes: usize) -> String {
    let pad = " ".repeat(1024);
    (0..mebibytes << 10).map(|k| format!("{{\"k\":{k},\"n\":1{pad}}}\n")).collect()
}

impl FileSourceFixture {
    pub fn local(flags: &[&str]) -> Self {
        Self { server: serve(&[], flags), store: None }
    }

    /// Creates a fixture on S3, whose server reaches the store at `address`.
    pub fn on_s3(address: &str) -> Self {
        let prefix = format!("{:x}", fastrand::u64(..));
        Self { server: serve_with_s3(address, SECRET), store: Some((Store::shared(), prefix)) }
    }

    pub fn both() -> [Self; 2] {
        [Self::local(&[]), Self::on_s3(&Store::shared().address)]
    }

    pub fn url(&self, name: &str) -> String {
        self.store.as_ref().map_or(name.to_owned(), |(_, own)| format!("s3://lake/{own}/{name}"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.server.folder.path().join("lake").join(name)
    }

    /// Writes a file atomically, so that a source never sees a part of it.
    pub fn put(&self, name: &str, bytes: impl Into<Vec<u8>>) {
        if let Some((store, own)) = &self.store {
            return store.put(&format!("{own}/{name}"), bytes.into());
        }
        let (unfinished, path) = (self.path(".unfinished"), self.path(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&unfinished, bytes.into()).unwrap();
        fs::rename(unfinished, path).unwrap();
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        match &self.store {
            Some((store, own)) => store.get(&format!("{own}/{name}")),
            None => fs::read(self.path(name)).ok(),
        }
    }

    /// Creates the source `s`, which reads into `t`. `options` starts with a comma.
    #[track_caller]
    pub fn source(&self, name: &str, options: &str) {
        let url = self.url(name);
        self.server
            .sql(&format!("CREATE SOURCE s INTO t FROM FILES WITH (url = '{url}'{options})"));
    }

    /// Waits until `s` has stopped, and returns its error if it has failed.
    pub fn outcome(&self) -> Option<String> {
        let ended = "SELECT error FROM system.sources \
                     WHERE name = 's' AND state IN ('finished', 'failed')";
        let row = eventually("the source stops", || self.server.sql(ended).get(0).cloned());
        row[0].as_str().map(str::to_owned)
    }

    /// Reads these files into `t`, with a source that is then dropped.
    #[track_caller]
    pub fn read(&self, name: &str, options: &str) {
        self.source(name, &format!(", stop = 'latest'{options}"));
        assert_eq!(self.outcome(), None, "{}", self.url(name));
        self.server.sql("DROP SOURCE s");
    }

    /// Waits until `s` has read this many files and sees no other, and checks their total.
    #[track_caller]
    pub fn expect(&self, files: usize, total: usize) {
        let read = "SELECT next_offset, lag, error FROM system.sources WHERE name = 's'";
        self.server.wait_for(read, json!([[files, 0, null]]));
        assert_eq!(self.server.sql(TOTAL), json!([[total]]));
    }
}
