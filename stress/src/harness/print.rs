//! Printing that never panics, whatever has become of stdout and stderr.

use std::fmt::Arguments;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::sync::OnceLock;

use super::error::{Error, Result};

static STDOUT_ERROR: OnceLock<std::io::Error> = OnceLock::new();

/// In place of `println!`.
#[macro_export]
macro_rules! say {
    ($($words:tt)*) => { $crate::print::to_stdout(format_args!($($words)*)) };
}

/// In place of `eprintln!`.
#[macro_export]
macro_rules! esay {
    ($($words:tt)*) => { $crate::print::to_stderr(format_args!($($words)*)) };
}

#[doc(hidden)]
pub fn to_stdout(line: Arguments<'_>) {
    // A reader that has gone, as after `| head`, wants no more.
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

/// An error if stdout has lost a line that its reader wanted, as on a full disk.
pub fn check_stdout() -> Result<()> {
    STDOUT_ERROR
        .get()
        .map_or(Ok(()), |error| Err(Error::Usage(format!("cannot write to stdout: {error}"))))
}

/// Shows an error, and gives its exit code.
pub fn print_error(error: Error) -> u8 {
    to_stderr(format_args!("error: {error}"));
    error.exit_code()
}
