//! `pp_set_config`, which divides the pipeline's memory into slots of another size or number.

use std::sync::atomic::Ordering::Relaxed;

use super::epoch::EpochState;
use super::quiesce::in_use;
use crate::base::{Error, ErrorKind, Operation, Result};
use crate::memory::Slots;

const CALL: &str = "pp_set_config";

impl EpochState {
    pub fn set_pipeline_config(&self, max_tensor_bytes: usize, max_inflight: usize) -> Result<()> {
        let _host_call = self.runtime.host_call.lock();
        self.runtime.check_usable()?;
        let built = self.runtime.memory.layout().sizes.slots;
        let wanted = Slots { max_tensor_bytes, max_inflight, ..built };
        let slots = self.p2p.slots.try_write().ok_or_else(|| in_use(CALL));
        let usable = slots.as_ref().map_err(Error::clone).and_then(|_| {
            self.check_not_in_use(CALL)?;
            wanted.check().map(|()| wanted)
        });

        let show = |slots: &Slots| format!("({}, {})", slots.max_tensor_bytes, slots.max_inflight);
        self.runtime.membership.all_gather(CALL, usable)?.check_setting(CALL, show)?;
        if wanted.bytes() > built.bytes() {
            let place = format!(
                "the {} bytes that the pipeline was built with for each peer",
                built.bytes()
            );
            return Err(ErrorKind::OutOfMemory { bytes: wanted.bytes(), place }.into());
        }

        let before = self.await_empty_queues(CALL, |_, _| true)?;
        // From here on the ranks could end up with different slots, so a failure ends the epoch.
        let written = self.runtime.memory.write_slots(wanted).and_then(|()| {
            if self.queue_counts() == before {
                return Ok(());
            }
            Err(ErrorKind::ConcurrentUse { operation: Operation::Send }.into()) // a graph ran
        });
        self.runtime.or_fail(self.runtime.membership.all_gather(CALL, written))?;
        *slots? = wanted;
        self.p2p.revision.fetch_add(1, Relaxed);
        Ok(())
    }
}
