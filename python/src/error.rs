//! Errors, as the exceptions of `elastic_buffer.errors`.

use elastic_buffer::Error;
use pyo3::prelude::*;

/// Flushes the log, and then builds an exception by calling `make` on `elastic_buffer.errors`.
fn from_module(make: impl FnOnce(Bound<'_, PyModule>) -> PyResult<Bound<'_, PyAny>>) -> PyErr {
    Python::attach(|py| {
        crate::logging::flush(py);
        make(py.import("elastic_buffer.errors")?).map(PyErr::from_value)
    })
    .unwrap_or_else(|error| error)
}

pub fn exception(error: &Error) -> PyErr {
    let kind = serde_json::to_value(error.kind()).unwrap_or_default();
    let peer = kind.as_object().and_then(|kind| kind.values().next()?.get("peer")?.as_u64());
    let job_ranks = [error.rank(), peer.map(|peer| peer as usize)].map(|it| error.job_rank(it?));
    let arguments =
        (error.to_string(), kind.to_string(), error.rank(), error.buffer_name(), job_ranks);
    from_module(|errors| errors.call_method1("_from_native", arguments))
}

/// An exception of the named class, for an error that this module has found itself.
pub fn of_class(class: &str, reason: String) -> PyErr {
    from_module(|errors| errors.call_method1(class, (reason,)))
}

pub fn invalid(reason: String) -> PyErr {
    of_class("InvalidArgumentError", reason)
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for elastic_buffer::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error))
    }
}

/// Marks the library's error from a collective call, which every rank gets. The package refuses the
/// call on the other ranks after any exception without this mark.
pub fn on_all_ranks<T>(py: Python<'_>, outcome: PyResult<T>) -> PyResult<T> {
    outcome.inspect_err(|error| {
        let value = error.value(py);
        if value.getattr("rank").is_ok_and(|rank| !rank.is_none()) {
            // Without the mark the call is refused once more, which is safe.
            let _ = value.setattr("_needs_no_refusal", true);
        }
    })
}
