//! The threads that run non-blocking calls, as *errands*. A channel gets one when it first needs
//! it. Each has a stream of its own, so a send never holds up a receive.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use crate::base::{Doing, Result, lock, sanitizer};
use crate::device::{Grid, Kernel, OwnedStream, Stream};
use crate::memory::Memory;
use crate::protocol::abi::{ClockArgs, Plain};
use crate::runtime::Engine;

/// It calls its last argument when the channel is free for the next call.
type Errand = Box<dyn FnOnce(&Engine, Stream<'_>, &dyn Fn()) + Send>;

type Courier = (mpsc::Sender<Errand>, JoinHandle<()>);

/// An epoch's engine with its couriers. Whoever makes a call holds it meanwhile.
pub(crate) struct Running {
    // Dropped first, since they use the engine.
    pub couriers: Couriers,
    engine: Arc<Engine>,
}

impl Running {
    pub fn new(engine: Engine) -> Self {
        let engine = Arc::new(engine);
        let couriers = Couriers {
            engine: engine.clone(),
            threads: Mutex::default(),
            outcomes: Mutex::default(),
        };
        Self { couriers, engine }
    }

    /// Ends the couriers.
    pub fn into_engine(self) -> Arc<Engine> {
        self.engine
    }
}

impl Deref for Running {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

pub(crate) struct Couriers {
    engine: Arc<Engine>,
    /// By channel.
    threads: Mutex<HashMap<usize, Courier>>,
    /// What errands leave. A courier must not be the last to hold a caller's tensor, since freeing
    /// one uses the caller's stream, which may be capturing.
    outcomes: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

/// By channel, for those that carry dictionaries. They are made and used once at set-up, since the
/// driver may then allocate, and wait for a kernel that waits for the new stream.
pub(crate) fn make_streams(memory: &Memory) -> Result<Vec<Option<OwnedStream>>> {
    let (layout, device) = (memory.layout(), &memory.device);
    let mut streams: Vec<_> = (0..layout.num_channels()).map(|_| None).collect();
    let queues = layout.lanes().filter(|lane| lane.1 == 0).flat_map(|lane| [lane.2, lane.2 + 1]);
    for channel in queues.chain((layout.demand.collectives_bytes > 0).then_some(0)) {
        let stream = Stream::raw(streams[channel].insert(device.new_stream()?).handle);
        let args = ClockArgs { word: memory.home.clock_address() };
        // SAFETY: these are its arguments, and it touches only the buffer's memory.
        unsafe {
            device.launch(Kernel::Clock, args.as_bytes(), Grid { teams: 1, num_sms: 1 }, stream)
        }?;
        device.synchronize(stream)?;
    }
    Ok(streams)
}

impl Couriers {
    pub fn submit(
        &self,
        channel: usize,
        outcome: Arc<dyn Any + Send + Sync>,
        errand: Errand,
    ) -> Result<()> {
        let mut threads = lock(&self.threads);
        let (errands, _) = match threads.entry(channel) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.hire(channel)?),
        };
        lock(&self.outcomes).push(outcome);
        self.engine.channels[channel].errands.fetch_add(1, Release);
        sanitizer::release(&self.engine.courier_streams[channel]);
        errands.send(errand).doing("reach a courier thread")
    }

    fn hire(&self, channel: usize) -> Result<Courier> {
        let engine = self.engine.clone();
        let (sender, errands) = mpsc::channel::<Errand>();
        let work = move || {
            let Some(stream) = &engine.courier_streams[channel] else { return };
            // Pairs with the acquire in `has_errands`.
            let done = || {
                sanitizer::release(&engine.channels[channel].errands);
                engine.channels[channel].errands.fetch_sub(1, Release);
            };
            for errand in errands {
                sanitizer::acquire(&engine.courier_streams[channel]);
                errand(&engine, Stream::raw(stream.handle), &done);
            }
        };
        let thread = std::thread::Builder::new().name("ebuf-courier".into()).spawn(work);
        Ok((sender, thread.doing("start a courier thread")?))
    }

    /// Frees what finished errands have left, if their handles are gone.
    pub fn reap(&self) {
        lock(&self.outcomes).retain(|outcome| Arc::strong_count(outcome) > 1);
    }
}

/// The epoch has ended by now, and with it every errand's wait.
impl Drop for Couriers {
    fn drop(&mut self) {
        for (_, (errands, thread)) in lock(&self.threads).drain() {
            drop(errands);
            let _ = thread.join();
        }
    }
}

impl Engine {
    pub fn has_errands(&self, channel: usize) -> bool {
        let count = self.channels[channel].errands.load(Acquire);
        sanitizer::acquire(&self.channels[channel].errands);
        count > 0
    }

    /// Keeps a call behind the non-blocking ones that were made before it on its channel.
    pub fn await_errands(&self, channel: usize) {
        if self.has_errands(channel) {
            // After a failure the call does nothing anyway.
            let _ = self.poll(|_| Ok(!self.has_errands(channel)));
        }
    }
}
