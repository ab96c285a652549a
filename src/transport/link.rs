//! The interface between the proxy and a link, which carries frames to and from one neighbour.

use std::os::fd::BorrowedFd;

use super::frame::Frame;
use super::proxy::FrameHandler;

/// The sending end of a link. It keeps the order of its frames, and never blocks.
///
/// The send thread calls `push` for each frame, and then `progress` until `backlog` is 0.
pub(crate) trait LinkSender: Send {
    fn push(&mut self, frame: Frame);

    /// Sends what the link can take now, and says whether anything moved. An error ends the link.
    fn progress(&mut self) -> Result<bool, String>;

    /// Roughly how many frames are unsent. It is 0 only if `progress` has nothing to do.
    fn backlog(&self) -> usize;

    /// After the last `progress`: whether a device may still read a payload, and then announce it.
    fn is_reading(&mut self) -> bool {
        false
    }
}

/// The receiving ends of all links of one kind.
///
/// The receive thread calls `poll` while it is busy. To sleep, it calls `arm`, polls once more, and
/// waits on `descriptors`.
pub(crate) trait LinkReceiver: Send {
    /// Passes what has arrived to `handler`, and says whether there was anything.
    fn poll(&mut self, handler: &mut FrameHandler) -> bool;

    /// After this and one more `poll`, any arrival makes one of the descriptors readable.
    fn arm(&mut self) {}

    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}

/// A rank's links, ready for use.
#[derive(Default)]
pub(crate) struct Links {
    /// Indexed by rank. `None` for a rank that is no neighbour.
    pub senders: Vec<Option<Box<dyn LinkSender>>>,
    pub receivers: Vec<Box<dyn LinkReceiver>>,
    /// Receivers of payloads alone, each of which gets a thread of its own.
    pub data_receivers: Vec<Box<dyn LinkReceiver>>,
}
