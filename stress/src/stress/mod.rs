//! `ebuf stress`: seeded random workloads, of which every byte is checked.
//!
//! `runner` starts a rank and runs rounds of the `suites`, and then `chaos` if it is named. The
//! ranks pool their results in a `report`, which `summary` prints.

mod chaos;
pub(crate) mod inject;
mod monitor;
pub(crate) mod options;
mod report;
mod runner;
mod session;
mod suites;
pub(crate) mod summary;
