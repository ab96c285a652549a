//! The buffer's messages of any size to any rank, alone and in batches.

use std::fmt;

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::Result;
use crate::device::{Backend, Erased, Tensor, TensorMut};
use crate::memory::Direction;
use crate::p2p::{Few, Message};

/// Sends and receives for [`ElasticBuffer::send_recv_batch`], like those of an NCCL group.
///
/// Messages with the same peer and direction keep the order in which they were added.
#[must_use]
pub struct Batch<'t, B>(Few<Message<Erased<'t, B>>>);

impl<'t, B> Batch<'t, B> {
    /// A batch with no messages.
    pub fn new() -> Self {
        Self(Few::new())
    }

    /// Adds a [`send`](ElasticBuffer::send).
    pub fn send(&mut self, tensor: &'t (impl Tensor<B> + ?Sized), to: usize) -> &mut Self {
        self.0.push(Message { direction: Direction::Send, peer: to, tensor: tensor.erase() });
        self
    }

    /// Adds a [`recv`](ElasticBuffer::recv).
    pub fn recv(&mut self, tensor: &'t mut (impl TensorMut<B> + ?Sized), from: usize) -> &mut Self {
        self.0.push(Message { direction: Direction::Recv, peer: from, tensor: tensor.erase_mut() });
        self
    }
}

impl<B> Default for Batch<'_, B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> fmt::Debug for Batch<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|it| (it.direction, it.peer))).finish()
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// Sends a tensor's bytes, however many, to any rank, this one included. The buffer needs
    /// [`Builder::messages`](crate::Builder::messages).
    ///
    /// Messages to one rank arrive in order, independently of [`pp_send`](Self::pp_send)'s. The
    /// send ends once the rest of its bytes fit in the pair's window, so a large one waits for its
    /// receive. Where two ranks might wait for each other, use
    /// [`send_recv_batch`](Self::send_recv_batch).
    ///
    /// A recovery drops the messages that were not received. If it has, the next send to that rank
    /// is refused with [`MessagesOutOfStep`](crate::ErrorKind::MessagesOutOfStep), unless the
    /// caller has asked where to resume with [`completed`](Self::completed), or has chosen to
    /// [discard](crate::Recovery::discard_messages) them.
    pub fn send<'a>(
        &self,
        tensor: &(impl Tensor<B> + ?Sized),
        to: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensor = tensor.borrow_raw(call.cudarc());
        let message = Message { direction: Direction::Send, peer: to, tensor };
        self.report(self.epoch_state()?.windows.run("send", &[message], &call.options))
    }

    /// Receives the next message that a rank has [sent](Self::send). It must have exactly as many
    /// bytes as the tensor. Otherwise the epoch ends with
    /// [`CallMismatch`](crate::ErrorKind::CallMismatch).
    pub fn recv<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensor = tensor.borrow_raw_mut(call.cudarc());
        let message = Message { direction: Direction::Recv, peer: from, tensor };
        self.report(self.epoch_state()?.windows.run("recv", &[message], &call.options))
    }

    /// Runs sends and receives together, so that no order among them can deadlock. The peers may
    /// match them in batches of their own, or one by one.
    ///
    /// A raw tensor that is received into must not overlap one that is sent. Where two receives
    /// overlap, each byte is of either message.
    ///
    /// If it fails, all of its receives are poisoned, and none of its messages counts as
    /// [`completed`](Self::completed).
    ///
    /// A batch of more than 184 messages runs as several, each with the next few messages of every
    /// peer and direction. The peers must then match them in that order, as a batch of theirs does.
    pub fn send_recv_batch<'a>(
        &self,
        batch: Batch<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let borrow = |Message { direction, peer, tensor }| Message {
            direction,
            peer,
            tensor: Erased::borrow_raw(tensor, call.cudarc()),
        };
        let messages: Few<_> = batch.0.into_iter().map(borrow).collect();
        self.report(self.epoch_state()?.windows.run("send_recv_batch", &messages, &call.options))
    }
}
