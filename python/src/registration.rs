//! Registering PyTorch's memory.

use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{Buffer, on, work};
use crate::error::OrRaise;
use crate::tensors::Raw;

#[pymethods]
impl Buffer {
    fn register(&self, raw: &Raw) -> PyResult<bool> {
        // SAFETY: the package registers only where ranks are processes and a failure ends the
        // context, and it commits when PyTorch has synchronised the device for a capture.
        on!(&*self.get()?, |it| unsafe { it.register(raw.tensor) }).or_raise()
    }

    fn commit_registrations(&self, py: Python<'_>, options: Options) -> PyResult<bool> {
        self.wait_collective(py, work!(|it| it.commit_registrations(options.call())))
    }
}
