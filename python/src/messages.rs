//! Messages to any peer.

use elastic_buffer::{Batch, Channel};
use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{Buffer, on, work};
use crate::error::OrRaise;
use crate::receives::Source;
use crate::tensors::Raw;

#[pymethods]
impl Buffer {
    fn send(&self, py: Python<'_>, send: Raw, to: usize, options: Options) -> PyResult<()> {
        self.run(py, work!(|it| it.send(&send.tensor, to, options.call())))
    }

    fn recv(&self, py: Python<'_>, mut recv: Raw, from: usize, options: Options) -> PyResult<()> {
        let work = work!(|it| it.recv(&mut recv.tensor, from, options.call()));
        self.run_receive(py, Source::Window(from), options, work)
    }

    /// Each message is a tensor and its peer.
    fn send_recv_batch(
        &self,
        py: Python<'_>,
        sends: Vec<(Raw, usize)>,
        mut recvs: Vec<(Raw, usize)>,
        options: Options,
    ) -> PyResult<()> {
        self.run(
            py,
            work!(|it| {
                let mut batch = Batch::new();
                for (raw, to) in &sends {
                    batch.send(&raw.tensor, *to);
                }
                for (raw, from) in &mut recvs {
                    batch.recv(&mut raw.tensor, *from);
                }
                it.send_recv_batch(batch, options.call())
            }),
        )
    }

    /// How many messages to and from `peer` have completed.
    fn completed_messages(&self, peer: usize) -> PyResult<(u64, u64)> {
        let inner = self.get()?;
        let completed = |channel| on!(&*inner, |it| it.completed(channel)).or_raise();
        Ok((completed(Channel::WindowTo(peer))?, completed(Channel::WindowFrom(peer))?))
    }
}
