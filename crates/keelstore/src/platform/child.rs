//! Runs this program as a child process with a memory limit, to read a user's file. A few damaged
//! bytes can make a library allocate without bound or overflow its stack, and either would kill the
//! server if it happened there.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use keelstore_core::{Error, ErrorKind, Result};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

const MEMORY_BYTES_MAX: u64 = 2 << 30;
/// The longest error message of a child. It must fit in a pipe's buffer, because the parent reads
/// standard error last.
const MESSAGE_CHARS_MAX: usize = 1000;
const EXITS: [(u8, ErrorKind); 3] =
    [(3, ErrorKind::Invalid), (4, ErrorKind::TooLarge), (5, ErrorKind::Unavailable)];

pub fn failed(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("cannot run the reader of the file: {error}"))
}

/// Prepares a child process that runs the hidden command `name`.
pub fn command(name: &str) -> io::Result<Command> {
    // This path still leads to the running binary after an upgrade has replaced its file.
    let running = Path::new("/proc/self/exe");
    let mut command =
        Command::new(if running.exists() { running.to_owned() } else { std::env::current_exe()? });
    command
        .arg(name)
        // A backtrace could fill the pipe.
        .env("RUST_BACKTRACE", "0")
        // The allocator's first reservation would otherwise take the whole limit.
        .env("MIMALLOC_ARENA_RESERVE", "64MiB")
        .env("MIMALLOC_ALLOW_THP", "0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Ok(command)
}

/// Converts a child's exit status to a result. `excess` describes the input in the error for a
/// child that crashed or exceeded a limit.
pub fn outcome(status: ExitStatus, stderr: &[u8], excess: &str) -> Result<()> {
    let exit = EXITS.iter().find(|(code, _)| status.code() == Some((*code).into()));
    let from_outside = [Signal::KILL, Signal::TERM, Signal::INT, Signal::HUP];
    match exit {
        _ if status.success() => Ok(()),
        Some((_, kind)) => Err(Error::new(*kind, String::from_utf8_lossy(stderr))),
        None if from_outside.iter().any(|signal| status.signal() == Some(signal.as_raw())) => {
            Err(failed(status))
        }
        None => Err(Error::invalid(format!("{excess} ({status})"))),
    }
}

/// Runs `work` in the child under resource limits, and converts its result to an exit code.
pub fn serve(cpu_seconds_max: Option<u64>, work: impl FnOnce() -> Result<()>) -> ExitCode {
    let cpu = cpu_seconds_max.map(|seconds| (Resource::Cpu, seconds));
    for (resource, limit) in
        [(Resource::Data, MEMORY_BYTES_MAX), (Resource::Core, 0)].into_iter().chain(cpu)
    {
        // This fails only if the limit is already lower. The hard limit is one above the soft
        // limit, because the signal at the hard limit would be SIGKILL.
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit + 1) });
    }
    let Err(error) = work() else { return ExitCode::SUCCESS };
    eprint!("{}", error.message.chars().take(MESSAGE_CHARS_MAX).collect::<String>());
    ExitCode::from(EXITS.iter().find(|(_, kind)| *kind == error.kind).unwrap_or(&EXITS[0]).0)
}
