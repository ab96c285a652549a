//! Errors, as the exceptions of `elastic_buffer.errors`.

use pyo3::prelude::*;

fn exception(kind: serde_json::Value, rank: Option<usize>, message: String) -> PyErr {
    Python::attach(|py| {
        let arguments = (message, kind.to_string(), rank);
        let made = py.import("elastic_buffer.errors")?.call_method1("_from_native", arguments);
        made.map(PyErr::from_value)
    })
    .unwrap_or_else(|error| error)
}

pub fn invalid(reason: String) -> PyErr {
    exception("InvalidArgument".into(), None, reason)
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for elastic_buffer::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let kind = serde_json::to_value(error.kind()).unwrap_or_default();
            exception(kind, error.rank(), error.to_string())
        })
    }
}
