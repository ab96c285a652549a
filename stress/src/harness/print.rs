//! Printing that never panics, even if stdout or stderr is closed or full.

use std::fmt::Arguments;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::sync::OnceLock;

use super::error::{Error, Result};

static STDOUT_ERROR: OnceLock<std::io::Error> = OnceLock::new();

/// Like `println!`, but it never panics.
#[macro_export]
macro_rules! say {
    ($($words:tt)*) => { $crate::print::to_stdout(format_args!($($words)*)) };
}

/// Like `eprintln!`, but it never panics.
#[macro_export]
macro_rules! esay {
    ($($words:tt)*) => { $crate::print::to_stderr(format_args!($($words)*)) };
}

#[doc(hidden)]
pub fn to_stdout(line: Arguments<'_>) {
    // A closed pipe, as after `| head`, is not an error.
    if let Err(error) = writeln!(stdout(), "{line}")
        && error.kind() != ErrorKind::BrokenPipe
    {
        let _ = STDOUT_ERROR.set(error);
    }
}

#[doc(hidden)]
pub fn to_stderr(line: Arguments<'_>) {
    // In one write, so that the lines of several ranks do not mix.
    let _ = stderr().write_all(format!("{line}\n").as_bytes());
}

/// Fails if a write to stdout has failed for any reason but a closed pipe, as on a full disk.
pub fn check_stdout() -> Result<()> {
    STDOUT_ERROR
        .get()
        .map_or(Ok(()), |error| Err(Error::Usage(format!("cannot write to stdout: {error}"))))
}

/// Prints an error, and returns its exit code.
pub fn print_error(error: Error) -> u8 {
    to_stderr(format_args!("error: {error}"));
    error.exit_code()
}
