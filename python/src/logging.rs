//! Forwards the library's log to Python's logger "elastic_buffer".
//!
//! The library's threads, which send the heartbeats, must not wait for the GIL. They only add to a
//! bounded queue. A thread that lives while the queue has records takes the GIL and logs them.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::fork::ProcessLocal;
use crate::waiting::lock;

const MAX_RECORDS: usize = 1024;
/// How long a thread that logs an error waits for Python to handle it. The GPU may be stopped right
/// afterwards.
const ERROR_WAIT: Duration = Duration::from_millis(500);
/// How long a flush waits for handlers that are slow or stuck.
const FLUSH_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    records: VecDeque<(Level, String)>,
    /// Records that were dropped for lack of room, and have not been reported.
    num_dropped: usize,
    /// The thread that is logging the records, or waits for the GIL to do so.
    consumer: Option<ThreadId>,
    /// Python is exiting, so no new thread may ask for the GIL.
    is_exiting: bool,
}

impl State {
    /// Adds a record. If the queue is full, the oldest record of the least severe level is dropped.
    fn push(&mut self, level: Level, message: String) {
        self.records.push_back((level, message));
        if self.records.len() > MAX_RECORDS {
            let least_severe = self.records.iter().map(|record| record.0).max();
            let oldest = self.records.iter().position(|record| Some(record.0) == least_severe);
            self.records.remove(oldest.unwrap_or(0));
            self.num_dropped += 1;
        }
    }

    fn pop(&mut self) -> Option<(Level, String)> {
        self.records.pop_front().or_else(|| match std::mem::take(&mut self.num_dropped) {
            0 => None,
            count => Some((Level::WARN, format!("{count} log records were dropped"))),
        })
    }
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    /// Notified when the consumer has logged everything.
    drained: Condvar,
}

impl Queue {
    /// This process's queue. A forked child makes its own, without taking a lock.
    fn current() -> &'static Self {
        static CURRENT: AtomicPtr<ProcessLocal<Queue>> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let seen = CURRENT.load(Acquire); // pairs with the exchange below
            // SAFETY: the pointer is null, or a box that is leaked and never written again.
            if let Some(queue) = unsafe { seen.as_ref() }.and_then(ProcessLocal::get) {
                return queue;
            }
            let new = Box::leak(Box::new(ProcessLocal::new(Self::default())));
            let _ = CURRENT.compare_exchange(seen, new, AcqRel, Acquire);
        }
    }

    fn push(&'static self, level: Level, message: String) {
        let urgent = (level == Level::ERROR).then(|| message.clone());
        let mut state = lock(&self.state);
        state.push(level, message);
        if state.consumer.is_none() && !state.is_exiting {
            let consume = || Python::try_attach(|py| self.drain(py));
            // Without a thread, the records stay for the next flush.
            let spawned = thread::Builder::new().name("ebuf-logging".into()).spawn(consume);
            state.consumer = spawned.ok().map(|handle| handle.thread().id());
        }
        drop(state);
        if let Some(message) = urgent
            && !self.await_consumer(ERROR_WAIT)
        {
            // Some thread keeps the GIL, and the process may end before it lets go.
            let _ = writeln!(io::stderr(), "elastic_buffer: {message}");
        }
    }

    /// Logs all records, on the consumer's thread. No lock is held while Python runs.
    fn drain(&self, py: Python<'_>) {
        loop {
            let mut state = lock(&self.state);
            let Some((level, message)) = state.pop() else {
                state.consumer = None;
                return self.drained.notify_all();
            };
            drop(state);
            if let Err(error) = log(py, level, &message) {
                error.write_unraisable(py, None);
            }
        }
    }

    /// Waits up to `limit` for the consumer, and returns whether everything has been logged.
    fn await_consumer(&self, limit: Duration) -> bool {
        let this = thread::current().id();
        let is_busy = |state: &mut State| state.consumer.is_some_and(|consumer| consumer != this);
        let waited = self.drained.wait_timeout_while(lock(&self.state), limit, is_busy);
        waited.is_ok_and(|(state, _)| state.consumer.is_none() && state.records.is_empty())
    }
}

fn log(py: Python<'_>, level: Level, message: &str) -> PyResult<()> {
    let method = match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "debug",
    };
    let logger = py.import("logging")?.call_method1("getLogger", ("elastic_buffer",))?;
    logger.call_method1(method, (message,)).map(drop)
}

/// Queues the events of one level. The formatter writes each event in one piece.
struct Writer(Level);

impl MakeWriter<'_> for Writer {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self(*event.level())
    }
}

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        Queue::current().push(self.0, String::from_utf8_lossy(line).trim().into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns once the records so far are logged.
pub fn flush(py: Python<'_>) {
    let queue = Queue::current();
    let mut state = lock(&queue.state);
    if state.consumer.is_some() {
        drop(state);
        py.detach(|| queue.await_consumer(FLUSH_WAIT));
    } else if !state.records.is_empty() {
        state.consumer = Some(thread::current().id());
        drop(state);
        queue.drain(py);
    }
}

/// Flushes as Python exits. Afterwards only [`flush`] logs, on its caller's thread.
#[pyfunction]
fn flush_at_exit(py: Python<'_>) {
    lock(&Queue::current().state).is_exiting = true;
    flush(py);
}

pub fn start(py: Python<'_>) -> PyResult<()> {
    // Exit handlers run in reverse order, so after this import ours runs before `logging`'s.
    py.import("logging")?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(flush_at_exit, py)?,))?;
    let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    // This module has its own copy of `tracing`, so only an earlier `start` can have set one.
    let _ = format
        .with_ansi(false)
        .with_max_level(Level::DEBUG)
        .with_writer(Writer(Level::INFO))
        .try_init();
    Ok(())
}
