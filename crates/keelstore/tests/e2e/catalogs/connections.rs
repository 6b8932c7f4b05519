//! How the catalog on PostgreSQL is reached.

use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::{Catalog, FormatVersion, NewCatalog, NodeRecord, PostgresCatalog};

use crate::support::postgresql::{PostgreSQL, program};
use crate::support::programs::stdout;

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

#[tokio::test]
async fn a_database_that_was_set_up_by_the_book_is_accepted() {
    // PostgreSQL's manual makes a certificate of version 1, with no extensions.
    let server = PostgreSQL::prepared(
        "openssl req -new -nodes -out server.csr -keyout server.key -subj /CN=db
        openssl x509 -req -in server.csr -days 2 -signkey server.key -out server.crt
        chmod 600 server.key
        echo 'ssl = on' >> postgresql.conf",
    );
    server.sql("CREATE USER limited; CREATE SCHEMA keelstore AUTHORIZATION limited; CREATE PUBLICATION everything FOR ALL TABLES");
    for mode in ["prefer", "require"] {
        let url = format!("postgres://limited@127.0.0.1:{}/postgres?sslmode={mode}", server.port);
        super::create(&PostgresCatalog::open(&url, NewCatalog::new(7)).await.unwrap(), mode).await;
    }
}

#[tokio::test]
async fn a_commit_waits_for_a_synchronous_standby_whatever_the_server_says() {
    let server = PostgreSQL::prepared("echo 'synchronous_commit = local' >> postgresql.conf");
    let catalog =
        Arc::new(PostgresCatalog::open(&server.database("one"), NewCatalog::new(7)).await.unwrap());
    server.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'; SELECT pg_reload_conf(), pg_sleep(1)");
    let commit = tokio::spawn(async move { super::create(&*catalog, "t").await });
    while server.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") == "0" {
        assert!(!commit.is_finished(), "the commit did not wait");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

#[tokio::test]
async fn connections_leave_a_primary_that_has_become_read_only() {
    let (old, mut new) = (PostgreSQL::start(), PostgreSQL::start());
    new.crash();
    let url = format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres", old.port, new.port);
    let catalog = PostgresCatalog::open(&url, NewCatalog::new(7)).await.unwrap();
    let heartbeat = async || {
        catalog
            .heartbeat(Arc::new(NodeRecord {
                newest_format: FormatVersion::NEWEST,
                ..NodeRecord::default()
            }))
            .await
    };
    heartbeat().await.unwrap();

    new.restart();
    let mut dump = std::process::Command::new(program("pg_dump"));
    new.sql(&stdout(
        dump.arg(format!("postgres://postgres@127.0.0.1:{}/postgres", old.port)).output().unwrap(),
    ));
    old.sql(
        "ALTER SYSTEM SET default_transaction_read_only = on; SELECT pg_reload_conf(), pg_sleep(1)",
    );
    let _on_the_old_primary = heartbeat().await;
    heartbeat().await.unwrap();
}
