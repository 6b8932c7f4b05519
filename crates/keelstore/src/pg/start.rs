//! The start of a connection: TLS, the startup message and authentication.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use keelstore_sql::{Client, Login};
use pgwire::messages::startup::{
    Authentication, BackendKeyData, GssEncRequest, NegotiateProtocolVersion, SASLInitialResponse,
    SecretKey, SslRequest, Startup,
};
use ring::rand::{SystemRandom, generate};

use super::failure::{Failure, Result, violation};
use super::wire::{FIRST_BYTES_MAX, Frame, Wire};
use super::{CancelKey, Port};
use crate::auth::{MECHANISM, Scram};
use crate::serving::port::START_TIME_MAX;

const CANCEL_REQUEST: i32 = 80_877_102;

pub async fn start(port: &Port, wire: &mut Wire, from: IpAddr) -> Result<(Arc<Client>, CancelKey)> {
    let mut startup: Startup = Frame(b'0', first_packet(port, wire).await?).decode(0)?;
    let unknown: Vec<_> =
        startup.parameters.extract_if(.., |name, _| name.starts_with("_pq_.")).collect();
    if startup.protocol_number_minor > 0 || !unknown.is_empty() {
        let names = unknown.into_iter().map(|(name, _)| name).collect();
        wire.send(NegotiateProtocolVersion::new(Startup::PROTOCOL_VERSION_3_0, names))?;
    }
    let user = startup.parameters.remove("user").unwrap_or_default();
    let login = match port.services.logins.is_needed() {
        true => Some(log_in(port, wire, from, &user).await?),
        false => None,
    };
    let (client, process_id) = port.services.sql.connect(login)?;
    for (name, value) in &startup.parameters {
        match name.to_ascii_lowercase().as_str() {
            // These are ignored. Drivers send their machine's values, and then follow what the
            // server reports.
            "database" | "client_encoding" | "datestyle" => {}
            "options" => set_options(&client, value)?,
            _ => client.set(name, value)?,
        }
    }
    let mut key: CancelKey =
        generate(&SystemRandom::new()).expect("the system has random numbers").expose();
    // Clients read the first half of the key as a process id. The second half is the secret.
    key[..4].copy_from_slice(&process_id.to_be_bytes());
    wire.send(Authentication::Ok)?;
    wire.send(BackendKeyData::new((&key[..4]).get_i32(), SecretKey::I32((&key[4..]).get_i32())))?;
    Ok((client, key))
}

/// Negotiates TLS, and returns the startup packet that follows.
async fn first_packet(port: &Port, wire: &mut Wire) -> Result<BytesMut> {
    let mut is_secure = false;
    loop {
        let packet = wire.packet().await?;
        match ((&packet[..]).try_get_i32().unwrap_or(0), &port.tls) {
            (SslRequest::BODY_MAGIC_NUMBER, Some(tls)) if !is_secure => {
                wire.secure(tls).await?;
                is_secure = true;
            }
            (SslRequest::BODY_MAGIC_NUMBER | GssEncRequest::BODY_MAGIC_NUMBER, _) => {
                wire.output.extend_from_slice(b"N");
                wire.flush(START_TIME_MAX).await?;
            }
            // Most clients send a cancel request without TLS, even if their connection uses it.
            (CANCEL_REQUEST, _) => {
                let client = port.clients.lock().get(&packet[4..]).cloned();
                client.inspect(|client| client.cancel());
                return Err(Failure::Gone);
            }
            (_, Some(_)) if !is_secure => {
                let cause = "this port takes only TLS; connect with sslmode=require or verify-full";
                return Err(Failure::Fatal("28000", cause.to_owned()));
            }
            (version, _) if version >> 16 != 3 => {
                return Err(violation("the protocol's version must be 3"));
            }
            _ => return Ok(packet),
        }
    }
}

async fn log_in(port: &Port, wire: &mut Wire, from: IpAddr, user: &str) -> Result<Login> {
    async fn ask(wire: &mut Wire, question: Authentication) -> Result<Frame> {
        wire.send(question)?;
        wire.flush(START_TIME_MAX).await?;
        let answer = Some(wire.frame(FIRST_BYTES_MAX).await?).filter(|frame| frame.0 == b'p');
        answer.ok_or_else(|| violation(format!("log in with {MECHANISM}")))
    }
    let logins = &port.services.logins;
    let first: SASLInitialResponse =
        ask(wire, Authentication::SASL(vec![MECHANISM.to_owned()])).await?.decode(1)?;
    if first.auth_method != MECHANISM {
        return Err(violation(format!("log in with {MECHANISM}")));
    }
    let (scram, challenge) = Scram::start(logins, user, &first.data.unwrap_or_default()).await?;
    let Frame(_, last) = ask(wire, Authentication::SASLContinue(challenge.into())).await?;
    let (login, signature) = scram.finish(logins, from, &last).await?;
    wire.send(Authentication::SASLFinal(signature.into()))?;
    Ok(login)
}

/// Applies the `options` parameter, such as `-c statement_timeout=5s`. A backslash escapes a space.
fn set_options(client: &Client, options: &str) -> Result<()> {
    for option in options.replace("\\ ", "\0").split_whitespace().filter(|word| *word != "-c") {
        let option = option.trim_start_matches("--").trim_start_matches("-c").replace('\0', " ");
        let (name, value) = option.split_once('=').unwrap_or((&option, ""));
        client.set(&name.replace('-', "_"), value)?;
    }
    Ok(())
}
