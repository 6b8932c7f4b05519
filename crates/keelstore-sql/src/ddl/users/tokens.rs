//! API tokens. Only a token's hash is stored. Its text has its user's name, so that no search is needed.

use std::net::IpAddr;

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use keelstore_catalog::{Secret, Token, Users};
use keelstore_core::ColumnType::Text;
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::Transaction;
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};

use crate::client::{Client, Login};
use crate::common::action::Action;
use crate::common::error::unless;
use crate::common::rows::{Columns, Rows, text};
use crate::parser::TokenStatement;
use crate::planner::cells;
use crate::planner::query::Planner;

pub(crate) const COLUMNS: &Columns = &[("token", Text)];
pub const TOKEN_PREFIX: &str = "keelstore_";

fn hash(token: &str) -> Secret {
    Secret(BASE64.encode(digest(&SHA256, token.as_bytes())))
}

/// Returns the login of a token that exists. [`Client::authorize`] checks whether it has expired.
pub fn login_of_token(users: &Users, token: &str, address: IpAddr) -> Option<Login> {
    let name = BASE64.decode(token.strip_prefix(TOKEN_PREFIX)?.split_once('.')?.0).ok()?;
    let ((name, user), hash) = (users.get_key_value(str::from_utf8(&name).ok()?)?, hash(token));
    let exists = user.tokens.values().any(|it| it.hash == hash);
    exists.then(|| Login {
        name: name.as_str().into(),
        id: user.id,
        token: Some(hash),
        address: Some(address),
    })
}

fn owner(client: &Client, named: Option<String>) -> Result<String> {
    let name = named.unwrap_or_else(|| client.session_user().to_owned());
    if client.user_name().is_none() {
        return Err(super::authentication_is_off());
    } else if name != client.session_user() {
        client.authorize(Action::ManageOthersLogins)?;
    }
    Ok(name)
}

/// Returns the new token, if the statement makes one.
pub(crate) async fn run(
    planner: &Planner,
    work: &mut Transaction,
    statement: TokenStatement,
) -> Result<Option<Rows>> {
    let client = &planner.names.client;
    match statement {
        TokenStatement::Create { name, user, valid_until } => {
            let (user, created_at, mut expires_at) =
                (owner(client, user)?, client.engine.now(), None);
            if let Some(time) = valid_until {
                let time = cells::time(planner, &time).await?.filter(|it| *it > created_at);
                expires_at = Some(
                    time.ok_or_else(|| Error::invalid("VALID UNTIL takes a time in the future"))?,
                );
            }
            let random: [u8; 32] =
                generate(&SystemRandom::new()).expect("the system has random numbers").expose();
            let token = format!("{TOKEN_PREFIX}{}.{}", BASE64.encode(&user), BASE64.encode(random));
            work.create_token(&user, &name, Token { hash: hash(&token), created_at, expires_at })?;
            Rows::listed(COLUMNS, &[vec![text(token)]]).map(Some)
        }
        TokenStatement::Drop { name, user, if_exists } => {
            let dropped = work.drop_token(&owner(client, user)?, &name);
            unless(if_exists, ErrorKind::NotFound, dropped).map(|()| None)
        }
    }
}
