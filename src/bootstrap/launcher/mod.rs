//! Reads a rank's number, and how it finds the others, from the launcher's environment variables.

mod ancestors;
mod slurm;

use std::os::fd::BorrowedFd;

use self::ancestors::Environment;
use super::master::Master;
use super::service::Service;
use crate::base::{Error, ErrorKind, Result};

/// The names of one launcher's environment variables.
#[derive(Clone, Copy, PartialEq)]
struct Launcher {
    name: &'static str,
    /// If this and `rank` are both set, this launcher started the process.
    marker: &'static str,
    rank: &'static str,
    num_ranks: &'static str,
    local_rank: &'static str,
    /// The number of ranks on this host. If it is set and is not `num_ranks`, the job spans hosts.
    local_size: &'static str,
    /// Variables that together tell the job from every other on the host.
    job: &'static [&'static str],
    /// The launcher may offer a key-value service: PMIx or PMI-1.
    has_service: bool,
}

impl Launcher {
    fn has_one_rank(&self, env: impl Fn(&str) -> Option<String>) -> bool {
        env(self.num_ranks).is_some_and(|count| count.trim() == "1")
    }
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    marker: "TORCHELASTIC_RUN_ID",
    rank: "RANK",
    num_ranks: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    // The run id is often "none". The port is torchrun's own, so it is only a name to us.
    job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
    has_service: false,
};

/// PyTorch's variables without torchrun, as a script or a program sets them for its own workers.
const MANUAL: Launcher =
    Launcher { name: "PyTorch's variables", marker: "MASTER_PORT", ..TORCHRUN };

/// The launchers in the order in which they usually nest, innermost first.
const LAUNCHERS: [Launcher; 6] = [
    Launcher {
        name: "ebuf run",
        marker: "EBUF_JOB_ID",
        rank: "EBUF_RANK",
        num_ranks: "EBUF_WORLD_SIZE",
        local_rank: "EBUF_LOCAL_RANK",
        local_size: "EBUF_WORLD_SIZE",
        job: &["EBUF_JOB_ID"],
        has_service: false,
    },
    TORCHRUN,
    Launcher {
        name: "Open MPI",
        marker: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        num_ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        // The namespace alone holds just 16 bits of mpirun's identity.
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_orte_precondition_transports"],
        has_service: true,
    },
    Launcher {
        name: "MPICH",
        marker: "MPI_LOCALRANKID",
        rank: "PMI_RANK",
        num_ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &["PMI_FD", "PMI_PORT"],
        has_service: true,
    },
    Launcher {
        name: "srun",
        // A batch script has a rank too, but no step.
        marker: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        num_ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        has_service: true,
    },
    MANUAL,
];

/// Where the ranks are, and so how they find each other.
#[derive(Debug, PartialEq)]
pub(super) enum Discovery {
    /// With a `Master`, only a loopback `MASTER_ADDR` says so, which other ranks may not share.
    OneHost(Option<Master>),
    Service(Service),
    Master(Master),
}

/// What the launcher's environment says about this rank.
#[derive(Debug, PartialEq)]
pub(super) struct Placement {
    pub launcher: &'static str,
    pub rank: usize,
    pub num_ranks: usize,
    pub local_rank: Option<usize>,
    pub discovery: Discovery,
    /// The job's name, which is the same on all ranks.
    pub job: String,
}

pub(super) fn detect(env: impl Fn(&str) -> Option<String>) -> Result<Placement> {
    placement(|name| env(name).filter(|value| !value.trim().is_empty()), ancestors::environments)
}

/// The launcher that set its variables last: the one whose values the fewest `ancestors` have.
fn innermost(
    present: &[Launcher],
    env: impl Fn(&str) -> Option<String>,
    ancestors: impl FnOnce() -> Vec<Environment>,
) -> Result<Launcher> {
    let ancestors = if present.len() > 1 { ancestors() } else { Vec::new() };
    let order = |launcher: &Launcher| {
        // `MASTER_*` do not count, since a script may set them after any launcher.
        let job = launcher.job.iter().filter(|variable| !variable.starts_with("MASTER_"));
        let variables = Vec::from_iter(job.chain([&launcher.rank, &launcher.num_ranks]));
        let has_them = |theirs: &&Environment| {
            variables
                .iter()
                .all(|&&name| env(name).is_none_or(|ours| theirs.get(name) == Some(&ours)))
        };
        // Where the ancestors do not tell, a launcher of one rank is taken to be the outer. If that
        // is wrong, set-up fails; the other mistake would leave each rank a job of its own.
        (ancestors.iter().take_while(has_them).count(), launcher.has_one_rank(&env))
    };
    let first =
        *present.iter().min_by_key(|launcher| order(launcher)).ok_or(ErrorKind::NoLauncher)?;
    let [theirs, manual] =
        [first, MANUAL].map(|launcher| env(launcher.num_ranks).unwrap_or_default());
    if present.contains(&MANUAL)
        && order(&MANUAL) == order(&first)
        && theirs.trim() != manual.trim()
    {
        return Err(Error::invalid(format!(
            "{} is {theirs} but WORLD_SIZE is {manual}, and nothing shows which was set last: \
             unset {} or RANK, whichever is not of this job",
            first.num_ranks, first.rank
        )));
    }
    Ok(first)
}

fn placement(
    env: impl Fn(&str) -> Option<String>,
    ancestors: impl FnOnce() -> Vec<Environment>,
) -> Result<Placement> {
    let is_set =
        |launcher: &Launcher| env(launcher.marker).is_some() && env(launcher.rank).is_some();
    let mut present = Vec::from_iter(LAUNCHERS.into_iter().filter(is_set));
    // If a launcher started a single task and `RANK` is set, the ranks are that task's workers,
    // even if `MASTER_PORT` is missing.
    let is_in_one_task = present.iter().any(|launcher| launcher.has_one_rank(&env));
    if is_in_one_task && env(MANUAL.rank).is_some() && !is_set(&MANUAL) {
        present.push(MANUAL);
    }
    if is_set(&TORCHRUN) || (present.len() > 1 && env(MANUAL.num_ranks).is_none()) {
        present.retain(|launcher| *launcher != MANUAL);
    }
    let mut launcher = innermost(&present, &env, ancestors)?;
    // Scripts often copy a launcher's numbers into PyTorch's variables. The launcher then still
    // knows where the ranks are, and what tells its job from others.
    let has_copy = |launcher: &Launcher| {
        *launcher != MANUAL
            && present.contains(&MANUAL)
            && env(launcher.num_ranks) == env(MANUAL.num_ranks)
    };
    let port = env(MANUAL.marker).filter(|_| present.iter().any(has_copy));
    if let Some(&outer) = present.iter().find(|outer| launcher == MANUAL && has_copy(outer)) {
        launcher = match env(outer.rank) == env(MANUAL.rank) {
            true => outer,
            false => Launcher { rank: MANUAL.rank, local_rank: MANUAL.local_rank, ..outer },
        };
    }
    if launcher == MANUAL && !is_set(&MANUAL) {
        return Err(Error::invalid(
            "RANK and WORLD_SIZE are set inside a launcher's only task, but MASTER_PORT is not: \
             set it to the same port for all workers, or unset RANK",
        ));
    }
    let name = launcher.name;
    let number = |variable: &str| -> Result<usize> {
        let text = env(variable).unwrap_or_default();
        text.trim().parse().map_err(|_| {
            Error::invalid(format!("under {name}, {variable} must be a number, but is {text:?}"))
        })
    };
    let (rank, num_ranks) = (number(launcher.rank)?, number(launcher.num_ranks)?);
    let local_rank = env(launcher.local_rank).map(|_| number(launcher.local_rank)).transpose()?;
    let spans_hosts = match env(launcher.local_size) {
        // Slurm writes a count for each host, such as "4(x2)", which is no number.
        Some(_) => number(launcher.local_size) != Ok(num_ranks),
        None => {
            !launcher.has_service
                && env("MASTER_ADDR").is_some_and(|host| !is_loopback(host.trim()))
        }
    };
    if spans_hosts {
        let (discovery, job) = across_hosts(&launcher, &env).map_err(|error| error.on(rank))?;
        return Ok(Placement { launcher: name, rank, num_ranks, local_rank, discovery, job });
    }
    let identify = |&variable: &&str| match variable {
        "PMI_FD" => env(variable).and_then(|fd| creator_of(&fd)),
        _ => env(variable),
    };
    let job: Vec<_> = launcher.job.iter().map(identify).collect();
    if job.iter().all(Option::is_none) {
        let reason = format!("under {name}, none of {:?} identifies the job", launcher.job);
        return Err(Error::invalid(reason).on(rank));
    }
    let job = format!("{name} {job:?} {port:?}");
    let is_guess = launcher == MANUAL && env(launcher.local_size).is_none();
    let discovery = Discovery::OneHost(master(&env).and_then(Result::ok).filter(|_| is_guess));
    Ok(Placement { launcher: name, rank, num_ranks, local_rank, discovery, job })
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

fn master(env: impl Fn(&str) -> Option<String>) -> Option<Result<Master>> {
    let (host, given) = env("MASTER_ADDR").zip(env("MASTER_PORT"))?;
    let port = given.trim().parse().ok().filter(|&port| port < u16::MAX);
    let invalid =
        || Error::invalid(format!("MASTER_PORT must be a port below 65535, not {given:?}"));
    Some(port.map(|port| Master { host: host.trim().into(), port }).ok_or_else(invalid))
}

/// How ranks on several hosts find rank 0, and the job's name. An address from the user wins over
/// the launcher's service.
fn across_hosts(
    launcher: &Launcher,
    env: impl Fn(&str) -> Option<String>,
) -> Result<(Discovery, String)> {
    if let Some(master) = master(&env) {
        return Ok((Discovery::Master(master?), env("TORCHELASTIC_RUN_ID").unwrap_or_default()));
    }
    let descriptor =
        env("PMI_FD").and_then(|number| number.parse().ok()).filter(|&number| number >= 0);
    let pmix = env("PMIX_RANK").is_some() && env("PMIX_RANK") == env(launcher.rank);
    let service = match descriptor {
        Some(number) if !pmix || launcher.rank == "PMI_RANK" => Some(Service::Pmi(number)),
        _ => pmix.then_some(Service::Pmix),
    };
    let of_slurm = slurm::master(&env).filter(|_| launcher.name == "srun");
    match (service.filter(|_| launcher.has_service), of_slurm) {
        (service, Some((master, job))) if service.is_none_or(Service::has_ended) => {
            Ok((Discovery::Master(master), job))
        }
        (Some(service), _) => Ok((Discovery::Service(service), String::new())),
        (None, _) => Err(Error::unsupported(format!(
            "{} spread the ranks over hosts, but offers neither PMIx nor PMI-1: \
             set MASTER_ADDR and MASTER_PORT",
            launcher.name
        ))),
    }
}

/// The process that made an inherited socket pair, which under MPICH is the job's proxy on this
/// host. Asking the proxy for the job's name would open a PMI session, and those belong to MPI.
fn creator_of(descriptor: &str) -> Option<String> {
    let number = descriptor.parse().ok().filter(|&number| number >= 0)?;
    // SAFETY: the launcher keeps this descriptor open for the life of the process, and the one
    // use changes nothing. If the variable is stale, the call fails.
    let socket = unsafe { BorrowedFd::borrow_raw(number) };
    let peer = rustix::net::sockopt::socket_peercred(socket).ok()?;
    Some(peer.pid.as_raw_nonzero().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=5 SLURM_JOB_ID=7 \
                        SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=8 PMI_RANK=5 PMI_SIZE=8";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=11";
    const TORCH: &str = "RANK=1 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_PORT=29500";

    const EBUF_RUN: &str = "EBUF_JOB_ID=a EBUF_RANK=3 EBUF_WORLD_SIZE=4";
    const WORKER: &str = "RANK=6 WORLD_SIZE=7 MASTER_PORT=29500";

    fn environment(layers: &[&str]) -> Environment {
        let pairs = layers.iter().flat_map(|layer| layer.split_whitespace());
        pairs.filter_map(|pair| pair.split_once('=')).map(|(a, b)| (a.into(), b.into())).collect()
    }

    /// The placement under these layers of variables, if no ancestor can be read.
    fn under(layers: &[&str]) -> Result<Placement> {
        let env = environment(layers);
        placement(|name| env.get(name).cloned(), Vec::new)
    }

    /// The placement if each layer is set by a process of its own, the outermost first.
    fn nested(layers: &[&str]) -> Placement {
        let ancestors = (0..=layers.len()).rev().map(|depth| environment(&layers[..depth]));
        let env = environment(layers);
        placement(|name| env.get(name).cloned(), || ancestors.collect()).unwrap()
    }

    #[test]
    fn the_innermost_launcher_counts_in_any_order() {
        let launchers =
            [(SRUN, 5, 8), (OPEN_MPI, 2, 3), (TORCH, 1, 2), (EBUF_RUN, 3, 4), (WORKER, 6, 7)];
        for (inner, rank, num_ranks) in launchers {
            for ((outer, ..), (middle, ..)) in
                launchers.iter().flat_map(|a| launchers.map(|b| (a, b)))
            {
                if ![*outer, middle].contains(&inner) {
                    let found = nested(&[outer, middle, inner]);
                    assert_eq!(
                        (found.rank, found.num_ranks),
                        (rank, num_ranks),
                        "{outer}; {middle}"
                    );
                }
            }
        }
        assert_eq!(nested(&[WORKER, SRUN, "MASTER_PORT=1"]).launcher, "srun");
    }

    #[test]
    fn without_ancestors_the_usual_order_counts_and_one_task_is_the_outer() {
        const ONE_TASK: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7";
        let detected = |layers| under(layers).map(|p| (p.launcher, p.rank, p.num_ranks)).unwrap();
        assert_eq!(detected(&[SRUN]), ("srun", 5, 8));
        assert_eq!(detected(&[SRUN, OPEN_MPI]), ("Open MPI", 2, 3));
        assert_eq!(detected(&[SRUN, OPEN_MPI, TORCH]), ("torchrun", 1, 2));
        assert_eq!(detected(&[ONE_TASK, WORKER]), ("PyTorch's variables", 6, 7));
        assert_eq!(detected(&[TORCH, "RANK=0 WORLD_SIZE=1", SRUN]), ("srun", 5, 8));
        assert_eq!(detected(&[ONE_TASK, "RANK=0 WORLD_SIZE=1"]), ("srun", 0, 1));
        let message = under(&[ONE_TASK, "RANK=1 WORLD_SIZE=2"]).unwrap_err().to_string();
        assert!(message.contains("MASTER_PORT is not"), "{message}");
        let message = under(&[SRUN, WORKER]).unwrap_err().to_string();
        assert!(message.contains("SLURM_STEP_NUM_TASKS is 8 but WORLD_SIZE is 7"), "{message}");
    }

    #[test]
    fn a_copy_of_a_launchers_numbers_is_still_its_job() {
        const COPY: &str = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=first MASTER_PORT=29500";
        let copied = nested(&[SRUN, COPY]);
        assert_eq!((copied.local_rank, &copied.discovery), (Some(5), &Discovery::OneHost(None)));
        assert_eq!(copied, under(&[SRUN, COPY]).unwrap());
        let reordered = nested(&[SRUN, COPY, "RANK=2"]);
        assert_eq!((reordered.rank, reordered.local_rank, &reordered.job), (2, None, &copied.job));
        for other in [[SRUN, COPY, "MASTER_PORT=29600"], [SRUN, "SLURM_STEP_ID=1", COPY]] {
            assert_ne!(nested(&other).job, copied.job);
        }
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        let error = under(&["SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7"]).unwrap_err();
        assert_eq!(*error.kind(), ErrorKind::NoLauncher);
    }

    #[test]
    fn steps_ports_and_restarts_are_different_jobs() {
        for (base, change) in [
            (SRUN, "SLURM_STEP_ID=1"),
            (TORCH, "MASTER_PORT=29501"),
            (TORCH, "TORCHELASTIC_RESTART_COUNT=1"),
        ] {
            assert_ne!(under(&[base]).unwrap().job, under(&[base, change]).unwrap().job);
        }
    }

    #[test]
    fn a_bad_variable_is_named() {
        let message = under(&[TORCH, "WORLD_SIZE=two"]).unwrap_err().to_string();
        assert!(message.contains("WORLD_SIZE") && message.contains("two"), "{message}");
    }

    #[test]
    fn several_hosts_use_an_address_or_the_service() {
        const TWO: &str = "SLURM_STEP_TASKS_PER_NODE=4(x2)";
        let discovery = |layers: &[&str]| under(layers).map(|found| found.discovery);
        let master = Ok(Discovery::Master(Master { host: "first".into(), port: 29500 }));
        assert_eq!(discovery(&[SRUN, TWO, "PMIX_RANK=5"]), Ok(Discovery::Service(Service::Pmix)));
        assert_eq!(discovery(&[SRUN, TWO, "PMI_FD=9"]), Ok(Discovery::Service(Service::Pmi(9))));
        assert_eq!(discovery(&[SRUN, TWO, "PMI_FD=9 MASTER_ADDR=first MASTER_PORT=29500"]), master);
        assert_eq!(discovery(&[TORCH, "LOCAL_WORLD_SIZE=1 MASTER_ADDR=first"]), master);
        assert_eq!(discovery(&[TORCH, "MASTER_ADDR=first"]), master);
        assert_eq!(
            discovery(&[TORCH, "LOCAL_WORLD_SIZE=2 MASTER_ADDR=first"]),
            Ok(Discovery::OneHost(None))
        );
        assert_eq!(discovery(&[TORCH, "MASTER_ADDR=127.0.0.1"]), Ok(Discovery::OneHost(None)));
        assert!(matches!(
            discovery(&[SRUN, TWO]).unwrap_err().kind(),
            ErrorKind::Unsupported { .. }
        ));
    }
}
