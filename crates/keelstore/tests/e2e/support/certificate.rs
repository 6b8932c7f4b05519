//! Certificates made by OpenSSL.

use std::process::Command;

use tempfile::TempDir;

use super::programs::stdout;
use super::server::Server;

/// A certificate for 127.0.0.1, and its key.
pub struct Certificate(TempDir);

impl Certificate {
    /// Creates a certificate signed by `authority`, or a self-signed one if there is none.
    pub fn new(authority: Option<&Self>) -> Self {
        let own = Self(tempfile::tempdir().unwrap());
        let mut openssl = Command::new("openssl");
        openssl.args(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(' '),
        );
        openssl.args([
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-out",
            &own.file(),
            "-keyout",
            &own.key(),
        ]);
        openssl.args(["-subj", &format!("/CN=test {}", fastrand::u64(..))]);
        if let Some(authority) = authority {
            openssl.args(["-CA", &authority.file(), "-CAkey", &authority.key()]);
            openssl.args(["-addext", "basicConstraints=CA:false"]);
        }
        stdout(openssl.output().unwrap());
        own
    }

    pub fn file(&self) -> String {
        self.0.path().join("cert.pem").display().to_string()
    }

    pub fn key(&self) -> String {
        self.0.path().join("key.pem").display().to_string()
    }

    /// Starts a server with this certificate, and with authentication on.
    pub fn serve(&self) -> Server {
        Server::guarded(&["--tls-cert", &self.file(), "--tls-key", &self.key()])
    }

    pub fn variables(&self) -> Vec<String> {
        vec![
            format!("KEELSTORE_TLS_CERT={}", self.file()),
            format!("KEELSTORE_TLS_KEY={}", self.key()),
        ]
    }
}
