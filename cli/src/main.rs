//! `ebuf`, the command line of elastic-buffer.

// `println!` and `eprintln!` panic on a closed stream. Use `say!` and `esay!`.
#![warn(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod descendants;
mod doctor;
mod launch;
mod nccl;
mod options;
mod ranks;
mod run;
mod spares;
mod stress;
mod top;
mod trace;
mod workload;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use elastic_buffer_stress::print::{check_stdout, print_error};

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
    /// Starts local ranks of a program, or runs one on this library in place of NCCL
    Run(run::Args),
    /// Shows what the ranks of your running jobs are doing, and whom they wait for
    Top(top::Args),
    /// Shows the back ends, GPUs, NICs and routes, and the cure for what is missing. In a job it
    /// measures every pair of ranks, or above 64 ranks two pairs for each
    Doctor(Box<doctor::Args>),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = std::env::var("EBUF_LOG").ok().and_then(|level| level.parse().ok());
    tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(tracing::Level::WARN))
        .with_writer(std::io::stderr)
        // The subscriber would report a failed write with `eprintln!`.
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    let outcome = match cli.command {
        Command::Stress(args) => stress::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Trace(command) => trace::run(&command),
        Command::Run(args) => run::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    let code = outcome.unwrap_or_else(print_error);
    let printing = check_stdout().map_or_else(print_error, |()| 0);
    if code == 0 { printing } else { code }.into()
}
