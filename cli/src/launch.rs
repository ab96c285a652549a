//! `ebuf run`: starts local ranks, and sees to it that none outlives the job.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use elastic_buffer_stress::{Error, Result, esay};
use rustix::process::{Pid, Signal};

/// After a rank fails, the others get this long to notice and report. Then comes SIGTERM, and as
/// long again later SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(5);

/// Set for a process that takes the place of one that was killed.
pub const SUCCESSOR: &str = "EBUF_SUCCESSOR";

/// What the death of a rank means for the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OnFailure {
    #[default]
    EndTheJob,
    /// They go on. The job has failed only if all of its ranks have.
    KeepGoing,
    /// SIGKILL is no failure; and if `replace`, the rank is started again.
    ForgiveKills { replace: bool },
}

/// The status of the first rank to fail, or success. The ranks also get these `variables`.
pub fn run(
    num_ranks: usize,
    command: &[OsString],
    on_failure: OnFailure,
    variables: &[(&str, String)],
) -> Result<ExitStatus> {
    let caught = crate::catch_signals()?;
    let mut job = [0; 16];
    rustix::rand::getrandom(&mut job, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Error::Failed(format!("cannot name the job: {error}")))?;
    let job = format!("{:032x}", u128::from_le_bytes(job));
    let start = |rank: usize, is_successor: bool| {
        let mut prepared = prepare(rank, num_ranks, &job, command);
        prepared
            .envs(variables.iter().cloned())
            .env_remove(SUCCESSOR)
            .envs(is_successor.then_some((SUCCESSOR, rank.to_string())));
        prepared
            .spawn()
            .map_err(|error| Error::Usage(format!("cannot start {:?}: {error}", command[0])))
    };
    let mut ranks =
        (0..num_ranks).map(|rank| Ok((rank, start(rank, false)?))).collect::<Result<Vec<_>>>()?;
    let mut any_succeeded = false;
    let (mut status, mut last_kill) = (ExitStatus::default(), None);
    // The next signal for those that remain, and when.
    let mut next: Option<(Signal, Instant)> = None;
    let mut ending = false;
    while !ranks.is_empty() {
        ranks.retain_mut(|(rank, child)| {
            let Ok(Some(ended)) = child.try_wait() else {
                return true;
            };
            if let OnFailure::ForgiveKills { replace } = on_failure
                && ended.signal() == Some(Signal::KILL.as_raw())
            {
                last_kill = Some(ended);
                // Once one rank has ended, the job is over or ending.
                let is_needed = replace && next.is_none() && !any_succeeded;
                return is_needed && start(*rank, true).map(|successor| *child = successor).is_ok();
            }
            if let Some(signal) = ended.signal().filter(|_| !ending) {
                esay!("rank {rank} was killed by signal {signal}");
            }
            any_succeeded |= ended.success();
            if status.success() && !ended.success() {
                status = ended;
            }
            if !ended.success() && on_failure != OnFailure::KeepGoing {
                next.get_or_insert((Signal::TERM, Instant::now() + GRACE));
            }
            false
        });
        if !ending && caught.load(Relaxed) != 0 {
            next = Some((Signal::TERM, Instant::now()));
        }
        if let Some((signal, _)) = next.filter(|&(_, when)| when <= Instant::now()) {
            // None of these has been reaped, so their ids are still theirs.
            for (_, child) in &ranks {
                let _ = rustix::process::kill_process(Pid::from_child(child), signal);
            }
            (ending, next) = (true, Some((Signal::KILL, Instant::now() + GRACE)));
        }
        std::thread::sleep(TICK);
    }
    Ok(match on_failure {
        OnFailure::KeepGoing if any_succeeded => ExitStatus::default(),
        _ if status.success() && !any_succeeded => last_kill.unwrap_or(status),
        _ => status,
    })
}

fn prepare(rank: usize, num_ranks: usize, job: &str, words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .env("EBUF_JOB_ID", job)
        .env("EBUF_RANK", rank.to_string())
        .env("EBUF_LOCAL_RANK", rank.to_string())
        .env("EBUF_WORLD_SIZE", num_ranks.to_string())
        .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command
            .pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?))
    };
    command
}

/// As a shell would report it.
pub fn shell_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
