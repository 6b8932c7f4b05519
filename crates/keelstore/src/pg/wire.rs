//! Splits a connection's bytes into messages of bounded size.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use keelstore_core::Error;
use keelstore_core::limits::STATEMENT_BYTES_MAX;
use keelstore_engine::{Engine, Reservation};
use keelstore_formats::catching;
use pgwire::messages::{DecodeContext, Message};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::failure::{Failure, Result, violation};
use crate::serving::port::{Io, START_TIME_MAX, linger};

/// The largest message accepted from a client that has not logged in.
pub const FIRST_BYTES_MAX: usize = 10_000;
pub const MESSAGE_BYTES_MAX: usize = STATEMENT_BYTES_MAX + (1 << 20);
/// A message larger than this counts against the memory budget, and must arrive within
/// `LARGE_MESSAGE_TIME_MAX`.
const FREE_BYTES: usize = 256 << 10;
const LARGE_MESSAGE_TIME_MAX: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 8 << 10;

pub struct Wire {
    stream: Box<dyn Io>,
    engine: Arc<Engine>,
    input: BytesMut,
    pub output: BytesMut,
    /// The reservation for the last message, if it was large. It is released before waiting for the
    /// client.
    memory: Option<Reservation>,
}

/// A message's type byte and its body, which is everything after the length.
pub struct Frame(pub u8, pub BytesMut);

impl Frame {
    /// Decodes the message, which starts with `strings` strings. This guards against `pgwire`'s
    /// decoders, which panic on a short message and silently replace invalid UTF-8.
    pub fn decode<M: Message>(self, strings: usize) -> Result<M> {
        let Self(tag, mut body) = self;
        if body[..].split(|&byte| byte == 0).take(strings).any(|text| str::from_utf8(text).is_err())
        {
            return Err(keelstore_core::SqlState::CharacterNotInRepertoire
                .error("the message is not UTF-8, the only client_encoding")
                .into());
        }
        let len = body.len() + 4;
        match catching(|| M::decode_body(&mut body, len, &DecodeContext::default())) {
            Ok(Ok(message)) if body.is_empty() => Ok(message),
            _ => Err(violation(format!("a message of type {:?} is malformed", char::from(tag)))),
        }
    }
}

impl Wire {
    pub fn new(stream: Box<dyn Io>, engine: Arc<Engine>) -> Self {
        Self { stream, engine, input: BytesMut::new(), output: BytesMut::new(), memory: None }
    }

    pub async fn secure(&mut self, tls: &TlsAcceptor) -> Result<()> {
        // Bytes received before the handshake would be mistaken for bytes that arrived encrypted.
        if !self.input.is_empty() {
            return Err(violation("bytes follow the request for TLS"));
        }
        self.output.extend_from_slice(b"S");
        self.flush(START_TIME_MAX).await?;
        let plain = std::mem::replace(&mut self.stream, Box::new(tokio::io::empty()));
        self.stream = Box::new(tls.accept(plain).await?);
        Ok(())
    }

    async fn fill(&mut self, len: usize) -> Result<()> {
        while self.input.len() < len {
            self.input.reserve(READ_BYTES.max(len - self.input.len()));
            if self.stream.read_buf(&mut self.input).await? == 0 {
                return Err(Failure::Gone);
            }
        }
        Ok(())
    }

    /// Reads one message. `head` is 1 if a type byte precedes the length, and otherwise 0. This is
    /// cancel-safe: dropping the future loses no bytes.
    async fn read(&mut self, head: usize, bytes_max: usize) -> Result<Frame> {
        // Free the buffer if it grew for a large message.
        if self.memory.take().is_some() {
            self.input = BytesMut::from(&self.input[..]);
        }
        self.fill(head + 4).await?;
        let len = (&self.input[head..]).get_u32() as usize;
        if len > bytes_max && bytes_max == MESSAGE_BYTES_MAX {
            return Err(Failure::Fatal(
                "54000",
                "a message is past the limit of 16 MiB".to_owned(),
            ));
        } else if !(4..=bytes_max).contains(&len) {
            return Err(violation(
                "a message has a wrong length; this port speaks PostgreSQL's protocol",
            ));
        } else if len > FREE_BYTES {
            let wait_max = self.engine.settings().write_wait_max;
            let memory = self.engine.memory().admit(len as u64, wait_max).await;
            self.memory = Some(memory.map_err(|error| Failure::Fatal("53000", error.message))?);
            let slow = |_| violation("a message stopped arriving");
            timeout(LARGE_MESSAGE_TIME_MAX, self.fill(head + len)).await.map_err(slow)??;
        }
        self.fill(head + len).await?;
        let mut body = self.input.split_to(head + len);
        Ok(Frame(body.split_to(head + 4)[0], body))
    }

    /// Reads a startup packet. These come before the login, and have no type byte.
    pub async fn packet(&mut self) -> Result<BytesMut> {
        Ok(self.read(0, FIRST_BYTES_MAX).await?.1)
    }

    pub async fn frame(&mut self, bytes_max: usize) -> Result<Frame> {
        self.read(1, bytes_max).await
    }

    /// Whether the next message has begun to arrive, and is Sync.
    pub fn sync_is_next(&self) -> bool {
        self.input.first() == Some(&b'S')
    }

    /// Runs `work`, but drops it if the client hangs up first.
    pub async fn unless_gone<T>(
        &mut self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T> {
        let watch = async {
            while self.input.len() < FREE_BYTES {
                self.fill(self.input.len() + 1).await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            done = work => Ok(done?),
            gone = watch => gone,
        }
    }

    pub fn send(&mut self, message: impl Message) -> Result<()> {
        let start = self.output.len();
        message.encode(&mut self.output).map_err(|error| {
            self.output.truncate(start);
            Error::too_large(format!("the answer cannot be sent: {error}")).into()
        })
    }

    pub fn is_full(&self) -> bool {
        self.output.len() >= FREE_BYTES
    }

    /// Sends the buffered output. Gives up if the client reads nothing for as long as `patience`.
    pub async fn flush(&mut self, patience: Duration) -> Result<()> {
        self.memory.iter_mut().for_each(|memory| memory.resize(0));
        let is_large = self.output.len() > 2 * FREE_BYTES;
        while !self.output.is_empty() {
            let written = timeout(patience, self.stream.write_buf(&mut self.output)).await;
            written.ok().transpose()?.filter(|&bytes| bytes > 0).ok_or(Failure::Gone)?;
        }
        if is_large {
            self.output = BytesMut::new();
        }
        Ok(timeout(patience, self.stream.flush()).await.map_err(|_| Failure::Gone)??)
    }

    pub async fn close(&mut self, failure: &Failure) {
        let patience = Duration::from_secs(1);
        if matches!(failure, Failure::Gone) {
            // A client that sent a cancel request waits for TLS to shut down properly.
            let _ = timeout(patience, self.stream.shutdown()).await;
        } else if self.send(failure.response("FATAL")).and(self.flush(patience).await).is_ok() {
            linger(&mut self.stream).await;
        }
    }
}
