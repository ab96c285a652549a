//! A tensor and an object that all ranks of a buffer have alike, and that a spare gets from a peer.

use elastic_buffer::{DType, ErrorKind};

use super::traffic::{Checker, download};
use crate::harness::buffer::Buffer;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::Result;
use crate::reference::data::random_bytes;
use crate::stress::grid::Axis;

pub(super) struct CopiedState<'a> {
    device: &'a dyn TestDevice,
    buffer: &'a Buffer<'a>,
    tensor: Span,
    object: Vec<u8>,
    /// Differs between all buffers of the job.
    seed: u64,
}

const OBJECT_BYTES: usize = 100;

impl<'a> CopiedState<'a> {
    /// The state of the axis's group with this number. A spare's begins as poison.
    pub fn new(
        device: &'a dyn TestDevice,
        buffer: &'a Buffer<'a>,
        tensor: Span,
        (axis, number): (Axis, usize),
        is_spare: bool,
    ) -> Result<Self> {
        let seed = (number << 1 | axis as usize) as u64;
        let mut state = Self { device, buffer, tensor, object: Vec::new(), seed };
        if is_spare { device.fill(tensor, None) } else { state.load() }.map(|()| state)
    }

    fn load(&mut self) -> Result<()> {
        self.object = random_bytes(!self.seed, OBJECT_BYTES);
        self.device.upload(self.tensor, &random_bytes(self.seed, self.tensor.bytes))
    }

    /// Copies the state to the buffer's new ranks. If all are new, they load it again.
    pub fn copy(&mut self) -> Result<()> {
        let (tensor, object) = (&mut self.tensor.tensor(DType::U8), &mut self.object);
        let copied = with_backend!(self.buffer, |buffer, call| buffer
            .copy_state(call, |state| state.tensor(tensor).and_then(|()| state.object(object))));
        match copied {
            Err(error) if *error.kind() == ErrorKind::NoState => {
                self.load()?;
                Ok(with_backend!(self.buffer, |buffer, _| buffer.mark_state_loaded())?)
            }
            copied => Ok(copied?),
        }
    }

    pub fn check(&self, checker: &mut Checker) -> Result<()> {
        let actual = [download(self.buffer, self.tensor)?, self.object.clone()].concat();
        let expected =
            [random_bytes(self.seed, self.tensor.bytes), random_bytes(!self.seed, OBJECT_BYTES)];
        checker.check("copy_state", actual, &expected.concat(), || "after a recovery".into())
    }
}
