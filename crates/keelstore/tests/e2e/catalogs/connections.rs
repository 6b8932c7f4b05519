//! How the catalog on PostgreSQL is reached.

use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::{Catalog, FormatVersion, NewCatalog, NodeRecord, PostgresCatalog};

use crate::support::postgresql::PostgreSQL;

/// A script that sets PostgreSQL up so that the user `secure` needs TLS and a password.
const SECURE: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2 -nodes'
    $new -subj /CN=ca -keyout ca.key -out ca.pem
    $new -subj /CN=stranger -keyout stranger.key -out stranger.pem
    $new -subj /CN=server -keyout server.key -out server.crt -CA ca.pem -CAkey ca.key \\
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
    chmod 600 server.key
    echo 'ssl = on' >> postgresql.conf
    printf '%s\\n' 'hostssl all secure all scram-sha-256' 'host all postgres all trust' > pg_hba.conf";

#[tokio::test]
async fn tls_is_as_strict_as_the_url_asks() {
    let server = PostgreSQL::prepared(SECURE);
    server.sql("CREATE USER secure PASSWORD 'open sesame'; CREATE DATABASE secure OWNER secure");
    let open = async |password: &str, options: &str| {
        let url =
            format!("postgres://secure:{password}@127.0.0.1:{}/secure?{options}", server.port);
        PostgresCatalog::open(&url, NewCatalog::new(7))
            .await
            .map(drop)
            .map_err(|error| error.message)
    };
    let trusting =
        |name| format!("sslmode=verify-full&sslrootcert={}", server.file(name).display());
    for options in ["", "sslmode=require", &trusting("ca.pem")] {
        assert_eq!(open("open%20sesame", options).await, Ok(()));
    }
    for (password, options, cause) in [
        ("open%20sesame", &*trusting("stranger.pem"), "certificate"),
        ("open%20sesame", &*trusting("none.pem"), "cannot read sslrootcert"),
        ("open%20sesame", "sslmode=disable", "no encryption"),
        ("open%20sesame", "sslmode=maybe", "sslmode cannot be"),
        ("shut%20sesame", "", "password authentication failed"),
    ] {
        let error = open(password, options).await.unwrap_err();
        assert!(error.contains(cause) && !error.contains("sesame"), "{error}");
    }
}

#[tokio::test]
async fn nodes_that_start_together_get_one_catalog_and_never_another() {
    let mut server = PostgreSQL::start();
    let url = server.database("one");
    let catalogs =
        join_all((1..=4).map(|identity| PostgresCatalog::open(&url, NewCatalog::new(identity))))
            .await;
    let catalogs: Vec<_> = catalogs.into_iter().map(Result::unwrap).collect();
    assert!(catalogs.iter().all(|catalog| catalog.identity() == catalogs[0].identity()));

    server.crash();
    assert!(catalogs[0].heads().await.unwrap_err().is_retryable());
    server.restart();
    catalogs[0].heads().await.unwrap();

    server.sql("DROP DATABASE one WITH (FORCE)");
    PostgresCatalog::open(&server.database("one"), NewCatalog::new(5)).await.unwrap();
    let _on_its_old_connection = catalogs[0].heads().await.unwrap_err();
    assert!(catalogs[0].heads().await.unwrap_err().message.contains("not the one"));
}

#[tokio::test]
async fn an_old_node_cannot_rejoin_after_the_upgrade() {
    let server = PostgreSQL::start();
    let first = NewCatalog { identity: 1, version: FormatVersion::V1 };
    let catalog = PostgresCatalog::open(&server.database("one"), first).await.unwrap();
    let heartbeat = async |name: &str, newest_format| {
        let node = NodeRecord { name: name.to_owned(), newest_format, ..NodeRecord::default() };
        catalog.heartbeat(Arc::new(node)).await.map(drop)
    };
    heartbeat("old", FormatVersion::V1).await.unwrap();
    catalog.upgrade(FormatVersion::V2).await.unwrap();
    heartbeat("new", FormatVersion::V2).await.unwrap();
    let refusal = heartbeat("old", FormatVersion::V1).await.unwrap_err();
    assert!(refusal.message.contains("node_knows_format_2"), "{refusal}");
    heartbeat("old", FormatVersion::V2).await.unwrap();
}
