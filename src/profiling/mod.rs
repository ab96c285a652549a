//! What a profiler collects, and the trace that it becomes. `docs/profiling.md` has the format.
//!
//! - `collector`: switches a buffer's recording on, and reads it into a `Timeline`. Start here.
//! - `records`: decodes the record that a kernel leaves of each operation.
//! - `annotations`, `cupti`: the application's own spans, and its own kernels.
//! - `timeline`: turns all of those into trace events.
//! - `chrome`: writes the events as a Chrome trace.

mod annotations;
mod chrome;
mod collector;
mod cupti;
mod records;
mod timeline;

pub(crate) use self::annotations::{Annotations, Label};
pub(crate) use self::collector::Collector;
pub(crate) use self::cupti::Cupti;
pub(crate) use self::timeline::Timeline;
