//! Where a mirror's source is, and how to log in there.

use keelstore_catalog::{MirrorDefinition, Password, take_tls_options};
use keelstore_core::{Error, Result};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, Host, SslMode};
use tokio_rustls::TlsConnector;

use crate::connectors::files::Folder;

/// The options of a URL that take effect. Any other one is refused.
const OPTIONS: [&str; 7] =
    ["sslmode", "sslrootcert", "channel_binding", "user", "dbname", "application_name", "options"];

pub struct Address {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Option<String>,
    /// The startup message's parameters, besides the user.
    pub parameters: Vec<(&'static str, String)>,
    pub ssl_mode: SslMode,
    pub channel_binding: ChannelBinding,
    pub tls: TlsConnector,
}

impl Address {
    /// Nothing comes from the server's own environment, such as `PGPASSWORD` or a Unix socket, because that would
    /// lend the server's identity to whoever writes the URL.
    pub fn new(mirror: &MirrorDefinition, folder: &Folder) -> Result<Self> {
        let malformed =
            || Error::invalid("write url like 'postgres://user@host:5432/database', with one host");
        for (name, _) in reqwest::Url::parse(&mirror.url).map_err(|_| malformed())?.query_pairs() {
            if !OPTIONS.contains(&&*name) {
                return Err(Error::invalid(format!(
                    "url cannot have the option {name:?}; it takes {}",
                    OPTIONS.join(", ")
                )));
            }
        }
        let (url, ssl_mode, tls) = take_tls_options(&mirror.url, |file| folder.resolve(file))?;
        let config: Config = url.parse().map_err(|_| malformed())?;
        let ([Host::Tcp(host)], Some(user)) = (config.get_hosts(), config.get_user()) else {
            return Err(malformed());
        };
        let parameters = [
            ("database", config.get_dbname()),
            ("options", config.get_options()),
            ("application_name", config.get_application_name().or(Some("keelstore"))),
            ("client_encoding", Some("UTF8")),
            ("search_path", Some("pg_catalog")),
        ];
        Ok(Self {
            host: host.clone(),
            port: config.get_ports().first().copied().unwrap_or(5432),
            user: user.to_owned(),
            password: mirror.password.as_ref().map(Password::text).transpose()?.map(str::to_owned),
            parameters: parameters
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?.to_owned())))
                .collect(),
            ssl_mode,
            channel_binding: config.get_channel_binding(),
            tls: std::sync::Arc::new(tls).into(),
        })
    }
}
