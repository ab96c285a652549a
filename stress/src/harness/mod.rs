//! What the programs share: options, profiles, the test device, the buffer, and files.

#[macro_use]
pub mod print;

#[macro_use]
pub(crate) mod buffer;

pub(crate) mod device;
pub(crate) mod error;
pub(crate) mod fault;
pub(crate) mod files;
pub(crate) mod host_sync;
pub(crate) mod job;
pub(crate) mod names;
pub(crate) mod pings;
pub(crate) mod profile;
pub(crate) mod size;
mod text;
pub(crate) mod topology;
pub(crate) mod trace_file;
