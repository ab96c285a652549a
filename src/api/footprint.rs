//! The memory that a buffer takes.

use crate::memory::Layout;

/// The memory that one rank's buffer takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// GPU memory or, on the host back end, shared memory. The driver's own needs come on top.
    pub device_bytes: usize,
    /// CPU memory, which the CUDA back end pins.
    pub pinned_bytes: usize,
}

impl Footprint {
    pub(crate) fn of(layout: &Layout) -> Self {
        Self { device_bytes: layout.device_bytes(), pinned_bytes: layout.pinned_bytes() }
    }
}
