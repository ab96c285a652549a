//! Seeded test cases and their expected results, in plain Rust that shares nothing with the kernels.

pub(crate) mod collectives;
pub(crate) mod data;
pub(crate) mod moe;
pub(crate) mod reduce;
