//! Blocking calls that Ctrl-C can interrupt.
//!
//! Python runs signal handlers only on its main thread, and only when it is polled. So that thread
//! hands a blocking call to a worker, and keeps polling.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

const PERIOD: Duration = Duration::from_millis(20);

type Work = Box<dyn FnOnce() + Send>;

/// A thread that ends when this is dropped and its work is done.
pub struct Worker(Sender<Work>);

/// The result that a worker will give.
pub struct Promise<T>(Receiver<T>);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

impl Worker {
    pub fn new() -> PyResult<Self> {
        let (sender, queue) = mpsc::channel::<Work>();
        let serve = move || queue.into_iter().for_each(|work| work());
        std::thread::Builder::new().name("ebuf-python".into()).spawn(serve)?;
        Ok(Self(sender))
    }

    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Promise<T> {
        let (sender, result) = mpsc::channel();
        // If the worker has panicked, the promise says so.
        let _ = self.0.send(Box::new(move || _ = sender.send(work())));
        Promise(result)
    }
}

impl<T: Send> Promise<T> {
    fn poll(&mut self, py: Python<'_>) -> PyResult<Option<T>> {
        match py.detach(move || { self }.0.recv_timeout(PERIOD)) {
            Ok(result) => Ok(Some(result)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(PyRuntimeError::new_err("the call panicked"))
            }
        }
    }

    /// Returns the result, or what a signal handler raised. In that case the work goes on.
    pub fn wait(&mut self, py: Python<'_>) -> PyResult<T> {
        loop {
            match self.poll(py)? {
                Some(result) => return Ok(result),
                None => py.check_signals()?,
            }
        }
    }

    /// Like `wait`, but after a signal it calls `stop`, and returns only once the work has ended.
    pub fn wait_or_stop(mut self, py: Python<'_>, stop: impl Fn()) -> PyResult<T> {
        self.wait(py).inspect_err(|_| {
            // `stop` is repeated, since the work may not have begun.
            while let ((), Ok(None)) = (stop(), self.poll(py)) {}
        })
    }
}

/// Runs work that cannot be stopped and borrows nothing. After Ctrl-C it is left to finish in the
/// background.
pub fn run_interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    Worker::new()?.start(work).wait(py)
}
