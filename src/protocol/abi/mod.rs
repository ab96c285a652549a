//! The constants, structs and bit fields that Rust and the kernels share.
//!
//! These files are the only definition. `build/abi_header.rs` translates them, with their doc
//! comments, into `cuda/include/elastic_buffer/detail/abi.h`, so they keep to a subset of Rust:
//! constants, `bitflags!`, `repr(C)` structs without padding, and `const fn`s of one expression.
//! In C++ a constant `MAX_RANKS` is `kMaxRanks`, and a flag `MoeMode::PEEK` is `kMoePeek`.
//! A literal without a suffix is an `int` there, so a shift that reaches bit 31 needs a suffix.
#![allow(dead_code)] // some items are used by the kernels alone

mod args;
mod batch;
mod constants;
mod flags;
mod pinned;
mod state;
mod words;

pub(crate) use self::args::*;
pub(crate) use self::batch::*;
pub(crate) use self::constants::*;
pub(crate) use self::flags::*;
pub(crate) use self::pinned::*;
pub(crate) use self::state::*;
pub(crate) use self::words::*;
