//! A connection that speaks PostgreSQL's simple query protocol. `tokio-postgres` has no replication mode.

use std::fmt::Display;
use std::io;
use std::str::FromStr;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use keelstore_core::{Error, Result};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{ErrorResponseBody, Message};
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_postgres::config::{ChannelBinding, SslMode};

use super::address::Address;
use keelstore_catalog::server_end_point;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
const READ_BYTES: usize = 256 << 10;
/// Column lists in publications came with this version.
const VERSION_MIN: u32 = 15;
/// The tag of `CopyBothResponse`, which `postgres-protocol` does not parse.
const COPY_BOTH: u8 = b'W';

/// Values must have the same text in a copy and in the log, whatever the role's own settings are. No timeout may
/// end a long copy, and the source must notice a node that has vanished, whose snapshot would hold back VACUUM.
/// Text of no known encoding is checked here, where a bad byte stops one table and not the whole log.
const SETTINGS: &str = "SELECT count(set_config(name, value, false)), current_setting('server_version_num')::int / 10000, pg_is_in_recovery()
    FROM pg_settings JOIN (VALUES
        ('DateStyle', 'ISO'), ('TimeZone', 'UTC'), ('IntervalStyle', 'postgres'), ('extra_float_digits', '3'),
        ('bytea_output', 'hex'), ('row_security', 'off'), ('jit', 'off'), ('max_parallel_workers_per_gather', '0'),
        ('default_transaction_isolation', 'read committed'), ('default_transaction_read_only', 'off'),
        ('statement_timeout', '0'), ('lock_timeout', '0'), ('transaction_timeout', '0'), ('idle_session_timeout', '0'),
        ('idle_in_transaction_session_timeout', '0'), ('wal_sender_timeout', '60s'), ('tcp_keepalives_idle', '30'),
        ('tcp_keepalives_interval', '10'), ('tcp_keepalives_count', '3'),
        ('client_encoding', CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)
    ) own (name, value) USING (name)";

/// An error from the source, or from the connection to it.
#[derive(Debug)]
pub struct Failure {
    /// The SQLSTATE. It is empty if the source did not send the error.
    pub code: String,
    pub message: String,
}

impl Failure {
    pub fn new(cause: impl Display) -> Self {
        Self { code: String::new(), message: cause.to_string() }
    }

    fn sent(error: &ErrorResponseBody) -> Self {
        let field = |kind| {
            let found = error.fields().find(|field| Ok(field.type_() == kind)).ok().flatten();
            found.map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned())
        };
        let message = Vec::from_iter([b'M', b'D'].into_iter().filter_map(field)).join(". ");
        Self { code: field(b'C').unwrap_or_default(), message }
    }

    /// An error whose code starts with one of these is not retried.
    pub fn lasting_if(self, codes: &[&str]) -> Error {
        match codes.iter().any(|code| self.code.starts_with(code)) {
            true => Error::invalid(Error::from(self).message),
            false => self.into(),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::unavailable(format!("PostgreSQL: {}", failure.message))
    }
}

/// A row of a result, as text.
pub struct Row(Vec<Option<String>>);

impl Row {
    pub fn last_of(mut rows: Vec<Self>) -> Result<Self> {
        rows.pop().ok_or_else(|| Failure::new("a query has returned no row").into())
    }

    pub fn get(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        self.get(column).ok_or_else(|| Failure::new("a query has returned NULL").into())
    }

    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        let text = self.text(column)?;
        text.parse().map_err(|_| Failure::new(format!("a query has returned {text:?}")).into())
    }

    pub fn is_true(&self, column: usize) -> bool {
        self.get(column) == Some("t")
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub struct Connection {
    socket: Box<dyn Socket>,
    received: BytesMut,
}

/// What comes next in the answer to COPY or START_REPLICATION.
pub enum Copied {
    Data(Bytes),
    End,
}

/// Returns the socket, and what binds a login to the server's certificate.
async fn open_socket(address: &Address) -> Result<(Box<dyn Socket>, Option<Vec<u8>>), Failure> {
    let mut socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
    socket.set_nodelay(true)?;
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(5));
    SockRef::from(&socket).set_tcp_keepalive(&probes)?;
    if address.ssl_mode != SslMode::Disable {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        match socket.read_u8().await? {
            b'S' => {
                let socket = address
                    .tls
                    .connect(address.host.clone().try_into().map_err(Failure::new)?, socket)
                    .await?;
                let binding = socket
                    .get_ref()
                    .1
                    .peer_certificates()
                    .and_then(|chain| server_end_point(chain.first()?));
                return Ok((Box::new(socket), binding));
            }
            b'N' if address.ssl_mode == SslMode::Prefer => {}
            b'N' => {
                return Err(Failure::new("the server does not offer TLS, which sslmode requires"));
            }
            _ => return Err(Failure::new("the server does not speak PostgreSQL's protocol")),
        }
    }
    Ok((Box::new(socket), None))
}

impl Connection {
    pub async fn open(address: &Address, is_for_replication: bool) -> Result<Self, Failure> {
        let open = async {
            let (socket, binding) = open_socket(address).await?;
            let mut connection = Self { socket, received: BytesMut::new() };
            let parameters = address.parameters.iter().map(|(name, value)| (*name, value.as_str()));
            let parameters = parameters
                .chain([("user", address.user.as_str())])
                .chain(is_for_replication.then_some(("replication", "database")));
            connection.send(|out| frontend::startup_message(parameters, out)).await?;
            connection.log_in(address, binding).await?;
            connection.rows().await?;
            let server = Row::last_of(connection.query(SETTINGS).await?).map_err(Failure::new)?;
            match server.parse::<u32>(1).map_err(Failure::new)? {
                _ if server.is_true(2) => {
                    Err(Failure::new("it is a standby, and a mirror needs the primary"))
                }
                VERSION_MIN.. => Ok(connection),
                version => Err(Failure::new(format!(
                    "it is version {version}, and a mirror needs {VERSION_MIN} or later"
                ))),
            }
        };
        let opened = timeout(CONNECT_TIMEOUT, open)
            .await
            .unwrap_or_else(|_| Err(Failure::new("it does not answer")));
        opened.map_err(|it| Failure {
            message: format!("cannot connect to {}:{}: {}", address.host, address.port, it.message),
            ..it
        })
    }

    async fn log_in(
        &mut self,
        address: &Address,
        mut binding: Option<Vec<u8>>,
    ) -> Result<(), Failure> {
        let password = || {
            address
                .password
                .as_deref()
                .map(str::as_bytes)
                .ok_or_else(|| Failure::new("it asks for a password"))
        };
        let (mut scram, mut is_bound) = (None, false);
        binding.take_if(|_| address.channel_binding == ChannelBinding::Disable);
        loop {
            let message = self.next().await?;
            if let Message::AuthenticationSasl(offer) = &message {
                is_bound = binding.is_some()
                    && offer.mechanisms().any(|it| Ok(it == sasl::SCRAM_SHA_256_PLUS))?;
            }
            if address.channel_binding == ChannelBinding::Require && !is_bound {
                return Err(Failure::new(
                    "it does not offer channel binding, which the URL requires",
                ));
            }
            match (message, &mut scram) {
                (Message::AuthenticationOk, None) => return Ok(()),
                (Message::AuthenticationCleartextPassword, None) => {
                    let password = password()?;
                    self.send(|out| frontend::password_message(password, out)).await?;
                }
                (Message::AuthenticationMd5Password(body), None) => {
                    let hash = md5_hash(address.user.as_bytes(), password()?, body.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                (Message::AuthenticationSasl(_), None) => {
                    let (mechanism, binding) = match binding.take() {
                        Some(binding) if is_bound => (
                            sasl::SCRAM_SHA_256_PLUS,
                            sasl::ChannelBinding::tls_server_end_point(binding),
                        ),
                        Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                        None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                    };
                    let exchange = scram.insert(sasl::ScramSha256::new(password()?, binding));
                    self.send(|out| {
                        frontend::sasl_initial_response(mechanism, exchange.message(), out)
                    })
                    .await?;
                }
                (Message::AuthenticationSaslContinue(body), Some(exchange)) => {
                    exchange.update(body.data())?;
                    self.send(|out| frontend::sasl_response(exchange.message(), out)).await?;
                }
                (Message::AuthenticationSaslFinal(body), Some(exchange)) => {
                    exchange.finish(body.data())?;
                    scram = None;
                }
                _ => return Err(Failure::new("it asks for another kind of login than a password")),
            }
        }
    }

    pub async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.socket.write_all(&message).await?;
        Ok(self.socket.flush().await?)
    }

    /// Waits for more bytes. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<usize, Failure> {
        if self.received.capacity() - self.received.len() < READ_BYTES / 16 {
            self.received.reserve(READ_BYTES);
        }
        match self.socket.read_buf(&mut self.received).await? {
            0 => Err(Failure::new("the server has closed the connection")),
            bytes => Ok(bytes),
        }
    }

    /// Returns the next message, if all of it has been received.
    fn parse(&mut self) -> Result<Option<Message>, Failure> {
        if let Some(tag @ &mut COPY_BOTH) = self.received.first_mut() {
            // `CopyOutResponse` has the same fields.
            *tag = b'H';
        }
        match Message::parse(&mut self.received)? {
            Some(Message::ErrorResponse(error)) => Err(Failure::sent(&error)),
            message => Ok(message),
        }
    }

    async fn next(&mut self) -> Result<Message, Failure> {
        loop {
            match self.parse()? {
                Some(Message::NoticeResponse(_)) => {}
                Some(message) => return Ok(message),
                None => drop(self.receive().await?),
            }
        }
    }

    /// Collects rows, until the server is ready for another query or starts to copy.
    async fn rows(&mut self) -> Result<Vec<Row>, Failure> {
        let mut rows = Vec::new();
        loop {
            match self.next().await? {
                Message::DataRow(row) => {
                    let text = |range| String::from_utf8_lossy(&row.buffer()[range]).into_owned();
                    rows.push(Row(row
                        .ranges()
                        .map(|range: Option<std::ops::Range<usize>>| Ok(range.map(text)))
                        .collect()?));
                }
                Message::ReadyForQuery(_) | Message::CopyOutResponse(_) => return Ok(rows),
                _ => {}
            }
        }
    }

    /// Runs statements, and returns the rows of all of them. After a failure the connection cannot be used again.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Row>, Failure> {
        let answer = timeout(QUERY_TIMEOUT, self.query_without_timeout(sql)).await;
        answer.unwrap_or_else(|_| Err(Failure::new("the server does not answer")))
    }

    pub async fn query_without_timeout(&mut self, sql: &str) -> Result<Vec<Row>, Failure> {
        self.send(|out| frontend::query(sql, out)).await?;
        self.rows().await
    }

    /// Returns `None` if more must be received first.
    pub fn copied(&mut self) -> Result<Option<Copied>, Failure> {
        loop {
            match self.parse()? {
                Some(Message::CopyData(data)) => return Ok(Some(Copied::Data(data.into_bytes()))),
                Some(Message::ReadyForQuery(_)) => return Ok(Some(Copied::End)),
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }
}
