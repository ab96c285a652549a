//! Named slots, which the caller fills and reads in place.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::P2p;
use super::send_recv::{CheckedTransfer, check_fits};
use crate::base::{DType, Error, Result};
use crate::device::{RawTensor, TensorRef};
use crate::memory::{Direction, Region};
use crate::protocol::abi::TransferMode;
use crate::runtime::CallOptions;

/// A named slot in which the caller works. Dropping it leaves the slot as it was.
pub(crate) struct HeldSlot {
    p2p: Arc<P2p>,
    pub tensor: RawTensor,
    direction: Direction,
    checked: CheckedTransfer,
}

impl P2p {
    /// Waits, in stream order, until a named slot is ours to fill or to read. With `length`, a
    /// shorter message is accepted and its length is stored there.
    pub fn hold_slot(
        self: &Arc<Self>,
        (direction, peer, slot): (Direction, usize, usize),
        (len, dtype): (usize, DType),
        length: Option<TensorRef<'_>>,
        options: &CallOptions<'_>,
    ) -> Result<HeldSlot> {
        let slots = self.slots.read();
        let call = self.runtime.admit(direction.slot_call(false), options)?;
        if slot >= slots.named {
            return Err(Error::invalid(format!(
                "there is no named slot {slot}: the pipeline was built with named_slots({})",
                slots.named
            )));
        }
        let mode = if length.is_some() {
            TransferMode::PRESENT
        } else {
            TransferMode::PRESENT | TransferMode::EXACT
        };
        let mut checked = self.check_transfer(direction, peer, 1 + slot, mode)?;
        checked.transfer.bytes = check_fits(len.saturating_mul(dtype.size()), &slots)?;
        let region = match direction {
            Direction::Send => self.runtime.memory.outbox(peer, Region::Pipeline),
            Direction::Recv => self.runtime.memory.inbox(peer, Region::Pipeline),
        };
        let tensor = RawTensor::plain(region + slots.named_offset(slot) as u64, len, dtype);
        checked.transfer.data = tensor.address;
        // Pairs with the release in `HeldSlot::drop`.
        if self.held[checked.channel].swap(true, Acquire) {
            return Err(Error::invalid(format!(
                "named slot {slot} with rank {peer} is already held"
            )));
        }
        let held = HeldSlot { p2p: self.clone(), tensor, direction, checked };
        checked.transfer.length = self.length_address(length.as_ref(), call)?;
        self.launch_one(direction, checked, options.no_deadline, call).map(|()| held)
    }
}

impl HeldSlot {
    /// Commits or releases the slot.
    pub fn pass_on(self, options: &CallOptions<'_>) -> Result<()> {
        let call = self.p2p.runtime.admit(self.direction.slot_call(true), options)?;
        let mut checked = self.checked;
        checked.transfer.mode |= TransferMode::PASS_ON;
        self.p2p.launch_one(self.direction, checked, options.no_deadline, call)
    }
}

impl Drop for HeldSlot {
    fn drop(&mut self) {
        self.p2p.held[self.checked.channel].store(false, Release);
    }
}
