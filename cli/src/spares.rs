//! The spares of `ebuf run`: which still stand by, and which are due to start.

use std::collections::HashMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;
use std::time::{Duration, Instant};

use elastic_buffer::UniqueId;
use elastic_buffer_stress::{Error, Result};
use rustix::process::Pid;

const IS_SPARE: &str = "EBUF_SPARE";
pub const SPARE_ID: &str = "EBUF_SPARE_ID";
/// Names the socket to which a spare sends a datagram when it has got a place.
const NOTIFY: &str = "EBUF_SPARE_NOTIFY";
/// A spare that keeps dying is started at most this often.
const RESTART_PERIOD: Duration = Duration::from_secs(1);
/// A process that opens a GPU holds up the others' calls to the driver, and so their recovery. One
/// that the job does not need yet starts this much later.
const REPLACEMENT_DELAY: Duration = Duration::from_millis(500);

pub struct Spares {
    id: UniqueId,
    /// The spares without a place, each with its socket.
    standing_by: HashMap<Pid, UnixDatagram>,
    /// By local rank: the earliest time for its next spare, and whether one is wanted.
    schedule: HashMap<usize, (Instant, bool)>,
}

impl Spares {
    pub fn new() -> Result<Self> {
        Ok(Self { id: UniqueId::new()?, standing_by: HashMap::new(), schedule: HashMap::new() })
    }

    /// Keeps an outer job's spares from a rank of this one, which accepts these if there are any.
    pub fn prepare_rank(spares: Option<&Self>, command: &mut Command) {
        command.env_remove(IS_SPARE).env_remove(SPARE_ID).env_remove(NOTIFY);
        command.envs(spares.map(|spares| (SPARE_ID, spares.id.to_hex())));
    }

    pub fn want(&mut self, local_rank: usize) {
        self.schedule.entry(local_rank).or_insert((Instant::now(), true)).1 = true;
    }

    /// Wants a spare in place of a process that has died.
    pub fn replace(&mut self, local_rank: usize) {
        self.want(local_rank);
        let num_wanted = self.schedule.values().filter(|(_, is_wanted)| *is_wanted).count();
        if self.count() >= num_wanted {
            let later = Instant::now() + REPLACEMENT_DELAY;
            self.schedule.entry(local_rank).and_modify(|entry| entry.0 = entry.0.max(later));
        }
    }

    /// The local rank of a spare that is to be started now.
    pub fn next_due(&mut self) -> Option<usize> {
        let is_due =
            |&(earliest, is_wanted): &(Instant, bool)| is_wanted && earliest <= Instant::now();
        let (&local_rank, entry) = self.schedule.iter_mut().find(|(_, entry)| is_due(entry))?;
        *entry = (Instant::now() + RESTART_PERIOD, false);
        Some(local_rank)
    }

    /// Turns a rank's command into a spare's, and starts it with `spawn`.
    pub fn start(
        &mut self,
        (mut command, name): (Command, &str),
        spawn: impl FnOnce(&mut Command) -> Result<Pid>,
    ) -> Result<Pid> {
        let socket = SocketAddr::from_abstract_name(name)
            .and_then(|address| UnixDatagram::bind_addr(&address))
            .and_then(|socket| socket.set_nonblocking(true).map(|()| socket))
            .map_err(|error| Error::Failed(format!("cannot start a spare: {error}")))?;
        let pid = spawn(command.env(IS_SPARE, "1").env(NOTIFY, name).env_remove("EBUF_RANK"))?;
        self.standing_by.insert(pid, socket);
        Ok(pid)
    }

    /// How many spares have no place.
    pub fn count(&mut self) -> usize {
        self.standing_by.retain(|_, socket| socket.recv(&mut []).is_err());
        self.standing_by.len()
    }

    /// Forgets a process that has ended. True if it was a spare that never got a place.
    pub fn forget(&mut self, pid: Pid) -> bool {
        self.count();
        self.standing_by.remove(&pid).is_some()
    }
}
