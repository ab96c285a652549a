//! What all layers need: errors, element types, sets of ranks, deadlines and fork safety.

mod clock;
mod counters;
mod deadline;
mod dtype;
pub(crate) mod env;
mod error;
pub(crate) mod fork;
mod label;
mod name_filter;
pub(crate) mod open_files;
mod operation;
mod rank_set;
mod ranks;
mod reduce;
mod ring_buffer;
pub(crate) mod sanitizer;
mod wait_graph;

pub(crate) use self::clock::{now_ns, offset_from, read_clock, thread_id};
pub use self::counters::{Counters, Traffic};
pub(crate) use self::deadline::{DEFAULT_TIMEOUT, Deadline};
pub use self::dtype::{Bool, DType, Element};
pub(crate) use self::error::ErrorContext;
pub use self::error::{Error, ErrorKind, Result};
pub(crate) use self::fork::{CloseOnFork, Process, ProcessLocal};
pub(crate) use self::label::Label;
pub(crate) use self::name_filter::NameFilter;
pub use self::operation::Operation;
pub(crate) use self::rank_set::MAX_SMALL_RANKS;
pub(crate) use self::rank_set::RankSet;
pub use self::rank_set::{MAX_JOB_RANKS, RankList};
pub(crate) use self::ranks::{ByRank, Scale, check_rank};
pub use self::reduce::{Algorithm, ReduceOp, Reduction};
pub(crate) use self::ring_buffer::RingBuffer;
pub(crate) use self::wait_graph::root_of;
pub use self::wait_graph::{Standing, Wait};
