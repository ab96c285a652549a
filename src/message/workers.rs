//! The threads that run async dictionary calls.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use rustix_futex_sync::Mutex;

use crate::base::{ErrorContext, Result, sanitizer};
use crate::device::{OwnedStream, Stream};
use crate::memory::ChannelId;
use crate::runtime::Runtime;

/// An async call. It is given the worker's stream, and a function that it must call once the
/// channel is free for the next call.
type Task = Box<dyn FnOnce(Stream<'_>, &dyn Fn()) + Send>;

type Worker = (mpsc::Sender<Task>, JoinHandle<()>);

/// One epoch's workers. A channel gets a thread at its first async call, which runs the channel's
/// calls in order. Each has a stream of its own, so a send never holds up a receive.
///
/// [`new`](Self::new) runs at set-up and [`submit`](Self::submit) for each async call. The caller's
/// threads call [`reap`](Self::reap) now and then, and [`stop`](Self::stop) after the epoch has
/// ended.
pub(crate) struct AsyncWorkers {
    runtime: Arc<Runtime>,
    /// A stream for each channel that carries dictionaries.
    streams: HashMap<ChannelId, Arc<OwnedStream>>,
    threads: Mutex<HashMap<ChannelId, Worker>>,
    /// The tasks' results, kept until `reap`. A worker must not be the last to hold a caller's
    /// tensor, since freeing one uses the caller's stream, which may be capturing.
    outcomes: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl AsyncWorkers {
    /// Makes the streams, and uses each once. The driver may allocate for a new stream, and so wait
    /// for a kernel that waits for that stream, which must not happen after set-up.
    pub fn new(runtime: Arc<Runtime>) -> Result<Self> {
        let (layout, persistent) = (runtime.layout(), &runtime.memory.persistent);
        let fifos = layout.linked_fifos().flat_map(|fifo| [fifo.send, fifo.recv]);
        let broadcasts = (layout.sizes.collectives_bytes > 0).then_some(ChannelId::COLLECTIVES);
        let make_stream = |channel| {
            let stream = persistent.device.new_stream()?;
            persistent.launch_clock(Stream::raw(stream.handle))?;
            persistent.device.synchronize(Stream::raw(stream.handle))?;
            Ok((channel, Arc::new(stream)))
        };
        let streams = fifos.chain(broadcasts).map(make_stream).collect::<Result<_>>()?;
        Ok(Self { runtime, streams, threads: Mutex::default(), outcomes: Mutex::default() })
    }

    /// Queues `task`, which leaves its result in `outcome`, on the worker of `channel`. The channel
    /// comes from `Messages::message_channel`.
    pub fn submit(
        &self,
        channel: ChannelId,
        outcome: Arc<dyn Any + Send + Sync>,
        task: Task,
    ) -> Result<()> {
        let mut threads = self.threads.lock();
        let (tasks, _) = match threads.entry(channel) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.spawn(channel)?),
        };
        self.outcomes.lock().push(outcome);
        self.runtime.begin_async_call(channel);
        sanitizer::release(&*self.streams[&channel]);
        tasks.send(task).context("reach a worker thread")
    }

    fn spawn(&self, channel: ChannelId) -> Result<Worker> {
        let (runtime, stream) = (self.runtime.clone(), self.streams[&channel].clone());
        let (sender, tasks) = mpsc::channel::<Task>();
        let work = move || {
            for task in tasks {
                sanitizer::acquire(&*stream);
                task(Stream::raw(stream.handle), &|| runtime.end_async_call(channel));
            }
        };
        let thread = std::thread::Builder::new().name("ebuf-worker".into()).spawn(work);
        Ok((sender, thread.context("start a worker thread")?))
    }

    /// Frees the results of finished tasks whose callers have dropped their handles.
    pub fn reap(&self) {
        self.outcomes.lock().retain(|outcome| Arc::strong_count(outcome) > 1);
    }

    /// Ends the threads. The epoch must have ended, and with it every task's wait.
    pub fn stop(&self) {
        for (_, (tasks, thread)) in self.threads.lock().drain() {
            drop(tasks);
            let _ = thread.join();
        }
        self.outcomes.lock().clear();
    }
}

impl Drop for AsyncWorkers {
    fn drop(&mut self) {
        self.stop();
    }
}
