//! A buffer's counters.

use pyo3::prelude::*;

use crate::buffer::{Buffer, on};

/// Counters for Python: each kind of call with its calls and bytes, the seconds waited for each
/// peer, and the recoveries.
type CountersRow = ([(&'static str, u64, u64); 4], Vec<f64>, u64);

#[pymethods]
impl Buffer {
    fn counters(&self) -> PyResult<CountersRow> {
        let counters = on!(&*self.get()?, |it| it.counters());
        let traffic = counters.traffic().map(|(name, it)| (name, it.calls, it.bytes));
        Ok((traffic, counters.wait_seconds, counters.recoveries))
    }
}
