//! Tensors, streams and named choices, as Python gives them.

use std::fmt::Display;
use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;

use elastic_buffer::{Algorithm, Call, DType, RawTensor, ReduceOp};
use pyo3::prelude::*;

use crate::error::invalid;

/// By code, with PyTorch's names.
const DTYPES: [(&str, DType); 15] = [
    ("float16", DType::F16),
    ("bfloat16", DType::BF16),
    ("float32", DType::F32),
    ("float64", DType::F64),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
    ("float8_e4m3fn", DType::F8E4M3),
    ("float8_e5m2", DType::F8E5M2),
    ("bool", DType::Bool),
];

#[pyfunction]
pub fn dtypes() -> Vec<&'static str> {
    DTYPES.iter().map(|(name, _)| *name).collect()
}

/// Address, length, the type's code, and whether it is symmetric.
pub struct Raw(pub RawTensor);

impl FromPyObject<'_, '_> for Raw {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (address, len, code, symmetric): (usize, usize, usize, bool) = object.extract()?;
        let (_, dtype) = DTYPES.get(code).ok_or_else(|| invalid(format!("{code} is no type")))?;
        // SAFETY: the package keeps the tensor until the call returns, and PyTorch's allocator then
        // keeps its memory in the order of the stream.
        let tensor = unsafe { RawTensor::new(with_exposed_provenance_mut(address), len, *dtype) };
        Ok(Self(if symmetric { tensor.symmetric() } else { tensor }))
    }
}

/// One of some values, by the name that it displays.
pub fn choose<T: Copy + Display>(what: &str, name: &str, all: &[T]) -> PyResult<T> {
    all.iter().copied().find(|one| one.to_string() == name).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(T::to_string)).join(", ");
        invalid(format!("the {what} is {name:?}: use one of {names}"))
    })
}

pub fn reduce_op(name: &str) -> PyResult<ReduceOp> {
    choose("op", name, &[ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max, ReduceOp::Avg])
}

pub fn seconds(what: &str, value: f64) -> PyResult<Duration> {
    if value == f64::INFINITY {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(value)
        .map_err(|_| invalid(format!("the {what} is {value}, which is no number of seconds")))
}

/// A stream's handle, an SM budget, an algorithm, and whether to wait without a deadline.
#[derive(Clone, Copy)]
pub struct Options(usize, Option<usize>, Algorithm, bool);

impl FromPyObject<'_, '_> for Options {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        use Algorithm::*;
        let (stream, num_sms, name, endless): (_, _, Option<String>, _) = object.extract()?;
        let all = [Auto, OneShotPull, OneShotPush, TwoShotPull, TwoShotPush];
        let algorithm = name.map_or(Ok(Auto), |name| choose("algorithm", &name, &all))?;
        Ok(Self(stream, num_sms, algorithm, endless))
    }
}

impl Options {
    pub fn call<B>(self) -> Call<'static, B> {
        let Self(stream, num_sms, algorithm, endless) = self;
        // SAFETY: it is PyTorch's current stream on the buffer's GPU, which it never destroys.
        let call =
            unsafe { Call::on_raw(with_exposed_provenance_mut(stream)) }.algorithm(algorithm);
        let call = num_sms.map_or(call, |num_sms| call.num_sms(num_sms));
        if endless { call.no_deadline() } else { call }
    }
}
