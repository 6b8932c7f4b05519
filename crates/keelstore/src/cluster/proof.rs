//! How two nodes show each other that they know the cluster's secret, without sending it.
//!
//! A request carries a nonce and its HMAC, which is valid only for the address that was called. The
//! response carries a different HMAC of the same nonce. This does not stop an attacker who can read
//! or change the traffic; only TLS does.

use axum::http::{HeaderMap, HeaderValue};
use ring::hmac::{self, HMAC_SHA256, Key};
use ring::rand::{SystemRandom, generate};

const HEADER: &str = "keelstore-proof";
const NONCE_BYTES: usize = 16;

#[derive(Clone)]
pub struct Secret(Key);

/// One request and its response.
pub struct Exchange {
    key: Key,
    nonce: [u8; NONCE_BYTES],
    address: String,
}

#[derive(Clone, Copy)]
pub enum Side {
    Request,
    Response,
}

fn given(headers: &HeaderMap) -> Option<([u8; NONCE_BYTES], Vec<u8>)> {
    let bytes = hex::decode(headers.get(HEADER)?).ok()?;
    bytes.split_first_chunk().map(|(nonce, tag)| (*nonce, tag.to_vec()))
}

impl Secret {
    /// Derives the key from the secret and the catalog's identity, so that two clusters with the
    /// same secret still refuse each other.
    pub fn new(secret: &[u8], catalog: u64) -> Self {
        let own = hmac::sign(&Key::new(HMAC_SHA256, secret), &catalog.to_le_bytes());
        Self(Key::new(HMAC_SHA256, own.as_ref()))
    }

    pub fn call(&self, address: &str) -> Exchange {
        let nonce = generate(&SystemRandom::new()).expect("the system has random numbers").expose();
        Exchange { key: self.0.clone(), nonce, address: address.to_owned() }
    }

    /// Verifies a request. Returns `None` unless it proves the secret and was meant for `address`.
    pub fn accept(&self, address: &str, request: &HeaderMap) -> Option<Exchange> {
        let exchange =
            Exchange { key: self.0.clone(), nonce: given(request)?.0, address: address.to_owned() };
        exchange.is_proven(Side::Request, request).then_some(exchange)
    }
}

impl Exchange {
    fn message(&self, side: Side) -> Vec<u8> {
        [&[side as u8][..], &self.nonce, self.address.as_bytes()].concat()
    }

    pub fn prove(&self, side: Side, headers: &mut HeaderMap) {
        let tag = hmac::sign(&self.key, &self.message(side));
        let proof = hex::encode([&self.nonce, tag.as_ref()].concat());
        headers.insert(HEADER, HeaderValue::try_from(proof).expect("it is hexadecimal"));
    }

    pub fn is_proven(&self, side: Side, headers: &HeaderMap) -> bool {
        given(headers)
            .is_some_and(|(_, tag)| hmac::verify(&self.key, &self.message(side), &tag).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_secret_catalog_address_side_and_exchange() {
        let (secret, mut request, mut response) =
            (Secret::new(b"s", 1), HeaderMap::new(), HeaderMap::new());
        let call = secret.call("a:1");
        call.prove(Side::Request, &mut request);
        secret.accept("a:1", &request).unwrap().prove(Side::Response, &mut response);
        assert!(call.is_proven(Side::Response, &response));

        assert!(Secret::new(b"t", 1).accept("a:1", &request).is_none());
        assert!(Secret::new(b"s", 2).accept("a:1", &request).is_none());
        assert!(secret.accept("a:2", &request).is_none());
        assert!(secret.accept("a:1", &response).is_none());
        assert!(!call.is_proven(Side::Response, &request));
        assert!(!secret.call("a:1").is_proven(Side::Response, &response));
    }
}
