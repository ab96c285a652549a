//! How ranks find each other and open authenticated connections, before any GPU is involved.
//!
//! A [`Rendezvous`] connects every rank to rank 0 (`star.rs`), which gives a [`Group`]. A buffer
//! uses the group to connect each pair of its ranks (`mesh.rs`). A newcomer has no group, and is
//! connected through `join/`. Every connection begins with the handshake of `handshake.rs`, and
//! carries the frames of `wire.rs`.

mod address_book;
mod agree;
mod endpoint;
mod group;
mod handshake;
pub(crate) mod host_info;
pub(crate) mod join;
mod launcher;
mod listener;
pub(crate) mod mesh;
mod rendezvous;
mod secret;
mod service;
mod split;
mod star;
mod token;
pub(crate) mod wire;

pub(crate) use self::address_book::{AddressBook, Sockets};
pub(crate) use self::agree::Agree;
pub(crate) use self::group::check_rank_slot;
pub use self::group::{Bootstrap, Group};
pub(crate) use self::host_info::{HostInfo, Subnet, host_name};
pub(crate) use self::join::listener::JoinListener;
pub use self::rendezvous::{Rendezvous, UniqueId};
pub use self::split::{Grid, GridGroups};
pub(crate) use self::token::random;
