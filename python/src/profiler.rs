//! The profiler.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::buffer::{Buffer, on};
use crate::error::OrRaise;

#[pyclass(frozen)]
pub struct Profiler(elastic_buffer::Profiler);

#[pyclass]
pub struct Recording(Option<elastic_buffer::Recording>);

#[pyclass]
pub struct Annotation(Option<elastic_buffer::Annotation>);

#[pymethods]
impl Profiler {
    #[new]
    fn new(cupti: bool, hta_names: bool) -> Self {
        Self(elastic_buffer::Profiler::new().cupti(cupti).hta_names(hta_names))
    }

    fn record(&self, py: Python<'_>, buffer: &Buffer, path: PathBuf) -> PyResult<Recording> {
        let buffer = buffer.get()?;
        let recording = py.detach(|| on!(&*buffer, |buffer| self.0.record(buffer, path)));
        Ok(Recording(Some(recording.or_raise()?)))
    }

    fn annotate(&self, name: &str) -> Annotation {
        Annotation(Some(self.0.annotate(name)))
    }
}

#[pymethods]
impl Recording {
    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        self.0.take().map_or(Ok(()), |recording| py.detach(|| recording.finish()).or_raise())
    }
}

#[pymethods]
impl Annotation {
    fn end(&mut self) {
        self.0 = None;
    }
}
