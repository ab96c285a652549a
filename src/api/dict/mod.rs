//! Dictionaries of tensors and values, and serde objects: messages that describe themselves.
//!
//! They go either to a [pipeline](crate::Pipeline) peer, in order with the other messages to it and
//! in pieces of one slot each, or to all ranks, through the collectives' workspace. The receiver
//! needs to know nothing beforehand. So the CPU takes part, and they cannot be captured in a graph.
//!
//! ```
//! use elastic_buffer::dict::{Array, Dict};
//! use elastic_buffer::*;
//!
//! # let group = Rendezvous::unique_id(0, 1, &UniqueId::new()?).join()?;
//! # let (stream, next, previous) = (HostStream::new(), 0, 0);
//! let pipeline = Pipeline::new(4096, 2);
//! let buffer = ElasticBuffer::builder(&group).pipeline(pipeline).build(Host::new())?;
//!
//! let mut dict = Dict::new();
//! dict.insert("hidden", Array::device(vec![0.5f32; 8 * 7168], &[8, 7168])?);
//! dict.insert("step", 7);
//! let mut sending = buffer.isend_dict(dict, next, &stream)?;
//!
//! let received = buffer.recv_dict(previous, &stream)?;
//! assert_eq!(received.array("hidden").map(Array::shape), Some(&[8, 7168][..]));
//! sending.wait()?;
//! # Ok::<(), Error>(())
//! ```

mod pending;
mod source;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::pending::Completion;
pub use self::pending::Pending;
use self::source::Gather;
pub use self::source::Source;
use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{Error, ErrorKind, Result};
use crate::comm::EpochState;
use crate::device::{Backend, Stream};
use crate::memory::ChannelId;
pub use crate::message::{Array, Dict, Limits, Object, Value};
use crate::message::{Incoming, MessageStream, Outgoing, Path};
use crate::runtime::CallOptions;

impl<B: Backend> ElasticBuffer<B> {
    /// Sends a dictionary to a pipeline peer. Each device tensor goes as one or more messages,
    /// which wait on the stream while `max_inflight_tensors` are in flight. The calling thread
    /// waits too, once the peer has 127 KiB of host bytes that it has not read.
    pub fn send_dict<'a>(
        &self,
        dict: &Dict<B>,
        to: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        self.report(self.send_on(Path::To(to), Some(dict), &call.into()))
    }

    /// Waits for a dictionary from a pipeline peer. Its device tensors are allocated on the stream,
    /// and filled in stream order.
    pub fn recv_dict<'a, 'g>(
        &self,
        from: impl Into<Source<'g, B>>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<Dict<B>> {
        let from = from.into();
        self.report(self.recv_on(Path::From(from.rank), from.gather, &call.into()))
    }

    /// Gives every rank the dictionary of rank `root`, which alone must give one. It is collective.
    pub fn broadcast_dict<'a>(
        &self,
        dict: Option<&Dict<B>>,
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<Dict<B>> {
        let (path, call) = (Path::Broadcast { root }, call.into());
        self.report(self.epoch_state()?.runtime.or_fail(match root == self.rank() {
            true => self.send_on(path, dict, &call).map(|()| dict.cloned().unwrap_or_default()),
            false => self.recv_on(path, Gather::NONE, &call),
        }))
    }

    /// A [`send_dict`](Self::send_dict) that returns at once, and blocks neither the thread nor the
    /// stream. It begins when the stream's work so far has run.
    ///
    /// A later call on the same [`Channel`](crate::Channel) first waits for it, unless that call is
    /// async too. No graph may be replayed on that channel meanwhile.
    pub fn isend_dict<'a>(
        &self,
        dict: Dict<B>,
        to: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<Pending<'static, B>> {
        self.report(self.start(Path::To(to), Some(dict), Gather::NONE, &call.into()))
    }

    /// A [`recv_dict`](Self::recv_dict) that returns at once, as [`isend_dict`](Self::isend_dict)
    /// does.
    pub fn irecv_dict<'a, 'g>(
        &self,
        from: impl Into<Source<'g, B>>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<Pending<'g, B>> {
        let from = from.into();
        self.report(self.start(Path::From(from.rank), None, from.gather, &call.into()))
    }

    /// A [`broadcast_dict`](Self::broadcast_dict) that returns at once, as
    /// [`isend_dict`](Self::isend_dict) does.
    pub fn ibroadcast_dict<'a>(
        &self,
        dict: Option<Dict<B>>,
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<Pending<'static, B>> {
        let started = self.start(Path::Broadcast { root }, dict, Gather::NONE, &call.into());
        self.report(self.epoch_state()?.runtime.or_fail(started))
    }

    /// Sends any serde value, as a dictionary that has its [`Object`] under the empty key.
    pub fn send_object<'a>(
        &self,
        value: &(impl Serialize + ?Sized),
        to: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        self.send_dict(&self.report(wrap(value))?, to, call)
    }

    /// Waits for what [`send_object`](Self::send_object) sent. A message of another type is an
    /// error, and is discarded.
    pub fn recv_object<'a, T: DeserializeOwned>(
        &self,
        from: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<T> {
        self.report(unwrap(&self.recv_dict(from, call)?))
    }

    /// Gives every rank the value of rank `root`, which alone must give one. It is collective.
    pub fn broadcast_object<'a, T: Serialize + DeserializeOwned>(
        &self,
        value: Option<&T>,
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<T> {
        let dict = value.filter(|_| root == self.rank()).map(wrap).transpose();
        let dict = self.report(self.epoch_state()?.runtime.or_fail(dict))?;
        self.report(unwrap(&self.broadcast_dict(dict.as_ref(), root, call)?))
    }

    /// Checks the path, and returns the current epoch and the path's channel.
    fn open_path(&self, path: Path, call: &Call<'_, B>) -> Result<(Arc<EpochState>, ChannelId)> {
        let epoch = self.epoch_state()?;
        let channel = epoch.messages.message_channel(path, &call.options)?;
        epoch.workers.reap();
        Ok((epoch, channel))
    }

    fn send_on(&self, path: Path, dict: Option<&Dict<B>>, call: &Call<'_, B>) -> Result<()> {
        let (epoch, channel) = self.open_path(path, call)?;
        let (messages, runtime) = (&epoch.messages, &*epoch.runtime);
        let (outgoing, _borrows) = Outgoing::new(
            runtime,
            dict.ok_or_else(no_dict)?,
            path,
            self.limits,
            call.options.stream,
        )?;
        runtime.or_fail(outgoing.send(&mut MessageStream::open(
            messages,
            path,
            channel,
            &call.options,
        )))
    }

    fn recv_on(&self, path: Path, gather: Gather<'_, B>, call: &Call<'_, B>) -> Result<Dict<B>> {
        let (epoch, channel) = self.open_path(path, call)?;
        let (messages, runtime) = (&epoch.messages, &*epoch.runtime);
        let mut incoming = Incoming::new(self.limits);
        let message_stream = &mut MessageStream::open(messages, path, channel, &call.options);
        incoming.receive(
            runtime,
            message_stream,
            (call.options.stream, call.alloc_stream),
            |_| (),
        )?;
        let group =
            gather.group.filter(|_| incoming.has_slices()).map(Self::epoch_state).transpose()?;
        let group = group.as_deref().map(|group| &*group.collectives);
        if let Some(group) = group.filter(|_| runtime.memory.device.description().uuid.is_some()) {
            // On a GPU the slices are only queued. One that fails to arrive would pass for a good
            // one on the group's other ranks.
            let arrived = runtime.synchronize(call.options.stream);
            arrived.inspect_err(|error| _ = group.runtime.membership.fail(error.clone()))?;
        }
        incoming.gather(runtime, group, gather.allow_absent, &call.options)?;
        incoming.into_dict()
    }

    /// Hands an async call to its channel's worker. `dict` is the one to send, if this rank sends.
    fn start<'g>(
        &self,
        path: Path,
        dict: Option<Dict<B>>,
        gather: Gather<'g, B>,
        call: &Call<'_, B>,
    ) -> Result<Pending<'g, B>> {
        let ((epoch, channel), limits) = (self.open_path(path, call)?, self.limits);
        let (messages, runtime) = (epoch.messages.clone(), &*epoch.runtime);
        let dict = messages.sends_on(path).then(|| dict.ok_or_else(no_dict)).transpose()?;
        let check = |dict| {
            Outgoing::new(runtime, dict, path, limits, call.options.stream).map(|checked| checked.0)
        };
        let outgoing = dict.as_ref().map(check).transpose()?;
        let marker = runtime.memory.device.mark(call.options.stream)?;
        let (completion, alloc_stream) =
            (Arc::new(Completion::new(dict)), call.alloc_stream.cloned());
        let CallOptions { num_sms, no_deadline, .. } = call.options;

        let for_worker = (completion.clone(), alloc_stream.clone());
        let async_call = move |stream: Stream<'_>, done: &dyn Fn()| {
            let runtime = &*messages.runtime;
            let ((completion, alloc_stream), mut received) = (for_worker, None);
            let options =
                CallOptions { num_sms, no_deadline, async_call: true, ..CallOptions::on(stream) };
            let mut run = || {
                runtime.poll(|_| marker.as_ref().map_or(Ok(true), |marker| marker.is_reached()))?;
                let message_stream = &mut MessageStream::open(&messages, path, channel, &options);
                message_stream.one_at_a_time()?;
                let on_header = |header: &Arc<[u8]>| {
                    completion.update(|state| state.header = Some(header.clone()))
                };
                match &outgoing {
                    Some(outgoing) => runtime.or_fail(outgoing.send(message_stream)),
                    None => received.insert(Incoming::new(limits)).receive(
                        runtime,
                        message_stream,
                        (stream, alloc_stream.as_ref()),
                        on_header,
                    ),
                }
            };
            // Synchronize after a failure too: no kernel may still use a tensor when the handle
            // gets it.
            let outcome = run().and(runtime.memory.device.synchronize(stream));
            completion.update(|state| {
                (state.received, state.outcome) =
                    (received, Some(outcome.map_err(|error| error.on(runtime.rank()))));
                done();
            });
        };
        epoch.workers.submit(channel, completion.clone(), Box::new(async_call))?;
        Ok(Pending {
            completion,
            epoch: Arc::downgrade(&epoch),
            limits,
            gather,
            alloc_stream,
            plain_entries: None,
            result: None,
            process: Default::default(),
        })
    }
}

fn no_dict() -> Error {
    Error::invalid("the root of a broadcast must give a value")
}

fn wrap<B>(value: &(impl Serialize + ?Sized)) -> Result<Dict<B>> {
    Ok(Dict::from_iter([("", Object::new(value)?)]))
}

fn unwrap<B, T: DeserializeOwned>(dict: &Dict<B>) -> Result<T> {
    match dict.get("") {
        Some(Value::Object(object)) if dict.len() == 1 => object.get(),
        _ => {
            Err(ErrorKind::BadMessage { reason: "it is a dictionary, not an object".into() }.into())
        }
    }
}
