//! The subcommands of `ebuf trace`.

use std::path::PathBuf;

use elastic_buffer_stress::{Result, Traces, esay, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Makes one timeline of the traces of a job's ranks and buffers, with an arrow for each message
    Merge {
        /// The folder of the traces
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Where to write it; a name that ends in .gz gets gzip
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Prints each buffer's operations with their times, and which rank the others waited for
    Summary {
        /// The folder of the traces
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

/// A bad file is left out and makes the exit code 2, but the others are still used.
pub fn run(command: &Command) -> Result<u8> {
    let (Command::Merge { folder, .. } | Command::Summary { folder }) = command;
    // Each trace stays open.
    crate::ranks::raise_file_limit();
    let traces = Traces::read(folder)?;
    traces.rejected.iter().for_each(|reason| esay!("error: {reason}"));
    traces.warnings().iter().for_each(|warning| esay!("warning: {warning}"));
    match command {
        Command::Merge { output, .. } => say!("{}", traces.merge(output)?),
        Command::Summary { .. } => say!("{}", traces.summary()?),
    }
    Ok(if traces.rejected.is_empty() { 0 } else { 2 })
}
