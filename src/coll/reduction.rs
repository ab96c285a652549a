//! The checks of a reduction's type, operation and factor.

use super::Collectives;
use crate::base::{DType, Error, ReduceOp, Result};
use crate::device::{Origin, TensorRef};
use crate::protocol::{OpDescriptor, abi};
use crate::runtime::{CallOptions, CheckedCall, Factor};

impl Collectives {
    /// Checks that the descriptor's type can be reduced by `op`, with the call's factor if it has
    /// one. It adds both to the descriptor, and returns the factor as kernels take it.
    pub(super) fn check_reduction(
        &self,
        descriptor: &mut OpDescriptor,
        op: ReduceOp,
        options: &CallOptions<'_>,
        call: CheckedCall<'_>,
    ) -> Result<abi::Factor> {
        let OpDescriptor { operation, dtype, .. } = *descriptor;
        let is_defined = match op {
            ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => !dtype.is_float(),
            ReduceOp::Avg => dtype != DType::Bool,
            _ => true,
        };
        if !is_defined {
            return Err(Error::invalid(format!("{operation} has no {op} of {dtype}")));
        }
        (descriptor.op, descriptor.has_factor) = (op, options.factor.is_some());
        let (bits, address, given) = match options.factor {
            None => return Ok(abi::Factor::default()),
            Some(Factor::Value(bits, dtype)) => (bits, 0, (1, dtype)),
            Some(Factor::At(tensor)) => {
                let borrowed = TensorRef::new(tensor, Origin::Unknown);
                self.runtime.check_tensor(&borrowed, call.capturing)?;
                (0, tensor.address, (tensor.len, tensor.dtype))
            }
        };
        if op != ReduceOp::Sum || dtype == DType::Bool {
            return Err(Error::invalid(format!(
                "a factor is for a sum of numbers, not for the {op} of {dtype}"
            )));
        }
        if given != (1, dtype) {
            let (len, other) = given;
            return Err(Error::invalid(format!("the factor must be 1 {dtype}, not {len} {other}")));
        }
        Ok(abi::Factor { bits, address, bytes: dtype.size() as u64 })
    }
}
