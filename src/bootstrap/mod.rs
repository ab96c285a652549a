//! Launchers, rendezvous and control connections.

mod address_book;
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

pub(crate) use self::address_book::AddressBook;
pub(crate) use self::group::{Agree, check_rank_slot};
pub use self::group::{Bootstrap, Group};
pub(crate) use self::host_info::{HostInfo, Subnet, host_name};
pub(crate) use self::join::listener::JoinListener;
pub(crate) use self::mesh::Sockets;
pub use self::rendezvous::{Rendezvous, UniqueId};
pub use self::split::{Grid, GridGroups};
pub(crate) use self::token::random;
