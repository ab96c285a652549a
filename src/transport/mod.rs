//! How bytes reach the peers whose memory kernels cannot map.
//!
//! `routes` chooses each pair's route. Kernels queue commands for the `proxy`, whose threads turn
//! them into frames (`frame`) and pass those over links (`link`). `shm`, `tcp` and `verbs`
//! implement links, and `relay` limits what is sent through other ranks.

mod frame;
mod link;
#[cfg(any(test, feature = "unstable"))]
pub(crate) mod null;
mod pending;
mod proxy;
mod relay;
mod routes;
mod shm;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;
pub(crate) mod verbs;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::link::Links;
#[cfg(feature = "unstable")]
pub use self::null::time_null_transport;
pub(crate) use self::proxy::{PeerRoute, Proxy, ProxyState, Shared};
pub(crate) use self::routes::{Routes, mutual};
pub(crate) use self::shm::ShmSender;

/// Which routes a buffer may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// Within a host [`Route::Mapped`], or else [`Route::Pinned`], or else [`Route::Proxy`]. Between
    /// hosts [`Route::Verbs`], or else [`Route::Tcp`]. A fallback is logged with its reason.
    #[default]
    Auto,
    /// Like [`Transport::Auto`], but with no peer mapped.
    Proxy,
    /// [`Route::Tcp`] to every peer.
    Tcp,
    /// [`Route::Verbs`] to every peer.
    Verbs,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Proxy => "proxy",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
        })
    }
}

/// How two ranks reach each other. Both directions take the same route.
///
/// Peers that are neither mapped nor pinned are *proxied*: kernels stage data for them, and a thread carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Kernels load and store the peer's memory: NVLink, PCIe, one GPU, or shared host memory.
    Mapped,
    /// Kernels load and store the peer's buffer, which is in pinned host memory because some GPUs
    /// lack peer access. They do not reach its heap.
    Pinned,
    /// A copy into the peer's pinned host memory, by a thread.
    Proxy,
    /// A TCP connection.
    Tcp,
    /// RDMA over InfiniBand or RoCE v2, through other ranks where the two share no cable.
    Verbs,
    /// None: the buffer is large, and was built without [`all_pairs`](crate::Builder::all_pairs).
    Unlinked,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mapped => "mapped",
            Self::Unlinked => "unlinked",
            Self::Pinned => "pinned",
            Self::Proxy => "proxy",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
        })
    }
}
