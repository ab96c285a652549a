//! Tracks and kills all descendants of this process, even those whose parents have ended.
//!
//! They stay in the caller's process group, so they keep the terminal and get its Ctrl-C.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use elastic_buffer_stress::{Error, Result};
use rustix::process::{Pid, Signal, WaitOptions};

/// How long killed processes get to disappear. One that belongs to another user never does.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(10);

/// The descendants of this process, which are killed when this is dropped.
pub struct Descendants {
    /// Processes that a shell started before it executed this program, as for `> >(tee log)`. They
    /// are spared.
    earlier: HashSet<Pid>,
}

impl Descendants {
    /// Makes this process a subreaper: a descendant whose parent ends becomes its child.
    pub fn adopt() -> Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).map_err(|error| {
            Error::Failed(format!("cannot adopt the ranks' processes: {error}"))
        })?;
        Ok(Self { earlier: of(rustix::process::getpid()) })
    }

    pub fn list(&self) -> HashSet<Pid> {
        below(rustix::process::getpid(), &self.earlier)
    }

    /// Collects the children that have ended.
    pub fn reap(&mut self) -> Vec<(Pid, ExitStatus)> {
        let ended = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?);
        ended
            .map(|(pid, status)| {
                self.earlier.remove(&pid);
                (pid, ExitStatus::from_raw(status.as_raw()))
            })
            .collect()
    }
}

impl Drop for Descendants {
    fn drop(&mut self) {
        // A process may start another between the listing and its death.
        let start = Instant::now();
        while start.elapsed() < KILL_TIMEOUT {
            self.reap();
            let left = self.list();
            if left.is_empty() {
                break;
            }
            send(Signal::KILL, left);
            std::thread::sleep(TICK);
        }
    }
}

pub fn send(signal: Signal, processes: impl IntoIterator<Item = Pid>) {
    for pid in processes {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// A process's descendants.
pub fn of(ancestor: Pid) -> HashSet<Pid> {
    below(ancestor, &HashSet::new())
}

/// A process's descendants, except for the `spared` and their descendants.
fn below(ancestor: Pid, spared: &HashSet<Pid>) -> HashSet<Pid> {
    let mut children = children_by_parent().unwrap_or_default();
    let (mut found, mut parents) = (HashSet::new(), vec![ancestor]);
    while let Some(parent) = parents.pop() {
        let theirs = children.remove(&parent).unwrap_or_default();
        parents
            .extend(theirs.into_iter().filter(|pid| !spared.contains(pid) && found.insert(*pid)));
    }
    found
}

fn children_by_parent() -> Option<HashMap<Pid, Vec<Pid>>> {
    let number = |text: &str| Pid::from_raw(text.parse().ok()?);
    // If /proc is that of another pid namespace, its numbers are those of other processes.
    number(std::fs::read_link("/proc/self").ok()?.to_str()?)
        .filter(|&pid| pid == rustix::process::getpid())?;
    let with_parent = |entry: std::fs::DirEntry| {
        let pid = number(entry.file_name().to_str()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent follow the name, which may hold any bytes.
        let parent = number(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?);
        Some((pid, parent?))
    };
    let mut children = HashMap::<_, Vec<_>>::new();
    for (pid, parent) in std::fs::read_dir("/proc").ok()?.flatten().filter_map(with_parent) {
        children.entry(parent).or_default().push(pid);
    }
    Some(children)
}
