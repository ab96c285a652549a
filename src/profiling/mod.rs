//! What a profiler collects, and the trace that it becomes. `docs/profiling.md` has the format.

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
