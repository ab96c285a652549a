//! What `ebuf` runs: seeded stress suites that check every byte, benchmarks, and the tools for
//! traces. It uses only the public interface of `elastic-buffer`.

// These panic when their stream has been closed. `say!` and `esay!` do not.
#![warn(clippy::print_stdout, clippy::print_stderr)]

#[macro_use]
pub mod print;

mod bench;
mod chaos;
mod conclusion;
mod error;
mod foreign;
mod inject;
mod job;
mod meetings;
mod moe;
mod monitor;
mod names;
mod oracle;
mod pings;
mod profile;
mod report;
mod rig;
mod runner;
mod schedule;
mod session;
mod shares;
mod size;
mod suites;
mod survey;
mod text;
mod topology;
mod traces;

pub use bench::{Bench, Benchmark, PeerChoice};
pub use chaos::Fault;
pub use conclusion::Outcome;
pub use error::{Error, Result};
pub use inject::Inject;
pub use job::{BackendChoice, Device, Place};
pub use names::{Named, parse};
pub use profile::Profile;
pub use report::write_json;
pub use runner::Stress;
pub use size::parse_size;
pub use suites::Suite;
pub use survey::{Machine, Survey};
pub use topology::Requirement;
pub use traces::Traces;
