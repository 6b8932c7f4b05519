//! Catches panics in libraries. The Arrow and Parquet readers can panic on a damaged file, and SQL
//! functions on an unusual value. Such a panic is reported as an error in the input.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

use keelstore_core::{Error, Result};

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs one step of a binary format's reader, and turns an error or a panic into an invalid-input
/// error.
pub(crate) fn guarded<T, E: Display>(
    format: &str,
    read: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let result = catching(read).and_then(|result| result.map_err(|error| error.to_string()));
    result.map_err(|cause| Error::invalid(format!("the input is not valid {format}: {cause}")))
}

/// Runs a library's code on users' input. The error is the message of its panic.
pub fn catching<T>(run: impl FnOnce() -> T) -> Result<T, String> {
    let was_guarded = IS_GUARDED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(run));
    IS_GUARDED.set(was_guarded);
    result.map_err(|panic| Error::from_panic(&*panic).message)
}

/// Keeps the panics that [`catching`] catches from reaching the process's panic hook, and so out of
/// the log. Call it once.
pub fn silence_reader_panics() {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_GUARDED.get() {
            hook(panic);
        }
    }));
}
