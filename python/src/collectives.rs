//! The collectives without a root. Each tells the library its tensor's shape, on which the ranks
//! must agree.

use elastic_buffer::{Along, ReduceOp, RmsNorm};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::Options;
use crate::buffer::{Buffer, work};
use crate::error::invalid;
use crate::reduction::{Arguments, Reduction};
use crate::tensors::{Raw, TensorReader};

/// A dimension, and each rank's size along it if they differ.
type Split = (isize, Option<Vec<usize>>);

fn along<'a>((dim, sizes): &'a Split, shape: &'a [usize]) -> Along<'a> {
    sizes.iter().fold(Along::dim(*dim, shape), |along, sizes| along.uneven(sizes))
}

/// Whether the shards are stacked along a new dimension 0 of the whole, as `torch.distributed`
/// allows.
fn is_stacked(whole: &Raw, shard: &Raw, (dim, sizes): &Split) -> bool {
    *dim == 0 && sizes.is_none() && whole.is_stack_of(shard)
}

fn check_weight(weight: &[usize], input: &[usize]) -> PyResult<()> {
    match weight.split_last() {
        Some((row, outer)) if input.last() == Some(row) && outer.iter().all(|&n| n == 1) => Ok(()),
        _ => Err(invalid(format!(
            "the weight must be one row of the input, but their shapes are {weight:?} and {input:?}"
        ))),
    }
}

#[pymethods]
impl Buffer {
    fn barrier(&self, py: Python<'_>, options: Options) -> PyResult<()> {
        self.run_collective(py, work!(|it| it.barrier(options.call())))
    }

    /// Reduces in place if there is no `to`.
    fn all_reduce(
        &self,
        py: Python<'_>,
        from: Raw,
        to: Option<&Raw>,
        op: Arguments<'_>,
        options: Options,
    ) -> PyResult<()> {
        to.map_or(Ok(()), |to| to.check_shape("out", &from, None))?;
        let (reduction, mut to) = (Reduction::of(op, &from)?, to.unwrap_or(&from).tensor);
        self.run_collective(
            py,
            work!(|it| {
                let call = reduction.apply(options.call().shape(&from.shape));
                it.all_reduce(&from.tensor, &mut to, reduction.op, call)
            }),
        )
    }

    /// Borrows `tensor`, and returns its sum in a new one. As one call it takes less host time.
    fn sum_into_new<'py>(
        &self,
        reader: &TensorReader,
        tensor: &Bound<'py, PyAny>,
        dtypes: &Bound<'py, PyDict>,
        options: Options,
    ) -> PyResult<Bound<'py, PyAny>> {
        let from = reader.borrow(tensor, Some(dtypes), "the tensor", None)?;
        let (sum, Raw { tensor: mut to, .. }) = reader.empty_like(tensor, &from)?;
        self.run_collective(
            tensor.py(),
            work!(|it| {
                let call = options.call().shape(&from.shape);
                it.all_reduce(&from.tensor, &mut to, ReduceOp::Sum, call)
            }),
        )?;
        Ok(sum)
    }

    fn all_reduce_rms_norm(
        &self,
        py: Python<'_>,
        tensors: (Raw, Raw, Raw, Raw),
        epsilon: f32,
        options: Options,
    ) -> PyResult<()> {
        let (from, mut to, mut residual, weight) = tensors;
        to.check_shape("out", &from, None)?;
        residual.check_shape("residual", &from, None)?;
        check_weight(&weight.shape, &from.shape)?;
        self.run_collective(
            py,
            work!(|it| {
                let norm = RmsNorm::new(&mut residual.tensor, &weight.tensor, epsilon);
                let call = options.call().shape(&from.shape);
                it.all_reduce_rms_norm(&from.tensor, &mut to.tensor, norm, call)
            }),
        )
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        split: Split,
        options: Options,
    ) -> PyResult<()> {
        if !is_stacked(&to, &from, &split) {
            to.check_shape("out", &from, Some(split.0))?;
        }
        self.run_collective(
            py,
            work!(|it| {
                it.all_gather(
                    &from.tensor,
                    &mut to.tensor,
                    along(&split, &from.shape),
                    options.call(),
                )
            }),
        )
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        op: Arguments<'_>,
        split: Split,
        options: Options,
    ) -> PyResult<()> {
        if !is_stacked(&from, &to, &split) {
            to.check_shape("out", &from, Some(split.0))?;
        }
        let reduction = Reduction::of(op, &from)?;
        self.run_collective(
            py,
            work!(|it| {
                let (along, call) = (along(&split, &from.shape), reduction.apply(options.call()));
                it.reduce_scatter(&from.tensor, &mut to.tensor, reduction.op, along, call)
            }),
        )
    }

    /// With `lens` the ranks' numbers of rows may differ, so only a row's shape must agree.
    fn all_to_all(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        lens: Option<[Vec<usize>; 2]>,
        options: Options,
    ) -> PyResult<()> {
        to.check_shape("out", &from, Some(0))?;
        let Raw { tensor: from, shape, .. } = from;
        self.run_collective(
            py,
            work!(|it| match &lens {
                Some([sent, got]) => {
                    let call = options.call().shape(&shape[1..]);
                    it.all_to_all_uneven(&from, sent, &mut to.tensor, got, call)
                }
                None => it.all_to_all(&from, &mut to.tensor, options.call().shape(&shape)),
            }),
        )
    }
}
