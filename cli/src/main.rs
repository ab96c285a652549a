//! `ebuf`, the command line of elastic-buffer.

// These panic when their stream has been closed. `say!` and `esay!` do not.
#![warn(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod descendants;
mod doctor;
mod launch;
mod options;
mod ranks;
mod run;
mod stress;
mod trace;
mod workload;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use clap::{Parser, Subcommand};
use elastic_buffer_stress::{Error, Result, esay, print};
use signal_hook::consts::{SIGINT, SIGTERM};

/// Stresses, measures and launches elastic-buffer.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 passed, 1 wrong data or a failed operation, 2 bad usage or input.\n\
                  EBUF_LOG=debug shows more of what the library does."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs seeded random workloads and checks every byte
    Stress(Box<stress::Args>),
    /// Times the operations, beside their floor and another library
    Bench(Box<bench::Args>),
    /// Reads the traces of --dump-profile-traces or of a Profiler
    #[command(subcommand)]
    Trace(trace::Command),
    /// Starts local ranks of a program
    Run(run::Args),
    /// Shows the back ends, GPUs, NICs and routes, and the cure for what is missing. In a job it
    /// measures every pair of ranks
    Doctor(Box<doctor::Args>),
}

/// From now on SIGTERM and SIGINT only leave their number here.
fn catch_signals() -> Result<Arc<AtomicUsize>> {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)
            .map_err(|error| Error::Failed(format!("cannot catch signals: {error}")))?;
    }
    Ok(caught)
}

/// An earlier run's report must not pass for that of a run that fails before it writes its own.
/// Call it before joining the other ranks, after which one of them writes.
fn remove_old_report(path: Option<&Path>) {
    if let Some(path) = path.filter(|path| path.symlink_metadata().is_ok_and(|old| old.is_file())) {
        let _ = std::fs::remove_file(path);
    }
}

/// Shows an error, and gives its exit code.
fn print_error(error: Error) -> u8 {
    esay!("error: {error}");
    error.exit_code()
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = std::env::var("EBUF_LOG").ok().and_then(|level| level.parse().ok());
    tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(tracing::Level::WARN))
        .with_writer(std::io::stderr)
        // It would report a failed write with `eprintln!`.
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    let outcome = match cli.command {
        Command::Stress(args) => stress::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Trace(command) => trace::run(&command),
        Command::Run(args) => run::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    let code = outcome.unwrap_or_else(print_error);
    let printing = print::check_stdout().map_or_else(print_error, |()| 0);
    if code == 0 { printing } else { code }.into()
}
