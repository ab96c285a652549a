//! A rank's memory: the layout of its regions, their mappings, and the symmetric heap.

mod channel_id;
mod device_comm;
mod heap;
mod host_tables;
mod hosts;
mod layout;
#[cfg(test)]
mod layout_tests;
mod mappings;
mod moe_layout;
mod p2p_peers;
mod parked;
mod persistent;
mod proxy_layout;
mod rail_layout;
mod status;
mod window_layout;

pub(crate) use self::channel_id::{ChannelId, ChannelRole, Direction, PerChannel, QueueChannels};
pub(crate) use self::heap::Allocation;
pub(crate) use self::hosts::Hosts;
pub(crate) use self::layout::{
    BufferSizes, DATA_REGIONS, Layout, Piece, Region, STAGING_BYTES, Slots,
};
pub(crate) use self::mappings::{EpochMemory, Import, RankMemory};
pub(crate) use self::moe_layout::Slabs;
pub(crate) use self::p2p_peers::P2pPeers;
pub(crate) use self::parked::ReceiveWaker;
pub(crate) use self::persistent::{PersistentMemory, ReservationName};
pub(crate) use self::proxy_layout::Parts;
#[cfg(any(test, feature = "unstable"))]
pub(crate) use self::proxy_layout::Span;
pub(crate) use self::rail_layout::RailPlan;
pub(crate) use self::status::{ProgressPage, StatusPage};

/// The limit of any one size, which keeps all sums of sizes far from overflow.
pub(crate) const MAX_BYTES: usize = 1 << 44;
const CACHE_LINE: usize = 128;
/// The largest page size of any host.
const HOST_PAGE: usize = 64 << 10;
