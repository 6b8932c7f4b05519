//! The `keelstore` binary.
//!
//! The modules are layers, and each imports only from those before it:
//!
//! 1. `platform`: blocking calls, child processes and TLS.
//! 2. `auth`, which finds out who a client is, and `connectors`, which reach other systems.
//! 3. `serving`: what all ports share.
//! 4. The ports `pg`, `http`, `flight` and `cluster`, which do not import each other.
//! 5. `server`: one process with all its ports.
//! 6. `cli`: the commands.

// The futures of a connection are nested deeper than the compiler follows by default.
#![recursion_limit = "256"]

mod auth;
mod cli;
mod cluster;
mod connectors;
mod flight;
mod http;
mod pg;
mod platform;
mod server;
mod serving;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use connectors::{files, unpack};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A real-time columnar database for keyed event streams.
#[derive(Parser)]
#[command(name = "keelstore", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a server with a live example stream, and print queries to try
    Demo(cli::Demo),
    /// Run a server
    Serve(cli::Serve),
    /// Run SQL on a server; with neither -c nor -f, open a shell
    Sql(cli::Sql),
    /// Load files into a table
    Load(cli::Load),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    #[command(name = unpack::COMMAND, hide = true)]
    UnpackParquet,
    #[command(name = files::CUT_COMMAND, hide = true)]
    CutFile(files::CutFile),
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Leave out the hidden commands, which `clap_complete` would otherwise offer too.
    let all = Arguments::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut shown =
        clap::Command::new("keelstore").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "keelstore", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    keelstore_formats::silence_reader_panics();
    let result = match command {
        Command::Demo(demo) => demo.run(),
        Command::Serve(serve) => serve.run(),
        Command::Sql(sql) => sql.run(),
        Command::Load(load) => load.run(),
        Command::Completions { shell } => print_completions(shell),
        Command::UnpackParquet => return unpack::serve_parent(),
        Command::CutFile(cut) => return cut.serve_parent(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // A broken pipe means that the reader of our output, such as `head`, has all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|e: &std::io::Error| e.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::from(141)
        }
        Err(error) => {
            cli::print_error(&error);
            ExitCode::FAILURE
        }
    }
}
