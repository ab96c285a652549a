//! All-gathers by the copy engines, in *sessions* on a symmetric tensor.
//!
//! A session begins with a barrier, after which no rank reads the last session's results. A gather
//! then needs no kernel to begin: a stream of the library's copies this rank's shard into each
//! peer's tensor. Its wait follows those copies, and is a barrier too. Each barrier's header has the
//! range in question, so ranks that differ get an error.
//!
//! The copy engines reach only mapped peers. In any other job, the wait is an ordinary all-gather.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::{Along, Collectives};
use crate::base::{Error, Operation, Result};
use crate::device::{Marker, OwnedStream, RawTensor, Stream, TensorRef};
use crate::memory::Region;
use crate::protocol::{AlgoProto, Header, OpDescriptor};
use crate::runtime::{CallOptions, CheckedCall, Runtime};

/// A gather that has begun: its elements in the area, and the end of this rank's copies.
struct Gather {
    range: Range<usize>,
    copied: Option<Box<dyn Marker>>,
}

/// The sessions of one area. `begin_session`, `begin_gather` and `await_gather` all take it.
#[derive(Default)]
pub(crate) struct Sessions {
    /// The epoch of the current session, which ends with it.
    runtime: Weak<Runtime>,
    /// The end of the session's barrier, and whether that was captured.
    begun: Option<Box<dyn Marker>>,
    capturing: bool,
    /// Where the session's last gather ends.
    used: usize,
    unawaited: VecDeque<Gather>,
    /// The end of the latest wait that had gathers to await, for later waits on other streams.
    awaited: Option<Box<dyn Marker>>,
    stream: Option<OwnedStream>,
}

/// Some elements of an area.
fn part<'a>(area: &TensorRef<'a>, range: Range<usize>) -> Result<TensorRef<'a>> {
    Ok(TensorRef::new(area.raw.slice(range)?, area.origin))
}

impl Collectives {
    pub fn begin_session(
        &self,
        sessions: &mut Sessions,
        area: &TensorRef<'_>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        if self.has_session(sessions) && !sessions.unawaited.is_empty() {
            self.await_gather(sessions, area, usize::MAX, options)?;
        }
        *sessions = Sessions { stream: sessions.stream.take(), ..Sessions::default() };
        let call = self.runtime.or_fail(self.admit_session(Operation::BeginSession, options))?;
        self.session_barrier(Operation::BeginSession, area, &[], call)?;
        sessions.begun = self.runtime.or_fail(self.runtime.memory.device.mark(call.stream))?;
        (sessions.runtime, sessions.capturing) = (Arc::downgrade(&self.runtime), call.capturing);
        Ok(())
    }

    /// Copies this rank's shard of `range` to the same elements of each peer's area.
    pub fn begin_gather(
        &self,
        sessions: &mut Sessions,
        area: &TensorRef<'_>,
        range: Range<usize>,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let mut begin = || {
            let call = self.runtime.admit("all_gather_begin", options)?;
            self.check_session(sessions, call)?;
            let (n, whole) = (self.runtime.num_ranks(), part(area, range.clone())?);
            if range.start < sessions.used || !range.len().is_multiple_of(n) {
                return Err(Error::invalid(format!(
                    "a gather needs {n} equal shards after element {}, where the session's last \
                     one ends, but its range is {range:?}",
                    sessions.used
                )));
            }
            let copied = match self.runtime.layout().maps_all_heaps() {
                true => self.copy_shard(sessions, &whole, call.stream)?,
                false => self.runtime.memory.device.mark(call.stream)?,
            };
            sessions.used = range.end;
            sessions.unawaited.push_back(Gather { range: range.clone(), copied });
            Ok(())
        };
        self.runtime.or_fail(begin())
    }

    /// Waits for the gathers that end at `end` or before, in the order begun. So ranks may await
    /// gathers in different orders. After a failure it goes on, to poison them all.
    pub fn await_gather(
        &self,
        sessions: &mut Sessions,
        area: &TensorRef<'_>,
        end: usize,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        if !self.has_session(sessions) {
            return self.runtime.or_fail(Err(no_session()));
        }
        let count = sessions.unawaited.partition_point(|gather| gather.range.end <= end);
        let due = Vec::from_iter(sessions.unawaited.drain(..count));
        let outcomes = due.iter().map(|gather| self.finish_gather(sessions, area, gather, options));
        outcomes.fold(Ok(()), Result::and)?;
        self.runtime.or_fail(self.follow_earlier_waits(
            sessions,
            !due.is_empty(),
            options.stream,
        ))?;
        self.runtime.check_usable()
    }

    fn follow_earlier_waits(
        &self,
        sessions: &mut Sessions,
        is_new: bool,
        stream: Stream<'_>,
    ) -> Result<()> {
        let device = &self.runtime.memory.device;
        // An event of a graph means nothing outside it, nor the reverse.
        if device.is_capturing(stream)? == sessions.capturing {
            sessions.awaited.iter().try_for_each(|earlier| earlier.precede(stream))?;
        }
        if is_new {
            sessions.awaited = device.mark(stream)?;
        }
        Ok(())
    }

    fn finish_gather(
        &self,
        sessions: &Sessions,
        area: &TensorRef<'_>,
        Gather { range, copied }: &Gather,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let check = || {
            let call = self.admit_session(Operation::AllGatherWait, options)?;
            self.check_session(sessions, call)?;
            copied.iter().try_for_each(|copied| copied.precede(call.stream))?;
            Ok((call, part(area, range.clone())?))
        };
        let (call, whole) = self.runtime.or_fail(check())?;
        if self.runtime.layout().maps_all_heaps() {
            return self.session_barrier(Operation::AllGatherWait, &whole, &[whole.raw], call);
        }
        let (rank, len) = (self.runtime.rank(), range.len() / self.runtime.num_ranks());
        let options = CallOptions { allow_absent: false, ..*options };
        self.all_gather(
            &part(&whole, rank * len..(rank + 1) * len)?,
            &whole,
            Along::flat(),
            &options,
        )
    }

    fn copy_shard(
        &self,
        sessions: &mut Sessions,
        whole: &TensorRef<'_>,
        after: Stream<'_>,
    ) -> Result<Option<Box<dyn Marker>>> {
        let (memory, rank, n) =
            (&self.runtime.memory, self.runtime.rank(), self.runtime.num_ranks());
        let bytes = whole.raw.bytes() / n;
        let offset = self.area_offset(whole)? as usize + rank * bytes;
        let stream = sessions.stream.take().map_or_else(|| memory.device.new_stream(), Ok)?;
        let stream = Stream::raw(sessions.stream.insert(stream).handle);
        let filled = memory.device.mark(after)?;
        sessions.begun.iter().chain(&filled).try_for_each(|marker| marker.precede(stream))?;
        // No channel counts these copies, so `alloc` must wait for the whole device.
        memory.persistent.is_used_elsewhere.store(true, Relaxed);
        for peer in (1..n).map(|step| (rank + step) % n).filter(|_| bytes > 0) {
            let [to, from] = [peer, rank].map(|owner| memory.at(owner, Region::Heap, offset));
            // SAFETY: both are in heaps, which stay mapped until the device is idle. The session's
            // barrier has shown that the peer has given these bytes to the gathers, or else has
            // failed, which makes all of the area void.
            unsafe { memory.device.queue_copy(to, from, bytes, stream) }?;
        }
        memory.device.mark(stream)
    }

    fn session_barrier(
        &self,
        operation: Operation,
        range: &TensorRef<'_>,
        outputs: &[RawTensor],
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let descriptor = OpDescriptor::new(operation, range.raw.dtype, AlgoProto::OneShotZeroCopy);
        let offset = self.runtime.or_fail(self.area_offset(range))?;
        let header = Header::new(descriptor, range.raw.len, Some(offset));
        let bytes = outputs.iter().map(RawTensor::bytes).sum();
        // SAFETY: these are the kernel's arguments, and its output is in the heap.
        self.collective((header, range.raw.len, bytes), outputs, call, |args| unsafe {
            self.runtime.launch(descriptor.kernel(), &args, 1, call)
        })
    }

    fn admit_session<'a>(
        &self,
        operation: Operation,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        let layout = self.runtime.layout();
        let call = match layout.maps_all_heaps() {
            true => self.runtime.admit_or_skip(operation.name(), options)?,
            false => self.admit_collective(operation, options)?,
        };
        (0..self.runtime.num_ranks()).try_for_each(|rank| layout.check_active(rank)).map(|()| call)
    }

    fn area_offset(&self, area: &TensorRef<'_>) -> Result<u64> {
        let foreign = || Error::invalid("a gather area must be a symmetric tensor of this buffer");
        self.runtime.symmetric_offset(area)?.ok_or_else(foreign)
    }

    fn has_session(&self, sessions: &Sessions) -> bool {
        std::ptr::eq(sessions.runtime.as_ptr(), Arc::as_ptr(&self.runtime))
    }

    fn check_session(&self, sessions: &Sessions, call: CheckedCall<'_>) -> Result<()> {
        if !self.has_session(sessions) {
            return Err(no_session());
        }
        if sessions.capturing != call.capturing {
            return Err(Error::invalid("a graph must have all of a session, or none of it"));
        }
        Ok(())
    }
}

fn no_session() -> Error {
    Error::invalid(
        "the gather area has no session on this buffer in this epoch: call begin_session",
    )
}
