//! Single-row writes over HTTP. Like `pgbench` it serves all its connections from one thread.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tokio::net::TcpStream;

pub fn write(
    address: SocketAddr,
    connections: u64,
    writes_each: u64,
    keys: u64,
) -> Result<Duration> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let sockets = try_join_all((0..connections).map(|_| TcpStream::connect(address))).await?;
        let started = Instant::now();
        let clients = (0..)
            .zip(sockets)
            .map(|(seed, socket)| tokio::spawn(client(socket, seed, writes_each, keys)));
        try_join_all(clients).await?.into_iter().collect::<Result<()>>()?;
        Ok(started.elapsed())
    })
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

async fn client(socket: TcpStream, seed: u64, writes: u64, keys: u64) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut random = fastrand::Rng::with_seed(seed);
    for ts in (1_767_225_600_000_u64..).take(writes as usize) {
        let (id, n) = (random.u64(..keys), random.u32(..50_000));
        let row = format!(
            r#"{{"id":{id},"ts":{ts},"customer":{n},"product":{n},"region":"region-07","status":"shipped","quantity":3,"price":12.5,"paid":1,"note":"order: 0123456789abcdef"}}"#
        );
        let head = "Host: localhost\r\nContent-Type: application/x-ndjson\r\nContent-Length";
        let request =
            format!("POST /v1/tables/orders/rows HTTP/1.1\r\n{head}: {}\r\n\r\n{row}", row.len());
        let (mut sent, mut answer, mut len) = (0, [0; 1024], 0);
        while sent < request.len() {
            socket.writable().await?;
            sent += unless_blocked(socket.try_write(&request.as_bytes()[sent..]))?;
        }
        while !answer[..len].ends_with(b"}") {
            socket.readable().await?;
            len += unless_blocked(socket.try_read(&mut answer[len..]))?;
        }
        ensure!(answer.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&answer[..len]));
    }
    Ok(())
}
