//! A real S3 server, SeaweedFS, on loopback.

use std::fs::{self, File};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use super::server::{eventually, tool};

pub const KEY: &str = "tests";
pub const SECRET: &str = "not-a-real-secret";
const PARTS: [&str; 4] = ["s3", "master", "volume", "filer"];

/// A shell script that runs a program until the script's input closes, which happens however the
/// test process ends. One line of input kills the program, and the next starts it again.
const KEEPER: &str = r#"trap '' INT; "$@" &
    while read -r _; do kill -9 $!; wait; read -r _; "$@" & done
    kill -9 $!; wait; rm -rf "$FOLDER" $SOCKETS"#;

/// An S3 server with one bucket, `lake`.
pub struct Store {
    keeper: Child,
    client: AmazonS3,
    runtime: Runtime,
    pub address: String,
    /// The URL of its Iceberg REST catalog.
    pub catalog: String,
}

impl Store {
    /// Returns the store that all tests share, because a new one delays puts for its first 15
    /// seconds.
    pub fn shared() -> &'static Self {
        static STORE: LazyLock<Store> = LazyLock::new(Store::start);
        &STORE
    }

    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap().keep();
        let log = File::create(folder.join("log")).unwrap();
        let listeners = [(); 2].map(|()| PARTS.map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
        let catalog = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let [ports, grpc_ports] =
            listeners.map(|four| four.map(|listener| listener.local_addr().unwrap().port()));
        let mut weed = Command::new("sh");
        weed.args(["-c", KEEPER, "sh"]).arg(tool("s3/bin/weed")).args(
            "server -dir=. -ip=127.0.0.1 -s3 -master.peers=none \
             -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=100 \
             -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
                .split(' '),
        );
        weed.arg(format!("-s3.port.iceberg={}", catalog.port()));
        // No flag moves SeaweedFS's gRPC sockets out of /tmp, so list them for `KEEPER` to delete.
        let mut sockets = String::new();
        for ((part, port), grpc) in PARTS.iter().zip(ports).zip(grpc_ports) {
            weed.args([format!("-{part}.port={port}"), format!("-{part}.port.grpc={grpc}")]);
            sockets += &format!(" /tmp/seaweedfs-{part}-grpc-{grpc}.sock");
        }
        weed.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        weed.env("AWS_ACCESS_KEY_ID", KEY).env("AWS_SECRET_ACCESS_KEY", SECRET);
        weed.env("FOLDER", &folder).env("SOCKETS", sockets).current_dir(&folder);
        weed.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);

        let address = format!("127.0.0.1:{}", ports[0]);
        let client = AmazonS3Builder::new()
            .with_endpoint(format!("http://{address}"))
            .with_allow_http(true)
            .with_access_key_id(KEY)
            .with_secret_access_key(SECRET)
            .with_bucket_name("lake")
            .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() })
            .build()
            .unwrap();
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let store = Self {
            keeper: weed.spawn().unwrap(),
            client,
            runtime,
            address,
            catalog: format!("http://{catalog}"),
        };
        // SeaweedFS makes a bucket at its first put.
        eventually("the store takes an object", || {
            let log = fs::read_to_string(folder.join("log")).unwrap();
            assert!(!log.contains("\nF"), "the store logged a fatal error: {log}");
            store.runtime.block_on(store.client.put(&"first".into(), "x".into())).ok()
        });
        store
    }

    pub fn crash(&self) {
        writeln!(self.keeper.stdin.as_ref().unwrap()).unwrap();
        eventually("the store is down", || TcpStream::connect(&self.address).err());
    }

    pub fn restart(&self) {
        writeln!(self.keeper.stdin.as_ref().unwrap()).unwrap();
        eventually("the store is back", || {
            self.runtime.block_on(self.client.head(&"first".into())).ok()
        });
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) {
        self.runtime.block_on(self.client.put(&Path::parse(key).unwrap(), bytes.into())).unwrap();
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let keys = self.client.list(Some(&folder.into())).map_ok(|object| object.location.into());
        self.runtime.block_on(keys.try_collect()).unwrap()
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let get = async { self.client.get(&Path::parse(key).unwrap()).await?.bytes().await };
        match self.runtime.block_on(get) {
            Err(object_store::Error::NotFound { .. }) => None,
            found => Some(found.unwrap().into()),
        }
    }
}
