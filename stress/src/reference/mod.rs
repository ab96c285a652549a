//! Seeded test cases and their expected results, in plain Rust that shares nothing with the
//! kernels. The loops that generate data are all here.

pub(crate) mod collectives;
pub(crate) mod data;
pub(crate) mod fetch;
pub(crate) mod moe;
pub(crate) mod reduce;
