//! A rank's memory: the layout of its regions, their mappings, and the symmetric heap.

mod heap;
mod home;
mod hosts;
mod layout;
mod ports;
mod proxied;
mod regions;
mod slabs;
mod status;
mod table;

pub(crate) use heap::{Allocation, Heap};
pub(crate) use home::{Home, Name};
pub(crate) use hosts::Hosts;
pub(crate) use layout::{
    DATA_REGIONS, Demand, Layout, MAX_BYTES, PAIR_REGIONS, Piece, Region, STAGING_BYTES, Slots,
};
pub(crate) use ports::Ports;
pub(crate) use proxied::Parts;
#[cfg(any(test, feature = "unstable"))]
pub(crate) use proxied::Span;
pub(crate) use regions::{Import, Memory, RankMemory};
pub(crate) use slabs::Slabs;
pub(crate) use status::{ProgressPage, StatusPage};
