//! The options `sslmode` and `sslrootcert`. They work as in PostgreSQL's own clients, except that
//! every mode that verifies the certificate also verifies the host name.

use std::sync::Arc;

use keelstore_core::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use std::path::PathBuf;
use tokio_postgres::config::SslMode;

use ::ring::digest;
use webpki::RawPublicKeyEntity;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

/// Parses `sslmode` and `sslrootcert`, and returns the URL without them, because the driver
/// supports them only in part. `resolve` finds the file of certificates.
pub fn take_tls_options(
    url: &str,
    resolve: impl Fn(&str) -> Result<PathBuf>,
) -> Result<(String, SslMode, ClientConfig)> {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut mode, mut authorities, mut rest) = ("prefer".to_owned(), None, Vec::new());
    for option in query.split_terminator('&') {
        match url::form_urlencoded::parse(option.as_bytes()).next() {
            Some((name, value)) if name == "sslmode" => mode = value.into_owned(),
            Some((name, value)) if name == "sslrootcert" => authorities = Some(value.into_owned()),
            _ => rest.push(option),
        }
    }
    let (mode, verifies) = match mode.as_str() {
        "disable" => (SslMode::Disable, false),
        "prefer" => (SslMode::Prefer, authorities.is_some()),
        "require" => (SslMode::Require, authorities.is_some()),
        "verify-ca" | "verify-full" => (SslMode::Require, true),
        _ => {
            return Err(Error::invalid(format!(
                "sslmode cannot be {mode:?}; it is disable, prefer, require, verify-ca or verify-full"
            )));
        }
    };
    #[expect(deprecated, reason = "the other clients use it, and one provider is enough")]
    let provider = Arc::new(ring::default_provider());
    let anyone = Arc::new(Anyone(provider.signature_verification_algorithms));
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.map_err(|error| Error::bug(error.to_string()))?;
    let config = match verifies {
        true => config.with_root_certificates(roots(authorities.as_deref(), resolve)?),
        false => config.dangerous().with_custom_certificate_verifier(anyone),
    };

    Ok((format!("{base}?{}", rest.join("&")), mode, config.with_no_client_auth()))
}

/// Returns what binds a login to the server's certificate: its hash, by the function that its signature uses.
pub fn server_end_point(certificate: &CertificateDer) -> Option<Vec<u8>> {
    let hash =
        match Certificate::from_der(certificate).ok()?.signature_algorithm.oid.to_string().as_str()
        {
            // The first of each pair is RSA, and the second ECDSA. SHA-256 also stands in for SHA-1.
            "1.2.840.113549.1.1.5"
            | "1.2.840.10045.4.1"
            | "1.2.840.113549.1.1.11"
            | "1.2.840.10045.4.3.2" => &digest::SHA256,
            "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
            "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
            _ => return None,
        };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}

fn roots(file: Option<&str>, resolve: impl Fn(&str) -> Result<PathBuf>) -> Result<RootCertStore> {
    let certificates = match file {
        None | Some("system") => rustls_native_certs::load_native_certs().certs,
        Some(file) => {
            CertificateDer::pem_file_iter(resolve(file)?).and_then(Iterator::collect).map_err(
                |error| Error::invalid(format!("cannot read sslrootcert {file:?}: {error}")),
            )?
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(Error::invalid(
            "no certificate authority was found; name one with sslrootcert",
        ));
    }
    Ok(roots)
}

/// A verifier that accepts any certificate: the connection is encrypted, but the server is not
/// authenticated.
#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl Anyone {
    /// Checks that the server has its certificate's key, which channel binding relies on. Rustls's
    /// own check refuses X.509 version 1, which the commands in PostgreSQL's manual produce.
    fn verify(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = Certificate::from_der(certificate)
            .and_then(|parsed| parsed.tbs_certificate.subject_public_key_info.to_der());
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let of_scheme = self.0.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|it| key.verify_signature(*it, message, signed.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }
}

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
