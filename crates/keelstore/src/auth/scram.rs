//! The server's side of SCRAM-SHA-256 (RFC 5802), without channel binding. The existing libraries
//! cannot be used: their servers need the salted password, and Keelstore stores only the verifier.

use std::net::IpAddr;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use keelstore_catalog::User;
use keelstore_core::{Error, Result};
use keelstore_sql::{Login, Verifier};
use ring::rand::{SystemRandom, generate};

use super::Logins;

pub const MECHANISM: &str = "SCRAM-SHA-256";

pub struct Scram {
    name: String,
    user: Option<User>,
    verifier: Verifier,
    /// The required text of the client's final message, up to its proof.
    expected: String,
    /// The client's first message and the server's answer to it.
    messages: String,
}

fn malformed() -> Error {
    Error::invalid("the SCRAM message is malformed")
}

impl Scram {
    /// Takes the client's first message, and returns the server's answer.
    pub async fn start(logins: &Logins, name: &str, first: &[u8]) -> Result<(Self, String)> {
        let (header, bare) = str::from_utf8(first)
            .ok()
            .and_then(|it| it.split_at_checked(3))
            .ok_or_else(malformed)?;
        let nonce = bare.split(',').nth(1).and_then(|nonce| nonce.strip_prefix("r="));
        let nonce = nonce.filter(|_| ["n,,", "y,,"].contains(&header)).ok_or_else(malformed)?;
        let own: [u8; 18] =
            generate(&SystemRandom::new()).expect("the system has random numbers").expose();
        let (nonce, (user, verifier)) =
            (nonce.to_owned() + &BASE64_STANDARD.encode(own), logins.user(name).await?);
        let answer = format!(
            "r={nonce},s={},i={}",
            BASE64_STANDARD.encode(&verifier.salt),
            verifier.iterations
        );
        let expected = format!("c={},r={nonce}", BASE64_STANDARD.encode(header));
        let messages = format!("{bare},{answer}");
        Ok((Self { name: name.to_owned(), user, verifier, expected, messages }, answer))
    }

    /// Checks the client's final message, and returns the login and the server's answer.
    pub async fn finish(
        self,
        logins: &Logins,
        from: IpAddr,
        last: &[u8],
    ) -> Result<(Login, String)> {
        let proof =
            last.strip_prefix(self.expected.as_bytes()).and_then(|it| it.strip_prefix(b",p="));
        let proof = proof.and_then(|proof| BASE64_STANDARD.decode(proof).ok()?.try_into().ok());
        let (proof, messages) =
            (proof.ok_or_else(malformed)?, format!("{},{}", self.messages, self.expected));
        let check = async {
            let is_proven = self.verifier.is_proven(&messages, &proof);
            Ok(self.user.as_ref().filter(|_| is_proven).map(|user| user.id))
        };
        let login = logins.noted(
            Some(&self.name),
            from,
            logins.throttle.judge(from, &self.name, check).await,
        )?;
        Ok((login, format!("v={}", BASE64_STANDARD.encode(self.verifier.signature(&messages)))))
    }
}
