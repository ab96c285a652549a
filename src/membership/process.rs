//! Asks Linux whether a peer's process has ended. This is for peers that only TCP reaches, but that
//! share this rank's operating system and pid namespace.
//!
//! A pid from another host may name any process here, and cloned machines share even their boot id.
//! So a rank holds a file with a random name open, and its peers look for that under `/proc`.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::bootstrap::{random, wire};

/// What a peer under the same operating system needs to find a rank's process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ProcessId {
    pid: u32,
    descriptor: RawFd,
    nonce: [u8; 16],
}

fn file_name(nonce: [u8; 16]) -> String {
    format!("elastic-buffer-process-{}", hex::encode(nonce))
}

/// This process's id, with the open file that peers verify it by.
pub(super) struct OwnProcess {
    pub id: ProcessId,
    _file: OwnedFd,
}

impl OwnProcess {
    pub fn new() -> Option<Self> {
        let nonce = random().ok()?;
        let file = memfd_create(file_name(nonce), MemfdFlags::CLOEXEC).ok()?;
        let id = ProcessId { pid: std::process::id(), descriptor: file.as_raw_fd(), nonce };
        Some(Self { id, _file: file })
    }
}

/// A peer's pidfd. Unlike a pid, it never comes to mean another process.
pub(super) struct PeerProcess(OwnedFd);

impl PeerProcess {
    /// `None` unless the process is visible here and holds the file that `id` names.
    pub fn find(id: ProcessId) -> Option<Self> {
        let pid = Pid::from_raw(id.pid.try_into().ok()?)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        // `/proc` may be of an outer pid namespace, where the process has another number.
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()));
        let info = info.ok()?;
        let number = info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim();
        let file = std::fs::read_link(format!("/proc/{number}/fd/{}", id.descriptor)).ok()?;
        file.to_str()?.contains(&file_name(id.nonce)).then_some(Self(pidfd))
    }

    pub fn has_ended(&self) -> bool {
        wire::wait_readable([self.0.as_fd()], Duration::ZERO)[0]
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_the_holder_of_the_file_is_found_and_its_exit_is_seen() {
        let OwnProcess { id, _file: file } = OwnProcess::new().unwrap();
        assert!(!PeerProcess::find(id).unwrap().has_ended());
        let mut child = Command::new("cat").stdin(Stdio::piped()).stdout(file).spawn().unwrap();
        let id = ProcessId { pid: child.id(), descriptor: 1, ..id };
        // Another nonce stands for a rank of another host, whose pid a process here happens to
        // have.
        assert!(PeerProcess::find(ProcessId { nonce: [0; 16], ..id }).is_none());
        let process = PeerProcess::find(id).unwrap();
        assert!(!process.has_ended());
        child.wait().unwrap();
        assert!(process.has_ended() && PeerProcess::find(id).is_none());
    }
}
