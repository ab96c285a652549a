//! Starts local ranks, and makes sure that none of their processes outlives the job.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use elastic_buffer_stress::{Error, Result, esay};
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::descendants::{self, Descendants};
use crate::spares::Spares;

/// After a rank fails, the others get this long to notice and report. SIGTERM follows, and after
/// the same time again SIGKILL. Processes that the ranks leave running are treated alike.
const GRACE: Duration = Duration::from_secs(5);
pub const TICK: Duration = Duration::from_millis(5);
/// Once only spares are left, they get this long to say that they have just got a place.
const PLACEMENT_GRACE: Duration = Duration::from_millis(250);
/// How often all processes are listed, once the ranks have ended.
const LISTING_PERIOD: Duration = Duration::from_millis(50);

/// The variable that marks a process as the replacement of a killed rank. It holds the rank.
pub const NEWCOMER: &str = "EBUF_NEWCOMER";
pub const WORLD_SIZE: &str = "EBUF_WORLD_SIZE";

/// What the death of a rank means for the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OnFailure {
    #[default]
    EndTheJob,
    /// The others go on. The job fails only if all of its ranks do.
    KeepGoing,
    /// As `KeepGoing`, with `count` spares from the start. With `respawn`, a process that fails is
    /// started again as a spare.
    UseSpares { count: usize, respawn: bool },
    /// Death by SIGKILL is not a failure. With `replace`, the rank is started again.
    ForgiveKills { replace: bool },
    /// The same, with `count` spares, and a killed process is started again as one. The job is over
    /// once any process has ended by itself.
    ReplaceKillsWithSpares { count: usize },
}

/// A command to run as the local ranks of a job.
pub struct Job<'a> {
    pub num_ranks: usize,
    pub command: &'a [OsString],
    pub on_failure: OnFailure,
    /// More environment variables for the ranks.
    pub variables: &'a [(&'a str, String)],
    /// This process's parent, if the job is to be killed when that ends.
    pub parent: Option<Pid>,
}

impl Job<'_> {
    /// Runs the ranks to their end. Returns the status of the first to fail, or success.
    pub fn run(&self) -> Result<ExitStatus> {
        let (caught, mut descendants) = (catch_signals()?, Descendants::adopt()?);
        let (id, on_failure) = (new_id()?, self.on_failure);
        let mut spares = None;
        if let OnFailure::UseSpares { count, .. } | OnFailure::ReplaceKillsWithSpares { count } =
            on_failure
        {
            let spares = spares.insert(Spares::new()?);
            (0..count).for_each(|index| spares.want(self.num_ranks + index));
        }
        let keeps_going = matches!(on_failure, OnFailure::KeepGoing | OnFailure::UseSpares { .. });
        let mut ranks = (0..self.num_ranks)
            .map(|rank| Ok((self.spawn(&mut self.command(rank, &id, spares.as_ref()))?, rank)))
            .collect::<Result<HashMap<_, _>>>()?;
        // A terminal sends these signals to the parent too, whose death this process must live to
        // notice. They are caught only after the ranks have started, so that those inherit what
        // `nohup` has set.
        for signal in [SIGHUP, SIGQUIT].into_iter().filter(|_| self.parent.is_some()) {
            let _ = signal_hook::flag::register(signal, Arc::default());
        }
        let mut any_succeeded = false;
        let (mut status, mut last_kill) = (ExitStatus::default(), None);
        // The next signal for the remaining processes, and when to send it.
        let mut next: Option<(Signal, Instant)> = None;
        let (mut ending, mut has_ended) = (false, false);
        loop {
            for (pid, ended) in descendants.reap() {
                let Some(rank) = ranks.remove(&pid) else { continue };
                if let OnFailure::ForgiveKills { replace } = on_failure
                    && ended.signal() == Some(Signal::KILL.as_raw())
                {
                    last_kill = Some(ended);
                    // Once one rank has ended, the job is over or ending.
                    if replace && next.is_none() && !any_succeeded {
                        let mut command = self.command(rank, &id, None);
                        command.env(NEWCOMER, rank.to_string());
                        ranks.extend(self.spawn(&mut command).map(|pid| (pid, rank)));
                    }
                    continue;
                }
                if let Some(spares) = spares.as_mut().filter(|_| !keeps_going) {
                    let was_standing_by = spares.forget(pid);
                    if ended.signal() == Some(Signal::KILL.as_raw()) && !ending {
                        last_kill = Some(ended);
                        spares.replace(rank);
                        continue;
                    }
                    if was_standing_by && ending {
                        continue;
                    }
                    let grace = if ended.success() { PLACEMENT_GRACE } else { GRACE };
                    next.get_or_insert((Signal::TERM, Instant::now() + grace));
                    has_ended = true;
                }
                if let Some(signal) = ended.signal().filter(|_| !ending) {
                    let what = if spares.is_some() { "local rank" } else { "rank" };
                    esay!("{what} {rank} was killed by signal {signal}");
                }
                if let Some(spares) = &mut spares {
                    // A spare that gives up without a place would only do so again.
                    let was_standing_by = spares.forget(pid);
                    let has_died =
                        ended.signal().is_some() || !(ended.success() || was_standing_by);
                    if has_died && matches!(on_failure, OnFailure::UseSpares { respawn: true, .. })
                    {
                        spares.replace(rank);
                    }
                    if was_standing_by {
                        continue;
                    }
                }
                any_succeeded |= ended.success();
                if status.success() && !ended.success() {
                    status = ended;
                }
                if !ended.success() && !keeps_going {
                    next.get_or_insert((Signal::TERM, Instant::now() + GRACE));
                }
            }
            if let Some(spares) =
                spares.as_mut().filter(|_| !ending && !has_ended && !ranks.is_empty())
            {
                let is_over = spares.count() == ranks.len();
                next = is_over
                    .then(|| next.unwrap_or((Signal::TERM, Instant::now() + PLACEMENT_GRACE)));
                while !is_over && let Some(rank) = spares.next_due() {
                    let mut command = self.command(rank, &id, Some(spares));
                    command.stdin(Stdio::null());
                    let name = format!("elastic-buffer/spare/{}", new_id()?);
                    match spares.start((command, &name), |command| self.spawn(command)) {
                        Ok(pid) => drop(ranks.insert(pid, rank)),
                        Err(error) => esay!("{error}"),
                    }
                }
            }
            if self.parent.is_some_and(|parent| rustix::process::getppid() != Some(parent)) {
                return Ok(ExitStatus::from_raw(Signal::KILL.as_raw()));
            }
            if ranks.is_empty() {
                if descendants.list().is_empty() {
                    break;
                }
                next.get_or_insert((Signal::TERM, Instant::now() + GRACE));
            }
            if !ending && caught.load(Relaxed) != 0 {
                next = Some((Signal::TERM, Instant::now()));
            }
            if let Some((signal, _)) = next.filter(|&(_, when)| when <= Instant::now()) {
                let mut all = descendants.list();
                all.extend(ranks.keys());
                descendants::send(signal, all);
                if signal == Signal::KILL && ranks.is_empty() {
                    break;
                }
                (ending, next) = (true, Some((Signal::KILL, Instant::now() + GRACE)));
            }
            std::thread::sleep(if ranks.is_empty() { LISTING_PERIOD } else { TICK });
        }
        Ok(match any_succeeded {
            true if keeps_going => ExitStatus::default(),
            false if status.success() => last_kill.unwrap_or(status),
            _ => status,
        })
    }

    fn command(&self, rank: usize, id: &str, spares: Option<&Spares>) -> Command {
        let mut command = Command::new(&self.command[0]);
        Spares::prepare_rank(spares, &mut command);
        command
            .args(&self.command[1..])
            .env("EBUF_JOB_ID", id)
            .env("EBUF_RANK", rank.to_string())
            .env("EBUF_LOCAL_RANK", rank.to_string())
            .env(WORLD_SIZE, self.num_ranks.to_string())
            .envs(self.variables.iter().cloned())
            .env_remove(NEWCOMER)
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        command
    }

    fn spawn(&self, command: &mut Command) -> Result<Pid> {
        command
            .spawn()
            .map(|child| Pid::from_child(&child))
            .map_err(|error| Error::Usage(format!("cannot start {:?}: {error}", self.command[0])))
    }
}

fn new_id() -> Result<String> {
    let mut id = [0; 16];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Error::Failed(format!("cannot name the job: {error}")))?;
    Ok(hex::encode(id))
}

pub fn own_program() -> Result<PathBuf> {
    std::env::current_exe()
        .map_err(|error| Error::Failed(format!("cannot find ebuf itself: {error}")))
}

/// The exit code that a shell would report.
pub fn shell_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// Catches SIGTERM and SIGINT, which then only store their number in the returned value.
pub fn catch_signals() -> Result<Arc<AtomicUsize>> {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)
            .map_err(|error| Error::Failed(format!("cannot catch signals: {error}")))?;
    }
    Ok(caught)
}
