//! A NIC's connection to itself, through which it reaches this rank's GPU memory.

use std::sync::Arc;

use super::endpoint::{CommonInfo, Endpoint};
use super::ffi::{Opcode, WorkRequest};
use super::nic::{Nic, RegisteredRegion};
use super::overrides::Overrides;
use super::probe;
use crate::base::Deadline;

pub(crate) struct Loopback {
    endpoint: Endpoint,
    data: Arc<RegisteredRegion>,
}

impl Loopback {
    /// On the port of `rail`, with whose NIC `data` is registered.
    pub(super) fn new(
        rail: &Endpoint,
        data: Arc<RegisteredRegion>,
        overrides: &Overrides,
    ) -> Result<Self, String> {
        let ports = [0, 0].map(|ours| rail.ports[ours].clone());
        let common =
            CommonInfo::new(rail.info.common.scratch).map_err(|error| error.to_string())?;
        let endpoint = Endpoint::new(ports, rail.nic.clone(), common)?;
        endpoint.connect(endpoint.info, overrides).map(|()| Self { endpoint, data })
    }

    pub(super) fn nic(&self) -> &Arc<Nic> {
        &self.endpoint.nic
    }

    /// The addresses of a word of the inboxes, and of another that the NIC can read.
    pub fn words(&self) -> [u64; 2] {
        [self.data.inboxes.addresses.start, self.data.staging.addresses.end - 8]
    }

    /// Copies the second of `words` to the first. No kernel may be running.
    pub fn copy_word(&self) -> Result<(), String> {
        self.run(Opcode::Write, (self.words()[1], 8), self.data.staging.mr.local_key())?;
        self.flush()
    }

    /// Returns once all that the NIC has begun to write to the GPU is there. A read cannot pass
    /// those writes on PCIe.
    pub(super) fn flush(&self) -> Result<(), String> {
        self.run(
            Opcode::Read,
            (self.endpoint.info.common.scratch, 1),
            self.nic().scratch.mr.local_key(),
        )
    }

    fn run(
        &self,
        opcode: Opcode,
        (address, bytes): (u64, u32),
        local_key: u32,
    ) -> Result<(), String> {
        let (remote_address, remote_key) = (self.words()[0], self.data.inboxes.mr.remote_key());
        let request = WorkRequest {
            id: 0,
            opcode,
            address,
            bytes,
            local_key,
            remote_address,
            remote_key,
            immediate: 0,
        };
        // SAFETY: no kernel runs during a write, and nothing but NICs touches the scratch bytes.
        unsafe { self.endpoint.qp.post_send(&[request]) }
            .map_err(|error| format!("cannot {error}"))?;
        let deadline = Deadline::after(probe::TIMEOUT);
        while !self.endpoint.has_completed()? {
            deadline.remaining().ok_or_else(|| self.endpoint.no_answer())?;
            std::thread::yield_now();
        }
        Ok(())
    }
}
