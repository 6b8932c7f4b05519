//! Starts a server on a free port, with its data in a temporary folder.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_keelstore");
pub const ADMIN_PASSWORD: &str = "the admin's sécret: 1";
pub const NDJSON: &str = "application/x-ndjson";
pub const ARROW: &str = "application/vnd.apache.arrow.stream";
pub const PARQUET: &str = "application/vnd.apache.parquet";
/// The table that most tests use.
pub const TABLE_T: &str = "CREATE TABLE t (k BIGINT PRIMARY KEY, ts BIGINT, a TEXT, b TEXT MERGE LAST, n BIGINT MERGE SUM) WITH (version = 'ts')";

const FREE_PORTS: [&str; 6] =
    ["--http", "127.0.0.1:0", "--pg", "127.0.0.1:0", "--flight", "127.0.0.1:0"];

/// This timeout does not measure speed. It only ends a test that would otherwise hang.
const REQUEST_TIME_MAX: Duration = Duration::from_secs(240);

/// Returns the path of a tool that `scripts/test` has installed.
pub fn tool(path: &str) -> PathBuf {
    let cache = || {
        std::env::var_os("XDG_CACHE_HOME")
            .map_or_else(|| std::env::home_dir().unwrap().join(".cache"), PathBuf::from)
    };
    let tools = std::env::var_os("KEELSTORE_TOOLS")
        .map_or_else(|| cache().join("keelstore"), PathBuf::from);
    let path = tools.join(path);
    assert!(path.exists(), "{} is missing; scripts/test fetches it", path.display());
    path
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text());
        self.json()
    }

    /// Checks the status, and that the message holds each of these parts.
    #[track_caller]
    pub fn fails(self, status: u16, parts: &[&str]) {
        assert_eq!(self.status, status, "{}", self.text());
        let error = &self.json()["error"];
        assert!(error["code"].is_string());
        for part in parts {
            assert!(error["message"].as_str().unwrap().contains(part), "{error} lacks {part:?}");
        }
    }
}

pub struct Server {
    process: Child,
    command: Vec<String>,
    pub folder: TempDir,
    pub url: String,
    /// The user and the password that requests and commands to this server log in with.
    pub login: Option<(String, String)>,
    agent: ureq::Agent,
}

impl Server {
    pub fn start() -> Self {
        Self::with(&["serve", "--data", "data"])
    }

    pub fn with_table_t() -> Self {
        let server = Self::start();
        server.sql(TABLE_T);
        server
    }

    pub fn with(arguments: &[&str]) -> Self {
        Self::under(&[], arguments)
    }

    /// Starts a server through `launcher`, a command that sets something up and then execs the
    /// server.
    pub fn under(launcher: &[&str], arguments: &[&str]) -> Self {
        Self::try_under(launcher, arguments).unwrap()
    }

    /// Like `under`, but returns the server's log if it exits instead of listening.
    pub fn try_under(launcher: &[&str], arguments: &[&str]) -> Result<Self, String> {
        let command = [launcher, &[BINARY], arguments, &FREE_PORTS].concat();
        let command: Vec<_> = command.into_iter().map(str::to_owned).collect();
        let folder = tempfile::tempdir().unwrap();
        let (process, url) = spawn(&folder, &command)?;
        Ok(Self { process, command, folder, url, login: None, agent: agent(REQUEST_TIME_MAX) })
    }

    /// Starts a server with authentication on, and logs in as `admin`.
    pub fn guarded(flags: &[&str]) -> Self {
        let launcher = ["env", &format!("KEELSTORE_ADMIN_PASSWORD={ADMIN_PASSWORD}")];
        let mut server = Self::under(&launcher, &[&["serve", "--data", "data"], flags].concat());
        server.log_in("admin", ADMIN_PASSWORD);
        server
    }

    pub fn log_in(&mut self, user: &str, password: &str) {
        self.login = Some((user.to_owned(), password.to_owned()));
    }

    fn port_after(&self, words: &str) -> u16 {
        let log = self.read("log");
        let address = log.split_once(words).unwrap().1.split_once(',').unwrap().0;
        address.rsplit_once(':').unwrap().1.parse().unwrap()
    }

    pub fn pg_port(&self) -> u16 {
        self.port_after("clients on ")
    }

    pub fn flight_port(&self) -> u16 {
        self.port_after("Flight SQL on ")
    }

    pub fn authorization(&self) -> Option<String> {
        let (user, password) = self.login.as_ref()?;
        Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
    }

    /// Removes an environment variable from the processes that `restart` starts.
    pub fn unset(&mut self, variable: &str) {
        self.command.retain(|word| !word.starts_with(variable));
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// Kills the server, as `kill -9` does.
    pub fn crash(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.expect_no_panic();
    }

    /// Starts a new process on the same data. Returns its log if it exits instead of listening.
    pub fn restart(&mut self) -> Result<(), String> {
        (self.process, self.url) = spawn(&self.folder, &self.command)?;
        Ok(())
    }

    pub fn crash_and_restart(&mut self) {
        self.crash();
        self.restart().unwrap();
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(&mut self) -> ExitStatus {
        kill_process(self.pid(), Signal::TERM).unwrap();
        eventually("the server stops", || self.process.try_wait().unwrap())
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.path().join(file)).unwrap()
    }

    fn expect_no_panic(&self) {
        let log = self.read("log");
        assert!(!log.contains("panicked"), "{log}");
    }

    pub fn try_post(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Answer, ureq::Error> {
        let request = self.agent.post(format!("{}{path}", self.url));
        let request = self
            .authorization()
            .into_iter()
            .fold(request, |it, value| it.header("Authorization", value));
        answer(
            headers
                .iter()
                .fold(request, |request, (name, value)| request.header(*name, *value))
                .send(body)?,
        )
    }

    pub fn post(&self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        self.try_post(path, headers, body).unwrap()
    }

    pub fn get(&self, path: &str) -> Answer {
        answer(self.agent.get(format!("{}{path}", self.url)).call().unwrap()).unwrap()
    }

    /// Returns a metric's value. `series` is a name and its labels, as `/metrics` prints them.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let request = self.agent.get(format!("{}/metrics", self.url));
        let request = (self.authorization().into_iter())
            .fold(request, |it, value| it.header("Authorization", value));
        let text = answer(request.call().unwrap()).unwrap().text();
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Posts rows to the write route. `table` may end in `?options`.
    pub fn write(&self, table: &str, content_type: &str, body: impl AsRef<[u8]>) -> Answer {
        let (table, options) = table.split_once('?').unwrap_or((table, ""));
        self.post(
            &format!("/v1/tables/{table}/rows?{options}"),
            &[("Content-Type", content_type)],
            body.as_ref(),
        )
    }

    pub fn try_sql(&self, sql: &str, params: Value) -> Answer {
        let body = json!({"sql": sql, "params": params}).to_string();
        self.post("/v1/sql", &[("Content-Type", "application/json")], body.as_bytes())
    }

    /// Runs a statement that must succeed, and returns the result's rows.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> Value {
        self.try_sql(sql, json!([])).ok()["rows"].take()
    }

    /// Every shard must pass CHECK TABLE.
    #[track_caller]
    pub fn expect_sound(&self, table: &str) {
        for shard in self.sql(&format!("CHECK TABLE {table}")).as_array().unwrap() {
            assert!(shard.as_array().unwrap().ends_with(&[json!(true), Value::Null]), "{shard}");
        }
    }

    #[track_caller]
    pub fn wait_for(&self, sql: &str, expected: Value) {
        eventually(&format!("{sql} gives {expected}"), || {
            (self.sql(sql) == expected).then_some(())
        });
    }

    /// Prepares a command that runs in the server's folder, and finds the server through
    /// `KEELSTORE_URL`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.path())
            .env("KEELSTORE_URL", &self.url)
            .envs(
                ["KEELSTORE_HTTP", "KEELSTORE_PG", "KEELSTORE_FLIGHT"]
                    .map(|name| (name, "127.0.0.1:0")),
            )
            .stdin(Stdio::null());
        if let Some((user, password)) = &self.login {
            command.envs(["KEELSTORE_USER", "PGUSER"].map(|name| (name, user)));
            command.envs(["KEELSTORE_PASSWORD", "PGPASSWORD"].map(|name| (name, password)));
        }
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Output {
        self.command(BINARY).args(arguments).output().unwrap()
    }
}

pub fn agent(patience: Duration) -> ureq::Agent {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(patience)).build().into()
}

pub fn answer(response: ureq::http::Response<ureq::Body>) -> Result<Answer, ureq::Error> {
    let (head, mut body) = response.into_parts();
    let body = body.with_config().limit(u64::MAX).read_to_vec()?;
    Ok(Answer { status: head.status.as_u16(), headers: head.headers, body })
}

fn spawn(folder: &TempDir, command: &[String]) -> Result<(Child, String), String> {
    let file = |name: &str| File::create(folder.path().join(name)).unwrap();
    let mut process = Command::new(&command[0])
        .args(&command[1..])
        .current_dir(folder.path())
        .env("TMPDIR", folder.path())
        .stdout(file("out"))
        .stderr(file("log"))
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {}: {error}", command[0]));
    let url = eventually("the server listens", || {
        let has_ended = process.try_wait().unwrap().is_some();
        let log = fs::read_to_string(folder.path().join("log")).unwrap();
        if has_ended {
            return Some(Err(log));
        }
        Some(Ok(log.split_once("listening on ")?.1.split_once(',')?.0.to_owned()))
    })?;
    Ok((process, url))
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.read("log"));
        } else {
            self.expect_no_panic();
        }
    }
}
