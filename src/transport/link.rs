//! What the proxy asks of a way to carry bytes, and what its two threads share.

use std::os::fd::BorrowedFd;

use super::frame::Parcel;
use super::proxy::Landing;

/// The sending end of a link. It keeps the order of its parcels, and never waits.
pub(crate) trait Outlet: Send {
    fn push(&mut self, parcel: Parcel);

    /// Sends what there is room for, and says whether anything moved.
    fn pump(&mut self) -> Result<bool, String>;

    /// About how many parcels it still has; 0 only if it needs no pumping.
    fn backlog(&self) -> usize;
}

/// The receiving ends of all links of one kind.
pub(crate) trait Inlet: Send {
    /// Lands what has arrived, and says whether anything had.
    fn drain(&mut self, landing: &mut Landing) -> bool;

    /// After this and one more `drain`, any arrival makes one of the descriptors readable.
    fn arm(&mut self) {}

    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}

/// A rank's links, ready for use.
#[derive(Default)]
pub(crate) struct Links {
    /// By neighbour.
    pub outlets: Vec<Option<Box<dyn Outlet>>>,
    pub inlets: Vec<Box<dyn Inlet>>,
}
