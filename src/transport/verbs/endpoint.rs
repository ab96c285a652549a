//! Our end of a connection that may become a rail: opening it, and proving it with a real write.

use std::sync::Arc;
use std::time::Duration;

use cxx::UniquePtr;
use serde::{Deserialize, Serialize};

use super::ffi::{Completion, Connection, Pair, Request, Verb};
use super::nic::{Adapter, Exposed, SCRATCH_BYTES, explain};
use super::ports::{Overrides, Port};
use super::{DEPTH, RECEIVES, ffi};
use crate::base::Deadline;
use crate::bootstrap::random;

/// What the other end needs to know of this one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Half {
    pair: u32,
    sequence: u32,
    pub scratch: u64,
    scratch_key: u32,
}

pub(super) struct Candidate {
    pub pair: UniquePtr<Pair>,
    /// Ours first.
    pub ports: [Port; 2],
    pub adapter: Arc<Adapter>,
    pub half: Half,
}

impl Candidate {
    pub fn new(ports: [Port; 2], adapter: Arc<Adapter>, scratch: u64) -> Trial {
        let pair = adapter.nic.add_pair(ports[0].number, DEPTH as u32, RECEIVES as u32);
        let pair = pair.map_err(|error| explain(&adapter.device, &error))?;
        // So that a late packet for an earlier pair of this number is refused.
        let sequence = u32::from_le_bytes(random().map_err(|error| error.to_string())?) >> 8;
        let half = Half {
            pair: pair.number(),
            sequence,
            scratch,
            scratch_key: adapter.scratch.keys.remote_key(),
        };
        Ok(Self { pair, ports, adapter, half })
    }

    fn blame(&self, cause: impl std::fmt::Display) -> String {
        format!("{} to {}: {cause}", self.ports[0], self.ports[1])
    }

    pub fn connect(&self, half: Half, overrides: &Overrides) -> Result<(), String> {
        let [ours, theirs] = &self.ports;
        let connection = Connection {
            their_pair: half.pair,
            their_gid: theirs.gid(),
            their_lid: theirs.lid,
            their_sequence: half.sequence,
            our_sequence: self.half.sequence,
            gid_index: ours.gid_index,
            global: ours.global || theirs.global,
            mtu: ours.mtu.min(theirs.mtu),
            reads: ours.reads.min(theirs.reads),
            service_level: overrides.service_level,
            traffic_class: overrides.traffic_class,
        };
        self.pair.connect(&connection).map_err(|error| self.blame(format_args!("cannot {error}")))
    }

    pub fn send_proof(&self, theirs: Half) -> Result<(), String> {
        let write = Request {
            id: 0,
            verb: Verb::Write,
            address: self.half.scratch,
            bytes: SCRATCH_BYTES as u32,
            local_key: self.adapter.scratch.keys.local_key(),
            remote_address: theirs.scratch,
            remote_key: theirs.scratch_key,
            immediate: 0,
        };
        // SAFETY: nothing but NICs touches the scratch bytes.
        unsafe { self.pair.post(&[write]) }
            .map_err(|error| self.blame(format_args!("cannot {error}")))
    }

    /// On a pair that is connected to itself: copies bytes from staging to an inbox, and reads one
    /// back.
    pub fn send_echo(
        &self,
        data: &Exposed,
        from: u64,
        to: u64,
        bytes: usize,
    ) -> Result<(), String> {
        let (local_key, remote_key) = (data[1].keys.local_key(), data[0].keys.remote_key());
        let write = Request {
            id: 0,
            verb: Verb::Write,
            address: from,
            bytes: bytes as u32,
            local_key,
            remote_address: to,
            remote_key,
            immediate: 0,
        };
        let read = Request {
            verb: Verb::Read,
            address: self.half.scratch,
            bytes: 1,
            local_key: self.adapter.scratch.keys.local_key(),
            ..write
        };
        // SAFETY: no kernel runs yet, and nothing but NICs touches the scratch bytes.
        unsafe { self.pair.post(&[write, read]) }
            .map_err(|error| self.blame(format_args!("cannot {error}")))
    }

    pub fn await_proof(&self, deadline: Deadline) -> Result<(), String> {
        let mut done = [Completion::default()];
        while self.pair.poll_sent(&mut done).map_err(|error| self.blame(error))? == 0 {
            deadline.remaining().ok_or_else(|| self.blame("a write got no answer"))?;
            std::thread::sleep(Duration::from_micros(200));
        }
        match done[0].status {
            0 => Ok(()),
            status => Err(self.blame(ffi::describe_status(status))),
        }
    }
}

/// A candidate, or why it has dropped out.
pub(super) type Trial = Result<Candidate, String>;

/// Takes a step with each candidate that is left, giving it its peer and its place.
pub(super) fn each(
    tried: &mut [Vec<Trial>],
    step: impl Fn(&Candidate, usize, usize) -> Result<(), String>,
) {
    for (peer, row) in tried.iter_mut().enumerate() {
        for (place, trial) in row.iter_mut().enumerate() {
            if let Ok(Err(reason)) = trial.as_ref().map(|candidate| step(candidate, peer, place)) {
                *trial = Err(reason);
            }
        }
    }
}
