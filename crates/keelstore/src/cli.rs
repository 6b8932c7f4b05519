//! The commands. Results go to standard output; logs, progress and errors to standard error.

mod client;
mod demo;
mod load;
mod print;
mod serve;
mod shell;
mod sql;
mod table;

pub use demo::Demo;
pub use load::Load;
pub use serve::Serve;
pub use sql::Sql;

pub fn print_error(error: &anyhow::Error) {
    eprintln!("error: {}", printable(&format!("{error:#}")));
}

/// Escapes control characters, so that stored text cannot send commands to the terminal.
fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for char in text.chars() {
        if char.is_control() && char != '\n' {
            out.extend(char.escape_default());
        } else {
            out.push(char);
        }
    }
    out
}
