//! Symmetric tensors, and fetches of their rows.

use elastic_buffer::{Cuda, Host, Symmetric};
use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{AnyBuffer, Buffer, Either, on, work};
use crate::tensors::Raw;

/// A symmetric tensor's bytes, which are freed when this is dropped.
#[pyclass(frozen)]
pub struct Allocation(Either<Symmetric<u8, Host>, Symmetric<u8, Cuda>>);

#[pymethods]
impl Allocation {
    pub fn address(&self) -> usize {
        on!(&self.0, |tensor| tensor.as_ptr() as usize)
    }

    fn peer_address(&self, rank: usize) -> Option<usize> {
        on!(&self.0, |tensor| tensor.peer_ptr(rank).map(|address| address as usize))
    }
}

#[pymethods]
impl Buffer {
    pub fn alloc(&self, py: Python<'_>, bytes: usize, on_host: bool) -> PyResult<Allocation> {
        let alloc = move |either: &AnyBuffer| match either {
            Either::Host(it) if on_host => it.alloc_on_host(bytes).map(Either::Host),
            Either::Cuda(it) if on_host => it.alloc_on_host(bytes).map(Either::Cuda),
            Either::Host(it) => it.alloc(bytes).map(Either::Host),
            Either::Cuda(it) => it.alloc(bytes).map(Either::Cuda),
        };
        self.wait_collective(py, alloc).map(Allocation)
    }

    fn fetch(&self, py: Python<'_>, tensors: (Raw, Raw, Raw), options: Options) -> PyResult<()> {
        let (table, indices, mut rows) = tensors;
        let row_len = table.row_len();
        self.run_collective(
            py,
            work!(|it| it.fetch(
                &table.tensor,
                row_len,
                &indices.tensor,
                &mut rows.tensor,
                options.call()
            )),
        )
    }

    fn adopt(&self, py: Python<'_>, bytes: usize) -> PyResult<Allocation> {
        let adopt = move |either: &AnyBuffer| match either {
            Either::Host(it) => it.adopt(bytes).map(Either::Host),
            Either::Cuda(it) => it.adopt(bytes).map(Either::Cuda),
        };
        self.wait(py, adopt).map(Allocation)
    }
}
