//! Spares, and the copying of a peer's state to them.

use std::sync::Arc;

use elastic_buffer::{Cuda, Host, Place, Result, UniqueId};
use pyo3::prelude::*;

use crate::arguments::{Options, seconds};
use crate::buffer::{AnyBuffer, Buffer, Either, work};
use crate::error::OrRaise;
use crate::group::Group;
use crate::job::{RecoveredRow, recovered_row};
use crate::logging;
use crate::tensors::Raw;
use crate::waiting::Worker;

/// A place for Python: the job's group, the latest grid's groups, the other groups, the buffers,
/// and the recovery.
type PlaceRow = (Group, Option<[Group; 3]>, Vec<Group>, Vec<Buffer>, RecoveredRow);

#[pyclass(frozen)]
pub struct Spare(Arc<elastic_buffer::Spare>);

impl Spare {
    fn of(spare: elastic_buffer::Spare, rank: Option<usize>, timeout: f64) -> PyResult<Self> {
        let spare = rank.into_iter().fold(spare, elastic_buffer::Spare::rank);
        // SAFETY: PyTorch's graphs already require that their tensors outlive them, and the
        // package's docs require it of the buffer.
        let spare = unsafe { spare.allow_capture() };
        Ok(Self(Arc::new(spare.timeout(seconds("timeout", timeout)?))))
    }
}

/// Takes the oldest buffer with this name, on whichever back end it is.
fn take_buffer(place: &mut Place, name: Option<&str>) -> Result<AnyBuffer> {
    let on_host = place.take_buffer(name).map(Either::Host);
    on_host.or_else(|_| place.take_buffer(name).map(Either::Cuda))
}

#[pymethods]
impl Spare {
    #[new]
    fn new(id: Vec<u8>, rank: Option<usize>, timeout: f64) -> PyResult<Self> {
        Self::of(elastic_buffer::Spare::new(&UniqueId::from_bytes(&id).or_raise()?), rank, timeout)
    }

    #[staticmethod]
    fn from_env(rank: Option<usize>, timeout: f64) -> PyResult<Option<Self>> {
        let spare = elastic_buffer::Spare::from_env().or_raise()?;
        spare.map(|spare| Self::of(spare, rank, timeout)).transpose()
    }

    fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    /// Ctrl-C cancels the spare.
    fn join(&self, py: Python<'_>, gpu: Option<usize>) -> PyResult<PlaceRow> {
        let spare = self.0.clone();
        let promise = Worker::new()?.start(move || match gpu {
            None => spare.join(Host::new()),
            Some(index) => spare.join(Cuda::new(index)?),
        });
        let mut place = promise.wait_or_stop(py, || self.cancel())?.or_raise()?;
        logging::flush(py);
        let names = place.buffer_names();
        let take = |name: &Option<String>| {
            Buffer::of(take_buffer(&mut place, name.as_deref()).or_raise()?)
        };
        let buffers = names.iter().map(take).collect::<PyResult<_>>()?;
        let grid = place.take_grid().map(Group::of_grid);
        let groups = place.groups.into_iter().map(Group::of).collect();
        Ok((Group::of(place.group), grid, groups, buffers, recovered_row(place.recovered)))
    }
}

#[pymethods]
impl Buffer {
    /// Gives the source's `object` on a rank that has got its state, and `None` on the others.
    fn copy_state(
        &self,
        py: Python<'_>,
        mut tensors: Vec<Raw>,
        mut object: Vec<u8>,
        options: Options,
    ) -> PyResult<Option<Vec<u8>>> {
        self.wait_collective(
            py,
            work!(|it| {
                let mut is_target = false;
                it.copy_state(options.call(), |state| {
                    is_target = state.is_target();
                    tensors.iter_mut().try_for_each(|raw| state.tensor(&mut raw.tensor))?;
                    state.object(&mut object)
                })?;
                Ok(is_target.then_some(object))
            }),
        )
    }
}
