//! `keelstore demo`: a server in a temporary folder, and a stream of made-up orders.
//!
//! Three made-up services each know a part of an order, and their events arrive out of order.

use std::io::{IsTerminal, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use keelstore_formats::{Format, InputOptions};
use keelstore_sql::Login;
use serde_json::{Value, json};

use super::client::DEFAULT_URL;
use crate::server;
use crate::server::options::ServerOptions;
use crate::serving::ingest::Ingest;
use crate::serving::services::Services;

const TABLE: &str = "CREATE TABLE orders (
  id       BIGINT PRIMARY KEY,
  ts       TIMESTAMPTZ,
  placed   TIMESTAMPTZ   MERGE FIRST,
  region   TEXT,
  status   TEXT,
  total    DECIMAL(12,2),
  paid     DECIMAL(12,2) MERGE SUM,
  tags     TEXT[]        MERGE UNION
) WITH (version = 'ts', tombstone_ttl = '1 minute')";

const VIEW: &str = "CREATE MATERIALIZED VIEW sales AS
  SELECT date_trunc('second', placed) AS second, status, sum(total) AS value
  FROM orders GROUP BY 1, 2";

const QUERIES: [&str; 4] = [
    "SELECT status, count(*) AS orders, sum(paid) AS paid FROM orders GROUP BY status ORDER BY status",
    "SELECT region, sum(total - coalesce(paid, 0)) AS owed FROM orders GROUP BY region ORDER BY owed DESC",
    "SELECT * FROM orders ORDER BY ts DESC LIMIT 5",
    "SELECT * FROM system.tables",
];

/// The query that the console shows when it opens.
const CHART: &str = "SELECT second, status, value
FROM sales -- A live materialized view of orders.
WHERE second >= date_trunc('second', now()) - INTERVAL '30 seconds'
ORDER BY array_position(['delivered', 'shipped', 'paid', 'placed'], status), 1;";

const TICK: Duration = Duration::from_millis(100);
const ORDERS_PER_TICK: usize = 40;
/// Older orders are deleted, so that a demo left running does not fill the disk.
const ORDERS_KEPT: u64 = 1_000_000;

#[derive(Args)]
pub struct Demo {
    #[command(flatten)]
    options: ServerOptions,
    /// Do not open the console in a browser
    #[arg(long, env = "KEELSTORE_NO_BROWSER", value_parser = BoolishValueParser::new())]
    no_browser: bool,
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let data = tempfile::Builder::new().prefix("keelstore-demo-").tempdir()?;
        let opens_browser = !self.no_browser && std::io::stdout().is_terminal();
        let beside =
            async |services: &Services, url: &str| stream(services, url, opens_browser).await;
        server::run(data.path(), &self.options, None, Some(CHART), beside)
    }
}

async fn stream(services: &Services, url: &str, opens_browser: bool) -> Result<()> {
    // If any user exists at this point, it is the admin.
    let users = services.engine.users();
    let admin = users.iter().next().map(|(name, user)| Login::by_password(name, user.id, None));
    let client = services.sql.client(admin, false);
    for sql in [TABLE, VIEW] {
        services.execute(&client, sql.to_owned(), Vec::new()).await?;
    }
    let mut shop = Shop::default();
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    for tick in 0_u64.. {
        ticks.tick().await;
        let body = Value::from(shop.advance(services.engine.now().0 / 1000)).to_string().into();
        let ingest = Ingest {
            format: Format::Json,
            body,
            options: InputOptions::default(),
            idempotency_key: None,
            first_record: 1,
            of_a_load: None,
        };
        ingest.run(services, &client, "orders").await?;
        if tick == 0 {
            introduce(url)?;
            if opens_browser {
                open_in_browser(url);
            }
        }
    }
    Ok(())
}

/// Opens the URL if there is a desktop. A failure is ignored, because the URL has been printed.
fn open_in_browser(url: &str) {
    let has_desktop =
        ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|it| std::env::var_os(it).is_some());
    let opener = match cfg!(target_os = "macos") {
        true => "open",
        false if has_desktop => "xdg-open",
        false => return,
    };
    let mut command = tokio::process::Command::new(opener);
    // The browser gets its own process group, so that Ctrl-C does not close it too.
    command
        .arg(url)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let _ = command.spawn();
}

fn introduce(url: &str) -> Result<()> {
    let program = std::env::args().next().unwrap_or_else(|| "keelstore".to_owned());
    let sql = if url == DEFAULT_URL {
        format!("{program} sql")
    } else {
        format!("{program} sql --url {url}")
    };
    let mut out = std::io::stdout().lock();
    writeln!(
        out,
        "\nThe console is at {url} with a live chart.\n\nPartial updates of made-up orders are streaming into:\n"
    )?;
    writeln!(
        out,
        "{TABLE}\n\nThe chart reads:\n\n{VIEW}\n\nIn another terminal, run these twice and see them change:\n"
    )?;
    for query in QUERIES {
        writeln!(out, "  {sql} -c \"{query}\"")?;
    }
    Ok(writeln!(
        out,
        "\nOr open a shell with `{sql}`. Ctrl-C stops the demo and removes its data."
    )?)
}

#[derive(Default)]
struct Shop {
    last_id: u64,
    /// The events that have not arrived yet, each with its arrival time in milliseconds.
    travelling: Vec<(i64, Value)>,
}

impl Shop {
    /// Takes new orders, and returns the events that have arrived by `now`.
    fn advance(&mut self, now: i64) -> Vec<Value> {
        for _ in 0..ORDERS_PER_TICK {
            self.take_order(now);
        }
        self.travelling
            .extract_if(.., |(arrives, _)| *arrives <= now)
            .map(|(_, event)| event)
            .collect()
    }

    fn take_order(&mut self, now: i64) {
        self.last_id += 1;
        let (id, cents) = (self.last_id, fastrand::i64(500..30_000));
        let money = |cents: i64| format!("{}.{:02}", cents / 100, cents % 100);
        let pick = |words: &[&'static str]| words[fastrand::usize(..words.len())];
        let mut at = now;
        let mut send = |after: i64, delay: i64, mut event: Value| {
            at += after;
            (event["id"], event["ts"]) = (id.into(), at.into());
            self.travelling.push((at + delay, event));
        };
        let region = pick(&["north", "south", "east", "west"]);
        send(
            0,
            0,
            json!({"placed": now, "region": region, "status": "placed", "total": money(cents), "tags": [pick(&["web", "app"])]}),
        );
        let (step, lag) = (|| fastrand::i64(500..4000), || fastrand::i64(0..3000));
        send(
            step(),
            lag(),
            json!({"paid": money(cents / 2), "tags": [pick(&["card", "voucher"])]}),
        );
        send(
            step(),
            lag(),
            json!({"paid": money(cents - cents / 2), "status": "paid", "tags": ["card"]}),
        );
        send(step(), lag(), json!({"status": "shipped"}));
        send(step(), lag(), json!({"status": "delivered"}));
        if id > ORDERS_KEPT {
            self.travelling.push((now, json!({"id": id - ORDERS_KEPT, "_op": "delete"})));
        }
    }
}
