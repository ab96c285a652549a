//! `ebuf stress`: seeded random workloads, of which every byte is checked.
//!
//! `runner` starts a rank and runs rounds of the `suites`, and then `chaos` if it is named. The
//! ranks pool their results in a `report`, which `summary` prints. On a `grid` each rank has two
//! buffers, each with its `scope`.

mod chaos;
pub(crate) mod grid;
pub(crate) mod inject;
mod monitor;
pub(crate) mod options;
mod report;
mod runner;
mod scope;
mod session;
mod suites;
pub(crate) mod summary;
