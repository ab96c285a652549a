//! A buffer on either back end: its status, closing it, and how its calls are run. Other modules
//! add the constructor and the operations.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use elastic_buffer::{Channel, Cuda, ElasticBuffer, Error, ErrorKind, Host, Result};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::arguments::{Options, seconds};
use crate::error::{OrRaise, exception, of_class, on_all_ranks};
use crate::fork::ProcessLocal;
use crate::logging;
use crate::receives::{Receives, Source};
use crate::waiting::{Worker, is_main_thread, lock};

pub enum Either<H, C> {
    Host(H),
    Cuda(C),
}

/// Evaluates one expression on whichever variant an `Either` holds.
macro_rules! on {
    ($either:expr, |$it:ident| $body:expr) => {
        match $either {
            $crate::buffer::Either::Host($it) => $body,
            $crate::buffer::Either::Cuda($it) => $body,
        }
    };
}

/// A `move` closure that applies `on!` to an `AnyBuffer`.
macro_rules! work {
    (|$it:ident| $body:expr) => {
        move |either: &$crate::buffer::AnyBuffer| $crate::buffer::on!(either, |$it| $body)
    };
}
pub(crate) use {on, work};

pub type AnyBuffer = Either<ElasticBuffer<Host>, ElasticBuffer<Cuda>>;

/// What the caller knows of this epoch's failure, so that `close` does not raise it again.
///
/// It is never taken from `status`, since the library counts that call as a report to the caller.
pub enum KnownFailure {
    Nothing,
    /// The last error that was raised.
    Raised(Error),
    /// The caller has ended the epoch itself.
    Ended,
}

struct State {
    /// `None` once the buffer is closed.
    inner: Mutex<Option<Arc<AnyBuffer>>>,
    worker: Worker,
    known: Mutex<KnownFailure>,
    /// `None` once `close` has begun, after which no receive may be queued.
    receives: Mutex<Option<Receives>>,
}

/// The library's buffer, for the Python package. Operations go through `run` or `wait`, and the
/// package closes it with `await_last_calls` and then `release`.
#[pyclass(frozen)]
pub struct Buffer {
    state: ProcessLocal<State>,
    is_on_gpu: bool,
}

impl Buffer {
    pub fn of(inner: AnyBuffer) -> PyResult<Self> {
        let is_on_gpu = matches!(inner, Either::Cuda(_));
        let (inner, known) = (Mutex::new(Some(Arc::new(inner))), Mutex::new(KnownFailure::Nothing));
        let receives = Mutex::new(Some(Receives::default()));
        let state = ProcessLocal::new(State { inner, worker: Worker::new()?, known, receives });
        Ok(Self { state, is_on_gpu })
    }

    /// The library's buffer, or `None` once it is closed and in a forked child.
    fn get_if_open(&self) -> Option<Arc<AnyBuffer>> {
        lock(&self.state.get()?.inner).clone()
    }

    /// Raises `ForkedError` in a forked child.
    fn state(&self) -> PyResult<&State> {
        self.state.get().ok_or_else(|| exception(&ErrorKind::Forked.into()))
    }

    pub fn get(&self) -> PyResult<Arc<AnyBuffer>> {
        let inner = lock(&self.state()?.inner).clone();
        inner.ok_or_else(|| exception(&ErrorKind::Closed.into()))
    }

    pub fn set_known(&self, known: KnownFailure) {
        if let Some(state) = self.state.get() {
            *lock(&state.known) = known;
        }
    }

    /// Updates the pending receives. It fails once `close` has begun.
    pub fn update_receives(&self, update: impl FnOnce(&mut Receives)) -> PyResult<()> {
        let updated = lock(&self.state()?.receives).as_mut().map(update);
        updated.ok_or_else(|| exception(&ErrorKind::Closed.into()))
    }

    /// Whether the buffer has failed, and the caller has been told. This asks for the status, so
    /// any other failure must then be raised.
    fn has_known_failure(&self, inner: &AnyBuffer) -> bool {
        let failure = on!(inner, |it| it.status()).err();
        failure.zip(self.state.get()).is_some_and(|(failure, state)| match &*lock(&state.known) {
            KnownFailure::Nothing => false,
            KnownFailure::Raised(error) => *error == failure,
            KnownFailure::Ended => true,
        })
    }

    fn raise<T>(&self, outcome: Result<T>) -> PyResult<T> {
        if let (Err(error), Some(state)) = (&outcome, self.state.get()) {
            let mut known = lock(&state.known);
            if !matches!(*known, KnownFailure::Ended) {
                *known = KnownFailure::Raised(error.clone());
            }
        }
        outcome.or_raise()
    }

    /// Runs a call that may wait for a peer, without the GIL. Ctrl-C aborts the buffer.
    pub fn wait<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&AnyBuffer) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.get()?;
        if !is_main_thread() {
            return self.raise(py.detach(move || work(&inner)));
        }
        let theirs = inner.clone();
        let promise = self.state()?.worker.start(move || work(&theirs));
        let outcome = promise.wait_or_stop(py, || on!(&*inner, |buffer| buffer.abort()));
        self.raise(outcome.inspect_err(|_| self.set_known(KnownFailure::Ended))?)
    }

    /// Runs an operation. On a GPU that only queues it, and on the CPU this is `wait`.
    pub fn run(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&AnyBuffer) -> Result<()> + Send + 'static,
    ) -> PyResult<()> {
        if !self.is_on_gpu {
            return self.wait(py, work);
        }
        let inner = self.get()?;
        self.raise(py.detach(move || work(&inner)))
    }

    /// Like [`run`](Self::run), for a call that receives from `source`.
    pub fn run_receive(
        &self,
        py: Python<'_>,
        source: Source,
        options: Options,
        work: impl FnOnce(&AnyBuffer) -> Result<()> + Send + 'static,
    ) -> PyResult<()> {
        let inner = self.get()?;
        self.update_receives(|receives| on!(&*inner, |it| receives.add(it, source, options)))?;
        self.run(py, work)
            .inspect_err(|_| _ = self.update_receives(|receives| receives.undo(source)))
    }

    /// Like [`run`](Self::run), for a call whose errors the library gives to all ranks.
    pub fn run_collective(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&AnyBuffer) -> Result<()> + Send + 'static,
    ) -> PyResult<()> {
        on_all_ranks(py, self.run(py, work))
    }

    /// Like [`wait`](Self::wait), for a call whose errors the library gives to all ranks.
    pub fn wait_collective<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&AnyBuffer) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        on_all_ranks(py, self.wait(py, work))
    }
}

#[pymethods]
impl Buffer {
    /// False once the buffer is closed, and in a forked child.
    fn is_open(&self) -> bool {
        self.get_if_open().is_some()
    }

    fn check_open(&self) -> PyResult<()> {
        self.get().map(drop)
    }

    /// The first step of `close`: waits for the stream if it is given, and raises a failure that no
    /// call has.
    fn await_last_calls(&self, py: Python<'_>, options: Option<Options>) -> PyResult<()> {
        let Some((inner, state)) = self.get_if_open().zip(self.state.get()) else { return Ok(()) };
        let others = lock(&state.receives).take().unwrap_or_default().of_other_threads();
        if self.has_known_failure(&inner) {
            return Ok(());
        }
        let Some(options) = options else { return self.status() };
        if self.wait(py, work!(|it| others.await_other_calls(it, options)))? {
            return Ok(());
        }
        let reason = "the buffer is closed with calls that have not run, since they were queued \
                      behind another thread's receive: give that thread a stream of its own";
        Err(of_class("AbortedError", reason.into()))
    }

    /// Closes the buffer, which ends other threads' waits, and drops it when they are over.
    fn release(&self, py: Python<'_>) {
        let Some(inner) = self.state.get().and_then(|state| lock(&state.inner).take()) else {
            return;
        };
        py.detach(move || on!(&*inner, |it| it.close()));
        logging::flush(py);
    }

    /// The rank, the number of rank slots, and the default SM budget.
    fn rank_info(&self) -> PyResult<(usize, usize, usize)> {
        Ok(on!(&*self.get()?, |it| (it.rank(), it.num_ranks(), it.num_sms())))
    }

    fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    fn name(&self) -> PyResult<Option<String>> {
        Ok(on!(&*self.get()?, |it| it.name().map(Into::into)))
    }

    fn job_rank(&self, rank: usize) -> PyResult<Option<usize>> {
        Ok(on!(&*self.get()?, |it| it.job_rank(rank)))
    }

    /// The epoch's number, or `None` once the buffer is closed and in a forked child.
    fn epoch(&self) -> Option<u64> {
        Some(on!(&*self.get_if_open()?, |it| it.epoch()))
    }

    /// The host and the route of each active rank.
    fn ranks(&self) -> PyResult<BTreeMap<usize, (String, String)>> {
        let ranks = on!(&*self.get()?, |it| it.ranks()).into_iter();
        Ok(ranks.map(|(rank, info)| (rank, (info.host, info.route.to_string()))).collect())
    }

    fn is_all_mapped(&self) -> PyResult<bool> {
        on!(&*self.get()?, |it| it.is_all_mapped()).or_raise()
    }

    fn status(&self) -> PyResult<()> {
        self.raise(on!(&*self.get()?, |it| it.status()))
    }

    fn mark_state_loaded(&self) -> PyResult<()> {
        on!(&*self.get()?, |it| it.mark_state_loaded()).or_raise()
    }

    fn completed(&self) -> PyResult<u64> {
        on!(&*self.get()?, |it| it.completed(Channel::Collectives)).or_raise()
    }

    fn history(&self) -> PyResult<Vec<String>> {
        Ok(on!(&*self.get()?, |it| it.history()).iter().map(ToString::to_string).collect())
    }

    fn set_timeout(&self, timeout: f64) -> PyResult<()> {
        on!(&*self.get()?, |it| it.set_timeout(seconds("timeout", timeout)?));
        Ok(())
    }

    fn set_stop_delay(&self, delay: f64) -> PyResult<()> {
        on!(&*self.get()?, |it| it.set_stop_delay(seconds("delay", delay)?));
        Ok(())
    }

    fn abort(&self) -> PyResult<()> {
        on!(&*self.get()?, |it| it.abort());
        self.set_known(KnownFailure::Ended);
        Ok(())
    }

    /// Fails a collective call on all ranks. A closed buffer has no peer to tell.
    fn refuse(&self, py: Python<'_>, reason: &Bound<'_, PyString>) -> PyResult<()> {
        self.state()?;
        if let Some(inner) = self.get_if_open() {
            let reason = reason.to_string_lossy();
            py.detach(move || on!(&*inner, |it| it.refuse(reason)));
            self.set_known(KnownFailure::Ended);
        }
        Ok(())
    }

    /// Waits for the eager calls on all streams, and closes the buffer.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, work!(|it| it.finish()))
    }

    fn synchronize(&self, py: Python<'_>, options: Options) -> PyResult<()> {
        self.wait(py, work!(|it| it.synchronize(options.call())))
    }
}
