//! A real PostgreSQL on loopback.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::broker::reserve_address;
use super::programs::stdout;
use super::server::eventually;

const NOBODY: u32 = 65534;

pub(super) fn spawn_logged(command: &mut Command, folder: &Path) -> Child {
    let log = File::create(folder.join("log")).unwrap();
    command.current_dir(folder).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
}

pub(super) fn log(folder: &TempDir) -> String {
    fs::read_to_string(folder.path().join("log")).unwrap()
}

/// Finds one of PostgreSQL's programs. Debian keeps the server's programs off the PATH.
pub fn program(name: &str) -> PathBuf {
    let given = ["POSTGRESQL_BIN", "PATH"].map(|name| std::env::var_os(name).unwrap_or_default());
    let debian = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let initdb = (given.iter().flat_map(std::env::split_paths))
        .chain(debian.map(|version| version.path().join("bin")))
        .find_map(|folder| folder.join("initdb").canonicalize().ok());
    initdb.expect("PostgreSQL is missing; scripts/test installs it").with_file_name(name)
}

pub struct PostgreSQL {
    process: Child,
    folder: TempDir,
    pub port: u16,
}

/// Prepares a command that runs as `nobody` if the tests run as root, which PostgreSQL refuses.
fn as_its_user(folder: &Path, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder);
    if geteuid().is_root() {
        std::os::unix::fs::chown(folder, Some(NOBODY), None).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn serve(folder: &Path, port: u16) -> Child {
    let arguments = format!("-D data -p {port} -F -k ");
    spawn_logged(as_its_user(folder, program("postgres")).args(arguments.split(' ')), folder)
}

impl PostgreSQL {
    pub fn start() -> Self {
        Self::prepared("")
    }

    /// Starts PostgreSQL, after running `script` in its data folder.
    pub fn prepared(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let create = "-A trust -U postgres -E UTF8 --no-locale --no-sync data".split(' ');
        stdout(as_its_user(folder.path(), program("initdb")).args(create).output().unwrap());
        let settings = "echo \"wal_level = logical\nmax_prepared_transactions = 1\nlisten_addresses = '127.0.0.1'\" >> postgresql.conf";
        let script = ["-ec", &format!("cd data\n{settings}\n{script}")];
        stdout(as_its_user(folder.path(), "sh").args(script).output().unwrap());
        let port = reserve_address().0.local_addr().unwrap().port();
        let mut server = Self { process: serve(folder.path(), port), folder, port };
        server.wait_until_up();
        server
    }

    fn wait_until_up(&mut self) {
        eventually("PostgreSQL answers", || {
            assert!(self.process.try_wait().unwrap().is_none(), "{}", log(&self.folder));
            self.psql().args(["-c", ""]).output().unwrap().status.success().then_some(())
        });
    }

    /// Crashes PostgreSQL with SIGQUIT. It ends its children first, waits for no client, and must
    /// recover at its next start.
    pub fn crash(&mut self) {
        if self.process.try_wait().is_ok_and(|ended| ended.is_none()) {
            let _ = kill_process(Pid::from_child(&self.process), Signal::QUIT);
            let _ = self.process.wait();
        }
    }

    pub fn restart(&mut self) {
        self.process = serve(self.folder.path(), self.port);
        self.wait_until_up();
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join("data").join(name)
    }

    /// Creates a database, and returns its URL.
    pub fn database(&self, name: &str) -> String {
        self.sql(&format!("CREATE DATABASE {name}"));
        format!("postgres://postgres@127.0.0.1:{}/{name}", self.port)
    }

    fn psql(&self) -> Command {
        let mut command = Command::new(program("psql"));
        command.arg(format!("postgresql://postgres@127.0.0.1:{}/postgres", self.port));
        command.args(["-XAtq", "-v", "ON_ERROR_STOP=1"]).env("PGCLIENTENCODING", "UTF8");
        command.env("PGTZ", "UTC");
        command
    }

    /// Runs a script, in which each statement commits by itself. Returns one line for each row.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(script.as_bytes()).unwrap();
        file.rewind().unwrap();
        stdout(self.psql().stdin(file).output().unwrap()).trim_end().to_owned()
    }
}

impl Drop for PostgreSQL {
    fn drop(&mut self) {
        self.crash();
    }
}
