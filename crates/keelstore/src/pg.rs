//! The port for PostgreSQL's clients.
//!
//! The `pgwire` crate provides the message types. Its own server would buffer a 1 GiB message for
//! any client, so `wire` frames the messages and limits their size. `start` logs a client in. Then
//! `connection` serves simple and `extended` queries, sends their `results`, and handles `copy`.

mod connection;
mod failure;
mod start;
mod wire;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use keelstore_sql::Client;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::serving::port::{self, START_TIME_MAX};
use crate::serving::services::Services;
use connection::Connection;
use wire::Wire;

/// The secret that a client sends, on another connection, to cancel its statement.
type CancelKey = [u8; 8];

struct Port {
    services: Services,
    tls: Option<TlsAcceptor>,
    stopping: CancellationToken,
    clients: Mutex<HashMap<CancelKey, Arc<Client>>>,
}

/// A client's registration under its cancel key. The client can be cancelled until this is dropped.
struct Listed<'a>(&'a Port, CancelKey);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let client = self.0.clients.lock().remove(&self.1);
        client.inspect(|client| client.close());
    }
}

pub async fn serve(
    listener: TcpListener,
    services: Services,
    tls: Option<TlsAcceptor>,
    stopping: CancellationToken,
) {
    let port =
        Arc::new(Port { services, tls, stopping: stopping.clone(), clients: Mutex::default() });
    port::accept(listener, stopping, |stream, from| port.clone().connection(stream, from)).await
}

impl Port {
    async fn connection(self: Arc<Self>, stream: TcpStream, from: IpAddr) {
        let mut wire = Wire::new(Box::new(stream), self.services.engine.clone());
        let started = timeout(START_TIME_MAX, start::start(&self, &mut wire, from));
        let failure = match self.stopping.run_until_cancelled(started).await {
            None | Some(Err(_)) => return,
            Some(Ok(Err(failure))) => failure,
            Some(Ok(Ok((client, key)))) => {
                self.clients.lock().insert(key, client.clone());
                let _listed = Listed(&self, key);
                let Err(failure) = Connection::new(&self, &mut wire, client).serve().await;
                failure
            }
        };
        wire.close(&failure).await;
    }
}
