//! `libnccl.so.2`: NCCL's C interface, on elastic-buffer. `include/nccl.h` declares it, and
//! `docs/nccl.md` says where it differs from NVIDIA's.
//!
//! A communicator is a [`Group`](elastic_buffer::Group) with one buffer. Each exported function
//! translates its arguments inside [`error::guard`], which turns an error or a panic into a code.
//! Whatever a function's safety needs of its pointers and streams, NCCL demands of its callers too.

// The exported functions have NCCL's names.
#![allow(non_snake_case)]

// The exported functions.
mod collectives;
mod end;
mod group;
mod init;
mod memory;
mod premultiply;
mod query;
mod refused;

// What they share.
mod comm;
mod config;
mod device;
mod error;
mod graph_order;
mod launch;
mod log;
mod setup;
mod types;
