//! `ebuf doctor`: what works on one machine, or between the ranks of a job.

mod cluster;
mod local;
mod machine;
mod rates;

pub use cluster::ClusterCheck;
pub use local::check_machine;
pub(crate) use local::examine;
