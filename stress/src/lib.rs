//! The programs behind `ebuf`: `stress`, `bench`, `doctor` and `trace`.
//!
//! They use `reference`, which computes the expected results, and `harness`, but never each other.
//! `report` joins the findings of `doctor` and `bench`.
//! The crate uses only the public interface of `elastic-buffer`.

// `println!` and `eprintln!` panic on a closed stream. Use `say!` and `esay!`.
#![warn(clippy::print_stdout, clippy::print_stderr)]

#[macro_use]
mod harness;
mod reference;
mod report;

mod bench;
mod doctor;
mod stress;
mod trace;

pub use bench::{BaselineChoice, Bench, Benchmark};
pub use doctor::{ClusterCheck, check_machine};
pub use harness::error::{Error, Result};
pub use harness::fault::Fault;
pub use harness::files::remove_old_report;
pub use harness::job::{BackendChoice, JobOptions, Requirement};
pub use harness::names::{Named, parse};
pub use harness::print;
pub use harness::profile::Profile;
pub use harness::size::parse_size;
pub use report::Report;
pub use stress::grid::GridShape;
pub use stress::inject::Inject;
pub use stress::options::{Stress, Suite};
pub use stress::summary::Outcome;
pub use trace::Traces;
