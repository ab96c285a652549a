//! How ranks find each other and open authenticated connections, before any GPU is involved.
//!
//! A [`Rendezvous`] connects every rank to rank 0 (`star.rs`). Through that, the ranks connect to
//! each other (`start.rs`, `mesh.rs`), and hand those connections to the control plane. Later ones come
//! from `on_demand.rs` in a large job, from `redial.rs` after a cut, from `spare.rs` for a spare,
//! and from `join/` for a buffer's newcomer.
//!
//! Every connection begins with the handshake of `handshake.rs`, and carries the frames
//! of `wire.rs`, which over TCP are encrypted (`cipher.rs`).

mod address_book;
mod agree;
mod broker;
pub(crate) mod cipher;
mod endpoint;
mod handshake;
pub(crate) mod host_info;
mod inspection;
pub(crate) mod join;
mod launcher;
mod listener;
mod master;
pub(crate) mod mesh;
pub(crate) mod on_demand;
pub(crate) mod redial;
mod rendezvous;
mod root;
mod secret;
mod service;
pub(crate) mod spare;
mod star;
mod start;
mod token;
mod unique_id;
pub(crate) mod wire;

pub(crate) use self::address_book::{AddressBook, Sockets};
pub(crate) use self::agree::Agree;
pub(crate) use self::endpoint::ListenerInfo;
pub(crate) use self::host_info::{HostInfo, Subnet, host_name};
pub(crate) use self::inspection::{InspectionAddress, InspectionListener};
pub(crate) use self::join::listener::JoinListener;
pub(crate) use self::rendezvous::IS_SPARE;
pub use self::rendezvous::Rendezvous;
pub use self::start::Bootstrap;
pub(crate) use self::start::JobStart;
pub(crate) use self::token::{Token, random};
pub use self::unique_id::UniqueId;
