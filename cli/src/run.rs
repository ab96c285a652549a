//! `ebuf run`. It is two processes: the one that the user starts, and below it a supervisor that
//! starts the ranks. If either is killed, the other kills the ranks and all that they have started.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use elastic_buffer_stress::{Error, Result};
use rustix::process::{Pid, Signal};

use crate::descendants::{self, Descendants};
use crate::launch::{self, Job, OnFailure};
use crate::{nccl, options};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks
    #[arg(short, long, value_name = "N", value_parser = options::num_job_ranks, required_unless_present = "nccl")]
    num_processes: Option<usize>,
    /// Give the program this library's libnccl.so.2 in place of NVIDIA's. Without -n, the program runs once and starts its own ranks
    #[arg(long)]
    nccl: bool,
    /// Let the others go on when a rank fails, and fail only if all do
    #[arg(long, requires = "num_processes")]
    keep_going: bool,
    /// Start a process that dies again, as a spare that the job can give its place. Implies --keep-going
    #[arg(long, requires = "num_processes")]
    respawn: bool,
    /// Start this many spares beside the ranks. Implies --keep-going
    #[arg(long, value_name = "N", default_value_t = 0, requires = "num_processes", value_parser = clap::value_parser!(u8).range(..=64))]
    spares: u8,
    /// Be the supervisor below this process
    #[arg(long, hide = true, value_parser = clap::value_parser!(i32).range(1..))]
    supervise_for: Option<i32>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<u8> {
    let variables = || if args.nccl { nccl::variables() } else { Ok(Vec::new()) };
    let Some(num_ranks) = args.num_processes else {
        let error =
            Command::new(&args.command[0]).args(&args.command[1..]).envs(variables()?).exec();
        return Err(Error::Usage(format!("cannot start {:?}: {error}", args.command[0])));
    };
    let Some(parent) = args.supervise_for else { return start_supervisor(args, num_ranks) };
    let job = Job {
        num_ranks,
        command: &args.command,
        on_failure: match *args {
            Args { spares: 0, respawn: false, keep_going: false, .. } => OnFailure::EndTheJob,
            Args { spares: 0, respawn: false, .. } => OnFailure::KeepGoing,
            Args { spares, respawn, .. } => OnFailure::UseSpares { count: spares.into(), respawn },
        },
        variables: &variables()?,
        parent: Pid::from_raw(parent),
    };
    job.run().map(launch::shell_code)
}

/// Starts the supervisor, forwards signals to it, and returns its exit code.
fn start_supervisor(args: &Args, num_ranks: usize) -> Result<u8> {
    let (caught, mut descendants) = (launch::catch_signals()?, Descendants::adopt()?);
    let supervisor = Command::new(launch::own_program()?)
        .args(["run", "-n", &num_ranks.to_string()])
        .args(["--supervise-for", &std::process::id().to_string()])
        .args(args.keep_going.then_some("--keep-going"))
        .args(args.nccl.then_some("--nccl"))
        .args(args.respawn.then_some("--respawn"))
        .args(["--spares", &args.spares.to_string()])
        .arg("--")
        .args(&args.command)
        .spawn()
        .map(|child| Pid::from_child(&child))
        .map_err(|error| Error::Failed(format!("cannot start the supervisor: {error}")))?;
    loop {
        if let Some(&(_, status)) = descendants.reap().iter().find(|(pid, _)| *pid == supervisor) {
            return Ok(launch::shell_code(status));
        }
        if caught.swap(0, Relaxed) != 0 {
            descendants::send(Signal::TERM, [supervisor]);
        }
        std::thread::sleep(launch::TICK);
    }
}
