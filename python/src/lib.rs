//! `elastic_buffer._native`: the raw layer, for the Python package alone.
//!
//! It trusts the addresses that it is given. The package takes them from tensors that it has
//! checked.

mod arguments;
mod buffer;
mod error;
mod moe;
mod profiler;
mod setup;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arguments::dtypes,
        buffer::{Allocation, Buffer},
        profiler::{Annotation, Profiler, Recording},
        setup::{Group, moe_bytes, pipeline_bytes, unique_id},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
