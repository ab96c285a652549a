//! `ebuf stress`: seeded random workloads, of which every byte is checked.
//!
//! `runner` starts a rank and runs rounds of the `suites`, and then `chaos` if it is named. The
//! ranks pool their results in a `report`, which `summary` prints.

pub(crate) mod chaos;
pub(crate) mod inject;
mod monitor;
pub(crate) mod report;
pub(crate) mod runner;
mod session;
pub(crate) mod suites;
pub(crate) mod summary;
