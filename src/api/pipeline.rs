//! The buffer's pipeline calls.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{DType, Element, ProcessLocal, Result};
use crate::comm::EpochState;
use crate::device::{Backend, Read, Tensor, TensorMut, TensorRef, Write};
use crate::memory::Direction;
use crate::p2p::{HeldSlot, Receive};
use crate::runtime::CallOptions;

impl<B: Backend> ElasticBuffer<B> {
    /// Sends a tensor's bytes to a pipeline peer. Messages to one peer arrive in order.
    ///
    /// It waits for the receiver only while `max_inflight_tensors` messages are in flight. Once it
    /// has run on the stream, the tensor may be overwritten.
    pub fn pp_send<'a>(
        &self,
        tensor: &(impl Tensor<B> + ?Sized),
        to: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.report(self.epoch_state()?.p2p.send_recv(
            Some((tensor.borrow_raw(call.cudarc()), to)),
            None,
            &call.options,
        ))
    }

    /// Receives the next message from a pipeline peer. The message must have exactly as many bytes
    /// as the tensor.
    ///
    /// Otherwise the error is [`SizeMismatch`](crate::ErrorKind::SizeMismatch). The message stays
    /// queued, and receives from that peer are skipped until
    /// [`pp_clear_error`](Self::pp_clear_error). Other channels carry on.
    pub fn pp_recv<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let recv = Receive { into: tensor.borrow_raw_mut(call.cudarc()), from, length: None };
        self.report(self.epoch_state()?.p2p.send_recv(None, Some(recv), &call.options))
    }

    /// A [`pp_recv`](Self::pp_recv) that also takes a shorter message. `bytes`, one `u64` or `i64`,
    /// gets the message's length in bytes, or 0 if the queued receive fails or is skipped.
    pub fn pp_recv_up_to<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        bytes: &mut (impl TensorMut<B> + ?Sized),
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let recv = Receive {
            into: tensor.borrow_raw_mut(call.cudarc()),
            from,
            length: Some(bytes.borrow_raw_mut(call.cudarc())),
        };
        self.report(self.epoch_state()?.p2p.send_recv(None, Some(recv), &call.options))
    }

    /// A [`pp_send`](Self::pp_send) and a [`pp_recv`](Self::pp_recv), in whichever order they
    /// become possible. Use it where either order of the two could deadlock.
    ///
    /// A receive of the wrong size does not hold back the send: [`completed`](Self::completed)
    /// tells whether the send completed.
    pub fn send_recv<'a>(
        &self,
        send: &(impl Tensor<B> + ?Sized),
        to: usize,
        recv: &mut (impl TensorMut<B> + ?Sized),
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let recv = Receive { into: recv.borrow_raw_mut(call.cudarc()), from, length: None };
        self.report(self.epoch_state()?.p2p.send_recv(
            Some((send.borrow_raw(call.cudarc()), to)),
            Some(recv),
            &call.options,
        ))
    }

    /// Lets receives from a peer run again after one of the wrong size, and waits for the stream.
    /// It involves no other rank.
    ///
    /// If a dictionary was received after the failed receive, its tensors were skipped. This call
    /// then returns the error again and ends the epoch. After [`recover`](Self::recover), both the
    /// message and the dictionary are delivered again.
    pub fn pp_clear_error<'a>(&self, from: usize, call: impl Into<Call<'a, B>>) -> Result<()> {
        self.report(self.epoch_state()?.messages.clear_error(from, &call.into().options))
    }

    /// Changes the size and the number of the pipeline's slots, within the bytes that it was built
    /// with. To get more bytes, use [`change`](Self::change).
    ///
    /// This is collective, and waits for queued pipeline calls. It is refused on all ranks, with
    /// nothing changed, if a message is undelivered or the slots do not fit. No graph with pipeline
    /// calls may be queued or running. Graphs stay valid afterwards if their messages still fit,
    /// except for graphs that use named slots.
    pub fn pp_set_config(
        &self,
        max_tensor_bytes: usize,
        max_inflight_tensors: usize,
    ) -> Result<()> {
        self.report(self.epoch_state()?.set_pipeline_config(max_tensor_bytes, max_inflight_tensors))
    }

    /// Blocks the stream until [named slot](crate::Pipeline::named_slots) `slot` at rank `to` is
    /// free, and returns its first `len` elements to be filled in place.
    ///
    /// Each named slot is a channel of its own, with room for one message at a fixed address.
    pub fn pp_acquire<'a, T: Element>(
        &self,
        slot: usize,
        len: usize,
        to: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<SendSlot<'_, T, B>> {
        let held = self.hold_slot(
            (Direction::Send, to, slot),
            (len, T::DTYPE),
            None,
            &call.into().options,
        )?;
        Ok(SendSlot(held, PhantomData))
    }

    /// Blocks the stream until rank `from` has committed `len` elements to named slot `slot`, and
    /// returns them to be read in place. A message of another size is an error, as in
    /// [`pp_recv`](Self::pp_recv).
    pub fn pp_wait<'a, T: Element>(
        &self,
        slot: usize,
        len: usize,
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<RecvSlot<'_, T, B>> {
        let held = self.hold_slot(
            (Direction::Recv, from, slot),
            (len, T::DTYPE),
            None,
            &call.into().options,
        )?;
        Ok(RecvSlot(held, PhantomData))
    }

    /// A [`pp_wait`](Self::pp_wait) that also takes a shorter message, and reports its length as
    /// [`pp_recv_up_to`](Self::pp_recv_up_to) does.
    pub fn pp_wait_up_to<'a, T: Element>(
        &self,
        slot: usize,
        len: usize,
        bytes: &mut (impl TensorMut<B> + ?Sized),
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<RecvSlot<'_, T, B>> {
        let call = call.into();
        let length = Some(bytes.borrow_raw_mut(call.cudarc()));
        let held =
            self.hold_slot((Direction::Recv, from, slot), (len, T::DTYPE), length, &call.options)?;
        Ok(RecvSlot(held, PhantomData))
    }

    fn hold_slot(
        &self,
        which: (Direction, usize, usize),
        shape: (usize, DType),
        length: Option<TensorRef<'_>>,
        options: &CallOptions<'_>,
    ) -> Result<ProcessLocal<Held>> {
        // `close` tells calls from held slots by their references, so each has its own.
        let for_call = self.epoch_state()?;
        let epoch = for_call.clone();
        let slot = self.report(for_call.p2p.hold_slot(which, shape, length, options))?;
        Ok(ProcessLocal::new(Held { slot, epoch }))
    }
}

/// A named slot that the caller is working in. It counts as a running call, so it holds the epoch
/// too.
struct Held {
    slot: HeldSlot,
    epoch: Arc<EpochState>,
}

/// A named slot, to be filled and committed. Dropping it sends nothing.
///
/// On a mapped route this is the receiver's memory.
#[must_use = "nothing is sent until the slot is committed"]
pub struct SendSlot<'b, T, B>(ProcessLocal<Held>, PhantomData<(&'b ElasticBuffer<B>, T)>);

/// A message in a named slot, to be read and released. Dropping it leaves the message there.
#[must_use = "the sender cannot use the slot again until it is released"]
pub struct RecvSlot<'b, T, B>(ProcessLocal<Held>, PhantomData<(&'b ElasticBuffer<B>, T)>);

/// Commits or releases a held slot.
fn pass_on<B>(held: ProcessLocal<Held>, call: Call<'_, B>) -> Result<()> {
    let rank = held.epoch.runtime.rank();
    let outcome = held.into_inner().and_then(|Held { slot, epoch }| {
        slot.pass_on(&call.options).map_err(|error| epoch.runtime.membership.control.report(error))
    });
    outcome.map_err(|error| error.on(rank))
}

fn borrow_raw(held: &Held) -> TensorRef<'_> {
    held.epoch.runtime.memory.persistent.borrow_raw(held.slot.tensor)
}

impl<T: Element, B: Backend> SendSlot<'_, T, B> {
    /// Where the caller's kernels write the message, in stream order before the commit.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0.slot.tensor.address as usize)
    }

    /// Hands the message to the receiver, in stream order.
    pub fn commit<'a>(self, call: impl Into<Call<'a, B>>) -> Result<()> {
        pass_on(self.0, call.into())
    }
}

impl<T: Element, B: Backend> RecvSlot<'_, T, B> {
    /// Where the caller's kernels read the message, in stream order before the release.
    pub fn as_ptr(&self) -> *const T {
        std::ptr::with_exposed_provenance(self.0.slot.tensor.address as usize)
    }

    /// Hands the slot back to the sender, in stream order.
    pub fn release<'a>(self, call: impl Into<Call<'a, B>>) -> Result<()> {
        pass_on(self.0, call.into())
    }
}

impl<T, B> Read<B> for SendSlot<'_, T, B> {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        borrow_raw(&self.0)
    }
}

impl<T, B> Write<B> for SendSlot<'_, T, B> {
    fn borrow_raw_mut<'a>(&'a mut self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        borrow_raw(&self.0)
    }
}

impl<T, B> Read<B> for RecvSlot<'_, T, B> {
    fn borrow_raw<'a>(&'a self, _: Option<&'a CudaStream>) -> TensorRef<'a> {
        borrow_raw(&self.0)
    }
}

impl<T, B> fmt::Debug for SendSlot<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendSlot").field(&self.0.slot.tensor).finish()
    }
}

impl<T, B> fmt::Debug for RecvSlot<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvSlot").field(&self.0.slot.tensor).finish()
    }
}
