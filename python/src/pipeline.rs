//! Pipeline messages.

use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{Buffer, work};
use crate::receives::Source;
use crate::tensors::Raw;

#[pymethods]
impl Buffer {
    fn pp_send(&self, py: Python<'_>, send: Raw, to: usize, options: Options) -> PyResult<()> {
        self.run(py, work!(|it| it.pp_send(&send.tensor, to, options.call())))
    }

    /// With `length` it also takes a shorter message.
    fn pp_recv(
        &self,
        py: Python<'_>,
        mut recv: Raw,
        length: Option<Raw>,
        from: usize,
        options: Options,
    ) -> PyResult<()> {
        let work = work!(|it| match length {
            Some(mut length) => {
                it.pp_recv_up_to(&mut recv.tensor, &mut length.tensor, from, options.call())
            }
            None => it.pp_recv(&mut recv.tensor, from, options.call()),
        });
        self.run_receive(py, Source::Pipeline(from), options, work)
    }

    fn send_recv(
        &self,
        py: Python<'_>,
        send: Raw,
        to: usize,
        mut recv: Raw,
        from: usize,
        options: Options,
    ) -> PyResult<()> {
        let work =
            work!(|it| it.send_recv(&send.tensor, to, &mut recv.tensor, from, options.call()));
        self.run_receive(py, Source::Pipeline(from), options, work)
    }

    fn pp_clear_error(&self, py: Python<'_>, from: usize, options: Options) -> PyResult<()> {
        self.wait(py, work!(|it| it.pp_clear_error(from, options.call())))?;
        self.update_receives(|receives| receives.clear(Source::Pipeline(from)))
    }

    fn pp_set_config(
        &self,
        py: Python<'_>,
        max_tensor_bytes: usize,
        max_inflight: usize,
    ) -> PyResult<()> {
        self.wait_collective(py, work!(|it| it.pp_set_config(max_tensor_bytes, max_inflight)))
    }
}
