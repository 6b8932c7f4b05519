//! One of the files of a load, read in pieces under a progress bar.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use keelstore_formats::{Cutting, Piece, cut};

pub struct Input {
    pub path: PathBuf,
    /// The absolute path, which is the same from any working directory. A pipe has none.
    pub full_path: Option<PathBuf>,
    /// A temporary copy of a pipe's contents, if they have to be read twice.
    copy: Option<File>,
}

impl Input {
    pub fn new(path: &Path) -> Result<Self> {
        let mut input = Self { path: path.to_owned(), full_path: None, copy: None };
        let unreadable = || format!("cannot read {}", path.display());
        ensure!(
            input.is_stdin() || !path.is_dir(),
            "{} is a folder; name its files",
            path.display()
        );
        if !input.is_stdin() && path.metadata().with_context(unreadable)?.is_file() {
            input.full_path = path.canonicalize().ok();
        }
        Ok(input)
    }

    fn is_stdin(&self) -> bool {
        self.path.as_os_str() == "-"
    }

    /// Opens the input. Also returns its size, if that is known.
    fn open(&self) -> io::Result<(Box<dyn Read + '_>, Option<u64>)> {
        if let Some(mut copy) = self.copy.as_ref() {
            copy.rewind()?;
            return Ok((Box::new(copy), Some(copy.metadata()?.len())));
        } else if self.is_stdin() {
            return Ok((Box::new(io::stdin()), None));
        }
        let file = File::open(&self.path)?;
        let len = self.full_path.is_some().then_some(file.metadata()?.len());
        Ok((Box::new(file), len))
    }

    pub fn keep_for_a_second_reading(&mut self) -> Result<()> {
        if self.full_path.is_none() {
            let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
            io::copy(&mut self.open()?.0, &mut copy)
                .context("cannot copy it to a temporary file")?;
            self.copy = Some(copy);
        }
        Ok(())
    }

    /// Cuts the input into pieces, and passes each to `sink`. The progress bar is drawn only on a
    /// terminal.
    pub fn cut(
        &self,
        cutting: &Cutting,
        piece_bytes: usize,
        mut sink: impl FnMut(Piece, &ProgressBar) -> keelstore_core::Result<()>,
    ) -> Result<()> {
        let (input, len) = self.open()?;
        let (bar, template) = match len {
            None => (ProgressBar::no_length(), "{spinner} {bytes} {elapsed} {msg}"),
            Some(len) => {
                (ProgressBar::new(len), "{spinner} {bar:30} {bytes}/{total_bytes} {elapsed} {msg}")
            }
        };
        bar.set_style(ProgressStyle::with_template(template)?);
        bar.enable_steady_tick(Duration::from_millis(100));
        let (name, input) = (self.path.to_string_lossy(), bar.wrap_read(input));
        let result = cut(&name, input, cutting, piece_bytes, tempfile::tempfile, &mut |piece| {
            sink(piece, &bar)
        });
        bar.finish_and_clear();
        Ok(result?)
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_stdin() { f.write_str("standard input") } else { self.path.display().fmt(f) }
    }
}
