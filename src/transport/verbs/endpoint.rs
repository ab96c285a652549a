//! This rank's end of a connection that may become a rail, and the write that probes it.

use std::sync::Arc;

use cxx::UniquePtr;
use serde::{Deserialize, Serialize};

use super::ffi::{Completion, ConnectParams, Opcode, QueuePair, WorkRequest};
use super::nic::{Nic, SCRATCH_BYTES, describe_failure};
use super::overrides::Overrides;
use super::ports::Port;
use super::{RECV_SLOTS, SEND_QUEUE_DEPTH, ffi};
use crate::bootstrap::random;

/// What the peer needs to know to connect to an endpoint and probe it.
#[derive(Clone, Copy)]
pub(super) struct EndpointInfo {
    pub qp_num: u32,
    pub common: CommonInfo,
    pub scratch_key: u32,
}

/// The part of that which all of a rank's endpoints share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct CommonInfo {
    /// The first packet sequence number.
    psn: u32,
    pub scratch: u64,
}

impl CommonInfo {
    /// With a random start, so that a late packet for an earlier queue pair of some number is refused.
    pub fn new(scratch: u64) -> crate::base::Result<Self> {
        Ok(Self { psn: u32::from_le_bytes(random()?) >> 8, scratch })
    }
}

/// A queue pair between two ports.
///
/// Both ranks call `new`, exchange their `info`, and call `connect`. Once both have, each calls
/// `post_probe`, and then waits until it `has_completed`.
pub(super) struct Endpoint {
    pub qp: UniquePtr<QueuePair>,
    /// The local port, and then the remote one.
    pub ports: [Port; 2],
    pub nic: Arc<Nic>,
    pub info: EndpointInfo,
}

impl Endpoint {
    pub fn new(ports: [Port; 2], nic: Arc<Nic>, common: CommonInfo) -> ProbeResult {
        let qp = nic.context.create_qp(ports[0].number, SEND_QUEUE_DEPTH as u32, RECV_SLOTS as u32);
        let qp = qp.map_err(|error| describe_failure(&nic.device, &error))?;
        let scratch_key = nic.scratch.mr.remote_key();
        let info = EndpointInfo { qp_num: qp.number(), common, scratch_key };
        Ok(Self { qp, ports, nic, info })
    }

    fn describe_error(&self, cause: impl std::fmt::Display) -> String {
        format!("{} to {}: {cause}", self.ports[0], self.ports[1])
    }

    pub fn connect(&self, info: EndpointInfo, overrides: &Overrides) -> Result<(), String> {
        let [ours, theirs] = &self.ports;
        let params = ConnectParams {
            remote_qp_num: info.qp_num,
            remote_gid: theirs.gid(),
            remote_lid: theirs.lid,
            remote_psn: info.common.psn,
            local_psn: self.info.common.psn,
            gid_index: ours.gid_index,
            global: ours.global || theirs.global,
            mtu: ours.mtu.min(theirs.mtu),
            reads: ours.reads.min(theirs.reads),
            service_level: overrides.service_level,
            traffic_class: overrides.traffic_class,
            pkey_index: overrides.pkey_index,
            ack_timeout: overrides.ack_timeout,
            retries: overrides.retries,
        };
        self.qp
            .connect(&params)
            .map_err(|error| self.describe_error(format_args!("cannot {error}")))
    }

    pub fn post_probe(&self, theirs: EndpointInfo) -> Result<(), String> {
        let write = WorkRequest {
            id: 0,
            opcode: Opcode::Write,
            address: self.info.common.scratch,
            bytes: SCRATCH_BYTES as u32,
            local_key: self.nic.scratch.mr.local_key(),
            remote_address: theirs.common.scratch,
            remote_key: theirs.scratch_key,
            immediate: 0,
        };
        // SAFETY: nothing but NICs touches the scratch bytes.
        unsafe { self.qp.post_send(&[write]) }
            .map_err(|error| self.describe_error(format_args!("cannot {error}")))
    }

    /// Whether the request that was posted has completed. If it has failed, that is an error.
    pub fn has_completed(&self) -> Result<bool, String> {
        let mut done = [Completion::default()];
        let count = self.qp.poll_send_cq(&mut done).map_err(|error| self.describe_error(error))?;
        match done[0].status {
            0 => Ok(count > 0),
            status => Err(self.describe_error(ffi::describe_status(status))),
        }
    }

    pub fn no_answer(&self) -> String {
        self.describe_error("a write got no answer")
    }
}

/// An endpoint that has passed every step so far, or why it failed.
pub(super) type ProbeResult = Result<Endpoint, String>;

/// Runs `step` on each endpoint that has not failed, with its peer and its index among that peer's.
/// An error replaces the endpoint.
pub(super) fn for_each_endpoint(
    results: &mut [Vec<ProbeResult>],
    step: impl Fn(&Endpoint, usize, usize) -> Result<(), String>,
) {
    for (peer, row) in results.iter_mut().enumerate() {
        for (index, result) in row.iter_mut().enumerate() {
            if let Ok(Err(reason)) = result.as_ref().map(|endpoint| step(endpoint, peer, index)) {
                *result = Err(reason);
            }
        }
    }
}
