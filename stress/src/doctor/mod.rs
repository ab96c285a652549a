//! `ebuf doctor`: what works on one machine, or between the ranks of a job.

mod cluster;
mod machine;
mod rates;

pub use cluster::ClusterCheck;
pub use machine::Machine;
