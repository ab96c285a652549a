//! `elastic_buffer._native`: the raw layer, for the Python package alone.
//!
//! It trusts the streams that it is given, and that the package keeps each tensor until the call
//! returns.

mod arguments;
mod buffer;
mod collectives;
mod counters;
mod elastic;
mod error;
mod fork;
mod group;
mod heap;
mod job;
mod logging;
mod messages;
mod moe;
mod objects;
mod pipeline;
mod pool;
mod profiler;
mod receives;
mod reduction;
mod registration;
mod rooted;
mod sessions;
mod setup;
mod spare;
mod tensors;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        buffer::Buffer,
        group::Group,
        heap::Allocation,
        objects::{Message, PendingMessage},
        pool::Pool,
        profiler::{Annotation, Profiler, Recording},
        sessions::GatherArea,
        setup::{moe_bytes, pipeline_bytes, unique_id},
        spare::Spare,
        tensors::{Raw, TensorReader, dtypes},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::fork::count_forks()?;
        crate::logging::start(module.py())
    }
}
