//! A server's log, on standard error. A healthy server logs only its start and its stop.

use std::io::IsTerminal;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use tracing_subscriber::EnvFilter;

#[derive(Args)]
pub struct LogOptions {
    /// The least level that is logged: error, warn, info, debug or trace
    #[arg(long, env = "KEELSTORE_LOG", value_name = "LEVEL", default_value = "info")]
    log: String,
    /// With json, each line of the log is an object
    #[arg(long, env = "KEELSTORE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogOptions {
    pub fn start(&self) -> Result<()> {
        // Check each level: the filter would take any other word for a module name, and turn the
        // whole log off.
        for level in self.log.split(',').filter(|part| !part.contains('=')) {
            level.parse::<tracing::level_filters::LevelFilter>().context("--log")?;
        }
        // Silence librdkafka, which logs each failed connection. A source reports an outage once.
        let filter = EnvFilter::try_new(format!("rdkafka=off,librdkafka=off,{}", self.log));
        let log = tracing_subscriber::fmt()
            .with_env_filter(filter.context("--log")?)
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
            LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
        }
        Ok(())
    }
}
