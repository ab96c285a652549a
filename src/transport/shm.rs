//! The link to a peer on this host whose device memory cannot be mapped: it copies into the peer's
//! pinned memory, so it has no receiving end.

use super::frame::Frame;
use super::link::LinkSender;
use super::proxy::{signal_address, store_signal};
use crate::memory::{Parts, ReceiveWaker, StatusPage};

pub(crate) struct ShmSender {
    /// This rank's parts at the peer, as this process has mapped them. The proxy keeps them mapped.
    pub theirs: Parts,
    pub status: StatusPage,
    pub waker: Option<ReceiveWaker>,
}

impl LinkSender for ShmSender {
    fn push(&mut self, frame: Frame) {
        let (header, bytes) = (frame.header, frame.bytes());
        let inbox = self.theirs.inbox.get(usize::from(header.region));
        if let Some(to) = inbox.and_then(|part| part.address_of(header.offset, header.bytes)) {
            let to: *mut u8 = std::ptr::with_exposed_provenance_mut(to as usize);
            // SAFETY: it is in bounds, and in another segment. Until the signal below, the protocol
            // keeps the peer's kernels from reading there.
            unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        if let Some(address) = signal_address(&self.theirs, header.signal) {
            // SAFETY: the peer's segment is mapped.
            unsafe { store_signal(address, header.value) };
            self.waker.iter().for_each(|waker| waker.after_signal(header.signal));
            self.status.get().doorbell.ring();
        }
    }

    fn progress(&mut self) -> Result<bool, String> {
        Ok(false)
    }

    fn backlog(&self) -> usize {
        0
    }
}
