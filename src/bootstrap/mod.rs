//! Launchers, rendezvous and control connections.

mod directory;
pub(crate) mod door;
mod endpoint;
mod group;
mod handshake;
mod hub;
mod launcher;
mod listener;
pub(crate) mod mesh;
mod rendezvous;
mod secret;
mod service;
pub(crate) mod site;
mod split;
mod token;
pub(crate) mod wire;

pub(crate) use directory::Directory;
pub(crate) use group::{Agree, check_place};
pub use group::{Bootstrap, Group};
pub use rendezvous::{Rendezvous, UniqueId};
pub use split::{Grid, GridGroups};
pub(crate) use token::random;
