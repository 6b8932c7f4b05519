//! Rust clients for the PostgreSQL and Flight ports, for tests that are not about a specific
//! client.

use std::sync::LazyLock;

use arrow::array::RecordBatch;
use arrow_flight::FlightInfo;
use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::{SinkExt, TryStreamExt};
use tokio::runtime::Runtime;
use tokio_postgres::{NoTls, SimpleQueryMessage};
use tonic::transport::{Channel, Endpoint};

use super::postgresql::PostgreSQL;
use super::server::Server;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Pg(pub tokio_postgres::Client);

/// Formats an error as its SQLSTATE and its message.
fn said(error: tokio_postgres::Error) -> String {
    error
        .as_db_error()
        .map_or(error.to_string(), |it| format!("{} {}", it.code().code(), it.message()))
}

impl Pg {
    pub fn connect(server: &Server) -> Result<Self, String> {
        let (user, password) = server.login.clone().unwrap_or(("anyone".into(), "none".into()));
        let mut config = tokio_postgres::Config::new();
        Self::with(config.port(server.pg_port()).user(user).password(password))
    }

    /// Connects as a user whose password is `pw`.
    pub fn as_user(port: u16, user: &str) -> Result<Self, String> {
        let mut config = tokio_postgres::Config::new();
        Self::with(config.port(port).dbname("postgres").user(user).password("pw"))
    }

    pub fn to(database: &PostgreSQL) -> Self {
        Self::with(tokio_postgres::Config::new().port(database.port).user("postgres")).unwrap()
    }

    fn with(config: &mut tokio_postgres::Config) -> Result<Self, String> {
        config.host("127.0.0.1");
        let (client, connection) = RUNTIME.block_on(config.connect(NoTls)).map_err(said)?;
        RUNTIME.spawn(connection);
        Ok(Self(client))
    }

    /// Runs a statement that must succeed, and returns how many rows it changed.
    #[track_caller]
    pub fn count(&self, sql: &str) -> u64 {
        RUNTIME.block_on(self.0.execute(sql, &[])).map_err(said).unwrap()
    }

    pub fn copy(&self, sql: &str, data: String) -> Result<u64, String> {
        let copy = async {
            let mut sink = std::pin::pin!(self.0.copy_in(sql).await?);
            sink.send(bytes::Bytes::from(data)).await?;
            sink.finish().await
        };
        RUNTIME.block_on(copy).map_err(said)
    }

    pub fn copy_out(&self, sql: &str) -> Result<String, String> {
        let copy = async { self.0.copy_out(sql).await?.try_collect::<Vec<_>>().await };
        Ok(String::from_utf8(RUNTIME.block_on(copy).map_err(said)?.concat()).unwrap())
    }

    /// Runs SQL, and returns the first cell of each row.
    pub fn run(&self, sql: &str) -> Result<Vec<String>, String> {
        let messages = RUNTIME.block_on(self.0.simple_query(sql)).map_err(said)?;
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or("NULL").to_owned()),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(first).collect())
    }
}

pub struct Flight(pub FlightSqlServiceClient<Channel>);

impl Flight {
    pub fn connect(server: &Server) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{}", server.flight_port()));
        let mut client =
            FlightSqlServiceClient::new(RUNTIME.block_on(endpoint.unwrap().connect()).unwrap());
        if let Some(value) = server.authorization() {
            client.set_header("authorization", value);
        }
        Self(client)
    }

    pub fn fetch(&mut self, info: &FlightInfo) -> Result<Vec<RecordBatch>, String> {
        let ticket = info.endpoint[0].ticket.clone().unwrap();
        let batches =
            RUNTIME.block_on(self.0.do_get(ticket)).map_err(|error| format!("{error:?}"))?;
        RUNTIME.block_on(batches.try_collect()).map_err(|error| format!("{error:?}"))
    }

    pub fn run(&mut self, sql: &str) -> Result<Vec<RecordBatch>, String> {
        let info = RUNTIME.block_on(self.0.execute(sql.to_owned(), None));
        self.fetch(&info.map_err(|error| format!("{error:?}"))?)
    }
}
