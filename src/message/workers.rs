//! The threads that run non-blocking calls, as *errands*. A channel gets one when it first needs
//! it. Each has a stream of its own, so a send never holds up a receive.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use crate::base::{ErrorContext, Result, lock, sanitizer};
use crate::device::{Grid, Kernel, OwnedStream, Stream};
use crate::memory::EpochMemory;
use crate::protocol::abi::{ClockArgs, Plain};
use crate::runtime::Runtime;

/// It calls its last argument when the channel is free for the next call.
type Task = Box<dyn FnOnce(&Runtime, Stream<'_>, &dyn Fn()) + Send>;

type Worker = (mpsc::Sender<Task>, JoinHandle<()>);

/// An epoch's engine with its couriers. Whoever makes a call holds it meanwhile.
pub(crate) struct EpochState {
    // Dropped first, since they use the engine.
    pub workers: AsyncWorkers,
    runtime: Arc<Runtime>,
}

impl EpochState {
    pub fn new(runtime: Runtime) -> Self {
        let runtime = Arc::new(runtime);
        let workers = AsyncWorkers {
            runtime: runtime.clone(),
            threads: Mutex::default(),
            outcomes: Mutex::default(),
        };
        Self { workers, runtime }
    }

    /// Ends the couriers.
    pub fn into_runtime(self) -> Arc<Runtime> {
        self.runtime
    }
}

impl Deref for EpochState {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.runtime
    }
}

pub(crate) struct AsyncWorkers {
    runtime: Arc<Runtime>,
    /// By channel.
    threads: Mutex<HashMap<usize, Worker>>,
    /// What errands leave. A courier must not be the last to hold a caller's tensor, since freeing
    /// one uses the caller's stream, which may be capturing.
    outcomes: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

/// By channel, for those that carry dictionaries. They are made and used once at set-up, since the
/// driver may then allocate, and wait for a kernel that waits for the new stream.
pub(crate) fn make_streams(memory: &EpochMemory) -> Result<Vec<Option<OwnedStream>>> {
    let (layout, device) = (memory.layout(), &memory.device);
    let mut streams: Vec<_> = (0..layout.num_channels()).map(|_| None).collect();
    let queues =
        layout.queues().filter(|queue| queue.1 == 0).flat_map(|queue| [queue.2, queue.2 + 1]);
    for channel in queues.chain((layout.sizes.collectives_bytes > 0).then_some(0)) {
        let stream = Stream::raw(streams[channel].insert(device.new_stream()?).handle);
        let args = ClockArgs { word: memory.persistent.clock_address() };
        // SAFETY: these are its arguments, and it touches only the buffer's memory.
        unsafe {
            device.launch(Kernel::Clock, args.as_bytes(), Grid { teams: 1, num_sms: 1 }, stream)
        }?;
        device.synchronize(stream)?;
    }
    Ok(streams)
}

impl AsyncWorkers {
    pub fn submit(
        &self,
        channel: usize,
        outcome: Arc<dyn Any + Send + Sync>,
        async_call: Task,
    ) -> Result<()> {
        let mut threads = lock(&self.threads);
        let (async_calls, _) = match threads.entry(channel) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.spawn_worker(channel)?),
        };
        lock(&self.outcomes).push(outcome);
        self.runtime.channels[channel].async_calls.fetch_add(1, Release);
        sanitizer::release(&self.runtime.worker_streams[channel]);
        async_calls.send(async_call).context("reach a courier thread")
    }

    fn spawn_worker(&self, channel: usize) -> Result<Worker> {
        let runtime = self.runtime.clone();
        let (sender, async_calls) = mpsc::channel::<Task>();
        let work = move || {
            let Some(stream) = &runtime.worker_streams[channel] else { return };
            // Pairs with the acquire in `has_async_calls`.
            let done = || {
                sanitizer::release(&runtime.channels[channel].async_calls);
                runtime.channels[channel].async_calls.fetch_sub(1, Release);
            };
            for async_call in async_calls {
                sanitizer::acquire(&runtime.worker_streams[channel]);
                async_call(&runtime, Stream::raw(stream.handle), &done);
            }
        };
        let thread = std::thread::Builder::new().name("ebuf-courier".into()).spawn(work);
        Ok((sender, thread.context("start a courier thread")?))
    }

    /// Frees what finished errands have left, if their handles are gone.
    pub fn reap(&self) {
        lock(&self.outcomes).retain(|outcome| Arc::strong_count(outcome) > 1);
    }
}

/// The epoch has ended by now, and with it every errand's wait.
impl Drop for AsyncWorkers {
    fn drop(&mut self) {
        for (_, (async_calls, thread)) in lock(&self.threads).drain() {
            drop(async_calls);
            let _ = thread.join();
        }
    }
}

impl Runtime {
    pub fn has_async_calls(&self, channel: usize) -> bool {
        let count = self.channels[channel].async_calls.load(Acquire);
        sanitizer::acquire(&self.channels[channel].async_calls);
        count > 0
    }

    /// Keeps a call behind the non-blocking ones that were made before it on its channel.
    pub fn await_async_calls(&self, channel: usize) {
        if self.has_async_calls(channel) {
            // After a failure the call does nothing anyway.
            let _ = self.poll(|_| Ok(!self.has_async_calls(channel)));
        }
    }
}
