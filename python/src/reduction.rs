//! A reduction's operation, and the factor of a sum.

use elastic_buffer::float8::{F8E4M3, F8E5M2};
use elastic_buffer::half::{bf16, f16};
use elastic_buffer::{Bool, Call, DType, RawTensor, ReduceOp};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::invalid;
use crate::tensors::Raw;

const OPS: [(&str, ReduceOp); 8] = [
    ("sum", ReduceOp::Sum),
    ("min", ReduceOp::Min),
    ("max", ReduceOp::Max),
    ("avg", ReduceOp::Avg),
    ("prod", ReduceOp::Prod),
    ("bit-and", ReduceOp::BitAnd),
    ("bit-or", ReduceOp::BitOr),
    ("bit-xor", ReduceOp::BitXor),
];

/// An operation's name, and a factor: a borrowed tensor, a number or `None`.
pub type Arguments<'py> = (PyBackedStr, Option<Bound<'py, PyAny>>);

#[derive(Clone, Copy)]
enum Factor {
    At(RawTensor),
    /// A value that the type holds exactly.
    Integer(i128, DType),
    Float(f64, DType),
}

#[derive(Clone, Copy)]
pub struct Reduction {
    pub op: ReduceOp,
    factor: Option<Factor>,
}

impl Reduction {
    pub fn of((name, factor): Arguments<'_>, input: &Raw) -> PyResult<Self> {
        let Some(&(_, op)) = OPS.iter().find(|(its_name, _)| **its_name == *name) else {
            let names = OPS.map(|(name, _)| name).join(", ");
            return Err(invalid(format!("the op is {:?}: use one of {names}", &*name)));
        };
        let factor = factor.map(|factor| Factor::of(&factor, input.dtype)).transpose()?;
        Ok(Self { op, factor })
    }

    /// The call with the factor, if there is one.
    pub fn apply<B>(self, call: Call<'_, B>) -> Call<'_, B> {
        match self.factor {
            None => call,
            Some(Factor::At(tensor)) => call.factor_at(tensor),
            Some(Factor::Integer(value, dtype)) => match dtype {
                DType::Bool => call.factor(Bool(value as u8)),
                DType::I8 => call.factor(value as i8),
                DType::I16 => call.factor(value as i16),
                DType::I32 => call.factor(value as i32),
                DType::U8 => call.factor(value as u8),
                DType::U16 => call.factor(value as u16),
                DType::U32 => call.factor(value as u32),
                DType::U64 => call.factor(value as u64),
                _ => call.factor(value as i64),
            },
            Some(Factor::Float(value, dtype)) => match dtype {
                DType::F8E4M3 => call.factor(F8E4M3::from_f64(value)),
                DType::F8E5M2 => call.factor(F8E5M2::from_f64(value)),
                DType::F16 => call.factor(f16::from_f64(value)),
                DType::BF16 => call.factor(bf16::from_f64(value)),
                DType::F32 => call.factor(value as f32),
                _ => call.factor(value),
            },
        }
    }
}

impl Factor {
    fn of(given: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Self> {
        if let Ok(raw) = given.cast::<Raw>() {
            return Ok(Self::At(raw.get().tensor));
        }
        let (float, values): (f64, _) = (given.extract()?, 1i128 << (8 * dtype.size()));
        let range = match dtype {
            DType::Bool => 0..2,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => 0..values,
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => -values / 2..values / 2,
            _ => return Ok(Self::Float(float, dtype)),
        };
        // PyTorch's pre-multiplied sum has a float for every type.
        let integer = given.extract().ok().or((float.fract() == 0.0).then_some(float as i128));
        let fitting = integer.filter(|integer| range.contains(integer));
        fitting
            .map(|integer| Self::Integer(integer, dtype))
            .ok_or_else(|| invalid(format!("the factor {given} is not a value of {dtype}")))
    }
}
