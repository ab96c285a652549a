//! The steps of set-up that every epoch has.

pub(crate) mod epoch_builder;
mod map_peers;
mod net_buffers;
mod network;
pub(crate) mod pages;
pub(crate) mod peer_info;
