//! Sends the PostgreSQL and Flight ports messages that no driver would send. Such a message must
//! affect only its own connection.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use serde_json::json;

use crate::queries::{ENDLESS, OTHERS};
use crate::support::ports::Pg;
use crate::support::server::Server;

const STARTUP: &[u8] = b"\0\0\0\x10\0\x03\0\0user\0u\0\0";

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn query(sql: &str) -> Vec<u8> {
    message(b'Q', format!("{sql}\0").as_bytes())
}

fn send(port: u16, bytes: &[&[u8]]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream.write_all(&bytes.concat()).unwrap();
    stream
}

/// Returns everything that the server sends until it closes the connection.
fn rest(mut stream: TcpStream) -> String {
    let mut said = Vec::new();
    if let Err(error) = stream.read_to_end(&mut said) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&said).into_owned()
}

#[test]
fn a_malformed_message_is_refused_by_name() {
    let server = Server::start();
    let (port, end) = (server.pg_port(), message(b'X', b""));
    let cases: [(&[&[u8]], &str); 8] = [
        (&[b"GET / HTTP/1.1\r\n\r\n"], "speaks PostgreSQL's protocol"),
        (&[b"\0\0\0\x08\0\x02\0\0"], "version must be 3"),
        (&[STARTUP, b"Q\x7f\xff\xff\xff"], "past the limit of 16 MiB"),
        (&[STARTUP, b"Q\0\0\0\x01"], "wrong length"),
        (&[STARTUP, &message(b'?', b"")], "no message of type '?'"),
        (&[STARTUP, &message(b'B', b"\0\0\0\0\0\x01\x7f\xff\xff\xff")], "'B' is malformed"),
        (&[STARTUP, &message(b'Q', b"SELECT 1")], "'Q' is malformed"),
        (&[STARTUP, &message(b'Q', b"SELECT '\xff'\0"), &query("SELECT 6 * 7"), &end], "C22021"),
    ];
    for (bytes, expected) in cases {
        let said = rest(send(port, bytes));
        assert!(said.contains(expected), "{said:?} lacks {expected}");
    }
}

#[test]
fn no_damage_to_a_conversation_harms_the_server() {
    let (open, guarded) = (Server::with_table_t(), Server::guarded(&[]));
    let extended = [
        STARTUP.to_vec(),
        message(b'P', b"s\0SELECT k, $2 FROM t WHERE k = $1\0\0\x02\0\0\0\x14\0\0\x03\xef"),
        message(b'D', b"Ss\0"),
        message(
            b'B',
            b"\0s\0\0\x01\0\x01\0\x02\0\0\0\x08\0\0\0\0\0\0\0\x01\xff\xff\xff\xff\0\x01\0\x01",
        ),
        message(b'E', b"\0\0\0\0\x01"),
        message(b'C', b"Ss\0"),
        message(b'S', b""),
        query("COPY t (k, ts) FROM STDIN"),
        message(b'd', b"1\t2\n"),
        message(b'c', b""),
    ];
    let scram = [
        STARTUP.to_vec(),
        message(b'p', b"SCRAM-SHA-256\0\0\0\0\x09n,,n=,r=a"),
        message(b'p', b"c=biws,r=a,p=AAAA"),
    ];
    let whole = rest(send(open.pg_port(), &[&extended.concat(), &message(b'X', b"")]));
    assert!(whole.contains("COPY 1") && !whole.contains("ERROR"), "{whole:?}");
    for (server, sound) in [(&open, extended.concat()), (&guarded, scram.concat())] {
        let (mut random, port) = (fastrand::Rng::with_seed(1), server.pg_port());
        for _ in 0..300 {
            let (mut bytes, at) = (sound.clone(), random.usize(..sound.len()));
            bytes[at] = [0, 1, 0x7f, 0xff, random.u8(..)][random.usize(..5)];
            let stream = send(port, &[&bytes]);
            // Close the sending side, or the server would wait for the rest of a truncated message.
            std::thread::sleep(Duration::from_millis(10));
            let _ = stream.shutdown(Shutdown::Write);
            assert!(!rest(stream).contains("XX000"), "{bytes:?}");
        }
        assert_eq!(Pg::connect(server).unwrap().run("SELECT 1").unwrap(), ["1"]);
    }
}

#[test]
fn a_client_that_leaves_idles_or_stops_reading_is_let_go() {
    let server = Server::with_table_t();
    let port = server.pg_port();
    let leaving = send(port, &[STARTUP, &query(ENDLESS)]);
    server.wait_for(OTHERS, json!([[1]]));
    drop(leaving);
    server.wait_for(OTHERS, json!([[0]]));

    let soon =
        query("SET idle_session_timeout = 2000; SET idle_in_transaction_session_timeout = 2000");
    let idle = send(port, &[STARTUP, &soon]);
    let holding =
        send(port, &[STARTUP, &soon, &query("BEGIN; INSERT INTO t (k, ts) VALUES (1, 1)")]);
    let deaf =
        send(port, &[STARTUP, &soon, &query("SELECT * FROM generate_series(1, 1000000000000)")]);
    server.wait_for(OTHERS, json!([[1]]));
    server.wait_for(OTHERS, json!([[0]]));
    assert!(!rest(deaf).contains("SELECT "));
    assert!(rest(idle).contains("C57P05"));
    assert!(rest(holding).contains("C25P03"));
    assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[0]]));
}

#[test]
fn one_address_gets_a_bounded_number_of_connections() {
    let few_files = ["sh", "-c", "ulimit -n 200 && exec \"$0\" \"$@\""];
    let server = Server::under(&few_files, &["serve", "--data", "data"]);
    let mut open: Vec<_> = (0..20).map(|_| Pg::connect(&server).unwrap()).collect();
    assert!(Pg::connect(&server).is_err());
    assert_eq!(open.pop().unwrap().run("SELECT 1").unwrap(), ["1"]);
    server.sql("SELECT 1");
    crate::support::server::eventually("there is room again", || Pg::connect(&server).ok());
}

#[test]
fn a_web_page_cannot_call_the_flight_port() {
    let server = Server::start();
    let call = "POST /arrow.flight.protocol.FlightService/GetFlightInfo HTTP/1.1\r\nHost: a\r\n\
        Content-Type: text/plain\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
    assert!(rest(send(server.flight_port(), &[call.as_bytes()])).starts_with("HTTP/1.1 415"));
}
