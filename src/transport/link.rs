//! What the proxy asks of a way to carry bytes, and what its two threads share.

use std::os::fd::BorrowedFd;

use super::frame::Frame;
use super::proxy::FrameHandler;

/// The sending end of a link. It keeps the order of its parcels, and never waits.
pub(crate) trait LinkSender: Send {
    fn push(&mut self, frame: Frame);

    /// Sends what there is room for, and says whether anything moved.
    fn progress(&mut self) -> Result<bool, String>;

    /// About how many parcels it still has; 0 only if it needs no pumping.
    fn backlog(&self) -> usize;
}

/// The receiving ends of all links of one kind.
pub(crate) trait LinkReceiver: Send {
    /// Lands what has arrived, and says whether anything had.
    fn poll(&mut self, handler: &mut FrameHandler) -> bool;

    /// After this and one more `drain`, any arrival makes one of the descriptors readable.
    fn arm(&mut self) {}

    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}

/// A rank's links, ready for use.
#[derive(Default)]
pub(crate) struct Links {
    /// By neighbour.
    pub outlets: Vec<Option<Box<dyn LinkSender>>>,
    pub inlets: Vec<Box<dyn LinkReceiver>>,
}
