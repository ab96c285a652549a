//! The collectives that have a root. A tensor that only the root needs is `None` elsewhere.

use elastic_buffer::RawTensor;
use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{Buffer, work};
use crate::error::OrRaise;
use crate::reduction::{Arguments, Reduction};
use crate::tensors::Raw;

/// The tensor that has every rank's part if this is the root, and else an empty one.
fn whole_or_empty(name: &str, whole: Option<&Raw>, part: &Raw) -> PyResult<RawTensor> {
    let Some(whole) = whole else { return part.tensor.slice(0..0).or_raise() };
    if !whole.is_stack_of(part) {
        whole.check_shape(name, part, Some(0))?;
    }
    Ok(whole.tensor)
}

#[pymethods]
impl Buffer {
    /// Works in place if there is no `to`.
    fn broadcast(
        &self,
        py: Python<'_>,
        from: Raw,
        to: Option<&Raw>,
        root: usize,
        options: Options,
    ) -> PyResult<()> {
        to.map_or(Ok(()), |to| to.check_shape("out", &from, None))?;
        let (Raw { mut tensor, shape, .. }, to) = (from, to.map(|to| to.tensor));
        self.run_collective(
            py,
            work!(|it| {
                let call = options.call().shape(&shape);
                match to {
                    Some(mut to) => it.broadcast_into(&tensor, &mut to, root, call),
                    None => it.broadcast(&mut tensor, root, call),
                }
            }),
        )
    }

    /// Works in place if there is no `to`.
    fn reduce(
        &self,
        py: Python<'_>,
        from: Raw,
        to: Option<&Raw>,
        op: Arguments<'_>,
        root: usize,
        options: Options,
    ) -> PyResult<()> {
        to.map_or(Ok(()), |to| to.check_shape("out", &from, None))?;
        let (reduction, to) = (Reduction::of(op, &from)?, to.map(|to| to.tensor));
        let Raw { mut tensor, shape, .. } = from;
        self.run_collective(
            py,
            work!(|it| {
                let call = reduction.apply(options.call().shape(&shape));
                match to {
                    Some(mut to) => it.reduce_into(&tensor, &mut to, reduction.op, root, call),
                    None => it.reduce(&mut tensor, reduction.op, root, call),
                }
            }),
        )
    }

    fn gather(
        &self,
        py: Python<'_>,
        from: Raw,
        to: Option<&Raw>,
        root: usize,
        options: Options,
    ) -> PyResult<()> {
        let mut to = whole_or_empty("out", to, &from)?;
        self.run_collective(
            py,
            work!(|it| it.gather(&from.tensor, &mut to, root, options.call().shape(&from.shape))),
        )
    }

    fn scatter(
        &self,
        py: Python<'_>,
        from: Option<&Raw>,
        mut to: Raw,
        root: usize,
        options: Options,
    ) -> PyResult<()> {
        let from = whole_or_empty("the tensor", from, &to)?;
        self.run_collective(
            py,
            work!(|it| it.scatter(&from, &mut to.tensor, root, options.call().shape(&to.shape))),
        )
    }
}
