//! Symmetric tensors.

use elastic_buffer::{Cuda, Host, Symmetric};
use pyo3::prelude::*;

use crate::buffer::{AnyBuffer, Buffer, Either, on};

/// A symmetric tensor's bytes, which are freed when this is dropped.
#[pyclass(frozen)]
pub struct Allocation(Either<Symmetric<u8, Host>, Symmetric<u8, Cuda>>);

#[pymethods]
impl Allocation {
    fn address(&self) -> usize {
        on!(&self.0, |tensor| tensor.as_ptr() as usize)
    }

    fn peer_address(&self, rank: usize) -> Option<usize> {
        on!(&self.0, |tensor| tensor.peer_ptr(rank).map(|address| address as usize))
    }
}

#[pymethods]
impl Buffer {
    fn alloc(&self, py: Python<'_>, bytes: usize) -> PyResult<Allocation> {
        let alloc = move |either: &AnyBuffer| match either {
            Either::Host(it) => it.alloc(bytes).map(Either::Host),
            Either::Cuda(it) => it.alloc(bytes).map(Either::Cuda),
        };
        self.wait_collective(py, alloc).map(Allocation)
    }

    fn adopt(&self, py: Python<'_>, bytes: usize) -> PyResult<Allocation> {
        let adopt = move |either: &AnyBuffer| match either {
            Either::Host(it) => it.adopt(bytes).map(Either::Host),
            Either::Cuda(it) => it.adopt(bytes).map(Either::Cuda),
        };
        self.wait(py, adopt).map(Allocation)
    }
}
