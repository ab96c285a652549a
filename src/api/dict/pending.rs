//! The handle of an async dictionary call.

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};
use std::fmt;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;

use super::source::Gather;
use crate::api::buffer::ElasticBuffer;
use crate::base::{Error, ErrorKind, Process, Result, sanitizer};
use crate::comm::EpochState;
use crate::device::{Backend, Stream};
use crate::message::{Dict, Header, Incoming, Limits, Value};
use crate::runtime::CallOptions;

/// The state that an async call's worker shares with its `Pending` handle.
pub(crate) struct Completion<B> {
    pub state: Mutex<CompletionState<B>>,
    pub changed: Condvar,
}

pub(crate) struct CompletionState<B> {
    /// The header of a dictionary that is being received, once it has arrived.
    pub header: Option<Arc<[u8]>>,
    /// On a sender, the dictionary, which keeps its tensors alive.
    pub sent: Option<Dict<B>>,
    /// On a receiver, the tensors, once the call has ended.
    pub received: Option<Incoming>,
    /// `None` until the call has ended.
    pub outcome: Option<Result<()>>,
}

impl<B> Completion<B> {
    pub fn new(sent: Option<Dict<B>>) -> Self {
        let state = CompletionState { header: None, sent, received: None, outcome: None };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn update(&self, change: impl FnOnce(&mut CompletionState<B>)) {
        sanitizer::release(self);
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// Waits until `ready` holds or the call has ended. It needs no deadline, since each of the
    /// worker's waits has one, unless the caller opted out.
    fn wait_for(
        &self,
        ready: impl Fn(&CompletionState<B>) -> bool,
    ) -> MutexGuard<'_, CompletionState<B>> {
        let waiting = |state: &mut CompletionState<B>| state.outcome.is_none() && !ready(state);
        let state = self.changed.wait_while(self.state.lock(), waiting);
        sanitizer::acquire(self);
        state
    }
}

/// The handle of an async call that sends or receives a dictionary.
///
/// If the handle is dropped the call still completes, and its tensors are freed by a later call on
/// the buffer. Only the [gathering](super::Source::gather_over) of slices needs the handle.
#[must_use = "an error shows only in the handle, or in the buffer's status"]
pub struct Pending<'g, B> {
    pub(super) completion: Arc<Completion<B>>,
    pub(super) epoch: Weak<EpochState>,
    pub(super) limits: Limits,
    pub(super) gather: Gather<'g, B>,
    pub(super) alloc_stream: Option<Arc<CudaStream>>,
    /// The entries without tensors, once they have been asked for.
    pub(super) plain_entries: Option<Dict<B>>,
    pub(super) result: Option<Result<Dict<B>>>,
    pub(super) process: Process,
}

impl<B: Backend> Pending<'_, B> {
    /// Whether the transfer has ended, with or without an error. If so, [`wait`](Self::wait) does
    /// not wait for the transfer's peer, though it may still gather slices.
    pub fn is_done(&self) -> bool {
        !self.process.is_current() || self.completion.state.lock().outcome.is_some()
    }

    /// Waits, and returns the dictionary that was sent or received. Later calls return the same at
    /// once.
    ///
    /// Its tensors are complete, and can be used on any stream. Gathered tensors are the exception:
    /// they are complete in the order of the stream that the receive was given.
    pub fn wait(&mut self) -> Result<&Dict<B>> {
        self.process.check()?;
        let result = self.result.take().unwrap_or_else(|| self.finish());
        self.result.insert(result).as_ref().map_err(Error::clone)
    }

    /// A [`wait`](Self::wait) that returns the dictionary by value.
    pub fn into_dict(mut self) -> Result<Dict<B>> {
        self.process.check()?;
        self.result.take().unwrap_or_else(|| self.finish())
    }

    /// A key's value. A received value without a tensor is returned as soon as it has arrived. For
    /// any other, this first [waits](Self::wait) for the whole dictionary.
    pub fn get(&mut self, key: &str) -> Result<Option<&Value<B>>> {
        self.process.check()?;
        if self.plain_entries.is_none() && self.result.is_none() {
            let state =
                self.completion.wait_for(|state| state.header.is_some() || state.sent.is_some());
            let read = |bytes| Header::check(bytes, self.limits)?.build([]);
            self.plain_entries = state.header.as_deref().map(read).transpose()?;
        }
        if self.result.is_none()
            && self
                .plain_entries
                .as_ref()
                .is_some_and(|plain_entries| plain_entries.get(key).is_some())
        {
            return Ok(self
                .plain_entries
                .as_ref()
                .and_then(|plain_entries| plain_entries.get(key)));
        }
        self.wait().map(|dict| dict.get(key))
    }

    fn finish(&self) -> Result<Dict<B>> {
        self.await_dict().inspect_err(|error| {
            let group = self.gather.group.and_then(|group| group.epoch_state().ok());
            for epoch in self.epoch.upgrade().into_iter().chain(group) {
                epoch.runtime.membership.control.report(error.clone());
            }
        })
    }

    fn await_dict(&self) -> Result<Dict<B>> {
        let mut state = self.completion.wait_for(|_| false);
        let (sent, received, outcome) =
            (state.sent.take(), state.received.take(), state.outcome.clone());
        drop(state);
        outcome.transpose()?;
        let Some(mut received) = received else { return Ok(sent.unwrap_or_default()) };
        if received.has_slices() {
            let group = self.gather.group.map(ElasticBuffer::epoch_state).transpose()?;
            // The receiver's own epoch may be over.
            let epoch = self.epoch.upgrade().or(group.clone()).ok_or(ErrorKind::Aborted)?;
            let runtime = &*epoch.runtime;
            let group = group.as_deref().map(|group| &*group.collectives);
            let device = &group.map_or(runtime, |group| &group.runtime).memory.device;
            let stream =
                self.alloc_stream.as_deref().map_or_else(|| device.own_stream(), Stream::of);
            runtime.refuse_capture(stream, "the wait for a dictionary")?;
            let gathered =
                received.gather(runtime, group, self.gather.allow_absent, &CallOptions::on(stream));
            // Without the caller's stream, synchronize even after a failure: the tensors are freed
            // on another stream.
            let idle = group
                .filter(|_| self.alloc_stream.is_none())
                .map(|group| group.runtime.synchronize(stream));
            gathered.and(idle.unwrap_or(Ok(())))?;
        }
        received.into_dict()
    }
}

impl<B> Drop for Pending<'_, B> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // Freeing the tensors or the stream would call CUDA, which a forked child must not.
            return std::mem::forget((
                self.completion.clone(),
                self.alloc_stream.take(),
                self.result.take(),
            ));
        }
        let mut state = self.completion.state.lock();
        if state.outcome.is_some() {
            (state.sent, state.received) = (None, None);
        }
    }
}

impl<B: Backend> fmt::Debug for Pending<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
