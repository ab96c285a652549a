//! The job's recovery: one call for all buffers, which also gives vacant places to spares.
//!
//! `recover.rs` has the loop of attempts. An attempt either places spares in the job (`admit.rs`),
//! or recovers the buffers and adds the spares to them (`buffers.rs`). A spare runs the same loop,
//! from `stand_by.rs`.

mod admit;
mod buffers;
mod recover;
mod report;
mod request;
mod stand_by;

pub(crate) use self::recover::recover;
pub use self::report::Recovered;
pub use self::request::Recovery;
pub(crate) use self::stand_by::{Placed, stand_by};
