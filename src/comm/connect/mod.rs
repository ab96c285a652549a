//! The steps of set-up that every epoch has. `EpochBuilder` runs them in order.
//!
//! After each step the ranks agree on its outcome, so all succeed or all fail with the same error.

pub(crate) mod epoch_builder;
mod link_speed;
mod map_peers;
mod net_buffers;
mod network;
pub(crate) mod pages;
mod peer_access;
pub(crate) mod peer_info;
mod pxn;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::base::Result;
use crate::device::SharedMemory;
use crate::memory::{Layout, StatusPage};

/// The name of set-up's collective steps, which errors show.
pub(crate) const SETUP: &str = "set-up";
/// The shortest timeout of a set-up. Allocating and mapping take their time, however short the
/// caller's timeout for operations is.
pub(crate) const MIN_SETUP_TIMEOUT: Duration = Duration::from_secs(60);

/// Makes an epoch's status page, and the descriptor by which the ranks of this host map it.
pub(crate) fn status_page(layout: &Layout, timeout: Duration) -> Result<(StatusPage, OwnedFd)> {
    let (memory, file) = SharedMemory::create(layout.status_bytes())?;
    let status = StatusPage(Arc::new(memory));
    status.set_timeout(timeout.max(MIN_SETUP_TIMEOUT));
    Ok((status, file))
}
