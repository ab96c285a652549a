//! Converts a call's options and named choices from Python.

use std::fmt::Display;
use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;

use elastic_buffer::{Algorithm, Call};
use pyo3::prelude::*;

use crate::error::invalid;

/// The value in `all` that displays as `name`.
pub fn choose<T: Copy + Display>(what: &str, name: &str, all: &[T]) -> PyResult<T> {
    all.iter().copied().find(|one| one.to_string() == name).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(T::to_string)).join(", ");
        invalid(format!("the {what} is {name:?}: use one of {names}"))
    })
}

pub fn seconds(what: &str, value: f64) -> PyResult<Duration> {
    if value == f64::INFINITY {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(value)
        .map_err(|_| invalid(format!("the {what} is {value}, which is no number of seconds")))
}

/// A stream's handle, an SM budget, an algorithm, and whether to wait without a deadline and to
/// allow absent shards.
#[derive(Clone, Copy)]
pub struct Options(usize, Option<usize>, Algorithm, bool, bool);

impl FromPyObject<'_, '_> for Options {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        use Algorithm::*;
        let (stream, num_sms, name, no_deadline, allow_absent): (_, _, Option<String>, _, _) =
            object.extract()?;
        let all = [Auto, OneShotPull, OneShotPush, TwoShotPull, TwoShotPush];
        let algorithm = name.map_or(Ok(Auto), |name| choose("algorithm", &name, &all))?;
        Ok(Self(stream, num_sms, algorithm, no_deadline, allow_absent))
    }
}

impl Options {
    pub fn stream(self) -> usize {
        self.0
    }

    pub fn call<B>(self) -> Call<'static, B> {
        let Self(stream, num_sms, algorithm, no_deadline, allow_absent) = self;
        // SAFETY: the handle is PyTorch's current stream on the buffer's GPU, which PyTorch never
        // destroys.
        let call =
            unsafe { Call::on_raw(with_exposed_provenance_mut(stream)) }.algorithm(algorithm);
        let call = num_sms.map_or(call, |num_sms| call.num_sms(num_sms));
        let call = if allow_absent { call.allow_absent() } else { call };
        if no_deadline { call.no_deadline() } else { call }
    }
}
