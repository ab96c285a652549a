//! Starts a job's ranks, or joins the job that this process is a rank of.

use std::time::Duration;

use elastic_buffer::{ErrorKind, Group, Rendezvous, UniqueId};
use elastic_buffer_stress::print::print_error;
use elastic_buffer_stress::{Error, Result};
use rustix::process::{Resource, Rlimit};

use crate::launch::{Job, OnFailure};
use crate::{launch, options};

/// The shortest timeout for the rendezvous. Processes need time to start, however short the limit
/// for operations.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks (under a launcher of several ranks, those are used)")]
pub struct RankArgs {
    /// How many ranks to start [default: the profile's]
    #[arg(short, long, value_name = "N", value_parser = options::num_ranks, conflicts_with = "rank")]
    num_processes: Option<usize>,
    /// Run the ranks as threads of this process
    #[arg(long, conflicts_with = "rank")]
    pub threads: bool,
    /// By hand: this process's rank
    #[arg(long, requires = "world_size")]
    rank: Option<usize>,
    /// By hand: the number of ranks
    #[arg(long, value_name = "N", requires = "rank", value_parser = options::num_ranks)]
    world_size: Option<usize>,
    /// By hand: where rank 0 listens [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS", requires = "rank")]
    master_ip: Option<String>,
    /// By hand: the port on which rank 0 listens [default: 29400]
    #[arg(long, value_name = "PORT", requires = "rank")]
    master_port: Option<u16>,
}

impl RankArgs {
    /// The job that a launcher has made this process a rank of. A launcher of a single task, such
    /// as `srun --pty bash`, does not count.
    fn launched(&self) -> Option<elastic_buffer::Result<Rendezvous>> {
        let is_our_only_rank = std::env::var(launch::WORLD_SIZE).is_ok_and(|count| count == "1")
            && self.num_processes.is_none_or(|count| count == 1)
            && !self.threads;
        match Rendezvous::from_env() {
            Err(error) if *error.kind() == ErrorKind::NoLauncher => None,
            Ok(rendezvous) if rendezvous.num_ranks() == 1 && !is_our_only_rank => None,
            launched => Some(launched),
        }
    }

    /// Whether a launcher or these options make this process part of a job.
    pub fn is_job(&self) -> bool {
        self.launched().is_some()
            || self.num_processes.is_some()
            || self.rank.is_some()
            || self.threads
    }

    /// Calls `rank` for each rank in this process, or starts the ranks as processes. Returns the
    /// exit code.
    pub fn run(
        &self,
        default_count: usize,
        timeout: Duration,
        rank: &(dyn Fn(&Group) -> u8 + Sync),
    ) -> Result<u8> {
        self.run_with(default_count, timeout, (OnFailure::EndTheJob, &[]), rank)
    }

    /// The number of ranks that these options give, if any.
    pub fn num_named(&self) -> Option<usize> {
        self.num_processes.or(self.world_size)
    }

    /// How many ranks this process would start, if any.
    pub fn num_to_start(&self, default_count: usize) -> Option<usize> {
        (self.launched().is_none() && self.rank.is_none())
            .then(|| self.num_processes.unwrap_or(default_count))
    }

    /// Like `run`, with a failure policy and environment variables for any processes that it
    /// starts.
    pub fn run_with(
        &self,
        default_count: usize,
        timeout: Duration,
        (on_failure, variables): (OnFailure, &[(&str, String)]),
        rank: &(dyn Fn(&Group) -> u8 + Sync),
    ) -> Result<u8> {
        raise_file_limit();
        let join = |rendezvous: Rendezvous| rendezvous.timeout(timeout.max(MIN_TIMEOUT)).join();

        if let (Some(number), Some(count)) = (self.rank, self.world_size) {
            let address = (
                self.master_ip.as_deref().unwrap_or("127.0.0.1"),
                self.master_port.unwrap_or(29400),
            );
            return Ok(rank(&join(Rendezvous::master(number, count, address)?)?));
        }
        if let Some(launched) = self.launched() {
            if self.threads {
                return Err(Error::Usage("--threads cannot be used under a launcher".into()));
            }
            let group = join(launched?)?;
            return match self.num_processes.filter(|&count| count != group.num_ranks()) {
                Some(count) => Err(Error::Usage(format!(
                    "-n is {count}, but the launcher started {} ranks",
                    group.num_ranks()
                ))),
                None => Ok(rank(&group)),
            };
        }

        let count = self.num_processes.unwrap_or(default_count);
        if !self.threads {
            let program = launch::own_program()?.into();
            let command = &Vec::from_iter([program].into_iter().chain(std::env::args_os().skip(1)));
            let job = Job { num_ranks: count, command, on_failure, variables, parent: None };
            // A rank that a signal killed is a failure like any other.
            return Ok(job.run()?.code().map_or(1, |code| code as u8));
        }
        widen_cuda_queues();
        let id = UniqueId::new()?;
        let run = |number| {
            join(Rendezvous::unique_id(number, count, &id))
                .map_or_else(|error| print_error(error.into()), |group| rank(&group))
        };
        Ok(std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..count).map(|number| scope.spawn(move || run(number))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap_or(1)).max().unwrap_or(0)
        }))
    }
}

/// Raises the limit on open files. Each pair of ranks has a connection, and ranks that are threads
/// hold both of its ends.
pub fn raise_file_limit() {
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// Gives each rank's stream a hardware queue of its own. Call it before any thread starts.
pub fn widen_cuda_queues() {
    if std::env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: the process has one thread so far.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
}
