//! All-gathers by the copy engines.

use std::sync::{Arc, Mutex};

use elastic_buffer::RawTensor;
use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{Buffer, work};
use crate::tensors::Raw;
use crate::waiting::lock;

/// The sessions on a symmetric tensor, which the package keeps for as long as this.
#[pyclass(frozen)]
pub struct GatherArea(Arc<Mutex<elastic_buffer::GatherArea<RawTensor>>>);

#[pymethods]
impl GatherArea {
    #[new]
    fn new(memory: Raw) -> Self {
        Self(Arc::new(Mutex::new(elastic_buffer::GatherArea::new(memory.tensor))))
    }
}

#[pymethods]
impl Buffer {
    fn begin_session(&self, py: Python<'_>, area: &GatherArea, options: Options) -> PyResult<()> {
        let area = area.0.clone();
        self.run_collective(py, work!(|it| it.begin_session(&mut lock(&area), options.call())))
    }

    /// Begins the all-gather of a range, or with `waits` awaits it.
    fn gather_range(
        &self,
        py: Python<'_>,
        area: &GatherArea,
        span: (usize, usize),
        waits: bool,
        options: Options,
    ) -> PyResult<()> {
        let (area, (start, end)) = (area.0.clone(), span);
        self.run_collective(
            py,
            work!(|it| match waits {
                true => it.all_gather_wait(&mut lock(&area), start..end, options.call()),
                false => it.all_gather_begin(&mut lock(&area), start..end, options.call()),
            }),
        )
    }
}
