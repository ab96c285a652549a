//! A buffer on either back end.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use elastic_buffer::{
    Along, Change, Channel, Cuda, ElasticBuffer, Epoch, Error, Host, Result, RmsNorm, Symmetric,
    UniqueId,
};
use pyo3::prelude::*;

use crate::arguments::{Options, Raw, reduce_op, seconds};
use crate::error::{OrRaise, invalid};
use crate::moe::{Routing, Side};
use crate::setup::{self, Origin, Settings};
use crate::waiting::{Worker, is_main_thread};

pub enum Either<H, C> {
    Host(H),
    Cuda(C),
}

/// Applies one expression to whichever it is.
macro_rules! on {
    ($either:expr, |$it:ident| $body:expr) => {
        match $either {
            $crate::buffer::Either::Host($it) => $body,
            $crate::buffer::Either::Cuda($it) => $body,
        }
    };
}
pub(crate) use on;

/// A closure of that, which owns what it uses.
macro_rules! work {
    (|$it:ident| $body:expr) => {
        move |either: &AnyBuffer| on!(either, |$it| $body)
    };
}

type AnyBuffer = Either<ElasticBuffer<Host>, ElasticBuffer<Cuda>>;
/// Its number; the active, lost and joined ranks; and each peer with the tensors sent and received.
type EpochRow = (u64, Vec<usize>, Vec<usize>, Vec<usize>, Vec<(usize, u64, u64)>);
/// A dimension, the input's shape, and each rank's size if they differ.
type Cut = (isize, Vec<usize>, Option<Vec<usize>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn epoch_row(epoch: Epoch) -> EpochRow {
    let queues = epoch.queues.iter().map(|to| (to.peer, to.sent.tensors, to.received.tensors));
    (epoch.number, epoch.active, epoch.lost, epoch.joined, queues.collect())
}

fn along((dim, shape, sizes): &Cut) -> Along<'_> {
    sizes.iter().fold(Along::dim(*dim, shape), |along, sizes| along.uneven(sizes))
}

/// A symmetric tensor's bytes, which are freed with this.
#[pyclass(frozen)]
pub struct Allocation(Either<Symmetric<u8, Host>, Symmetric<u8, Cuda>>);

#[pymethods]
impl Allocation {
    fn address(&self) -> usize {
        on!(&self.0, |tensor| tensor.as_ptr() as usize)
    }

    fn peer_address(&self, rank: usize) -> Option<usize> {
        on!(&self.0, |tensor| tensor.peer_ptr(rank).map(|address| address as usize))
    }
}

#[pyclass(frozen)]
pub struct Buffer {
    /// `None` once it is closed.
    inner: Mutex<Option<Arc<AnyBuffer>>>,
    is_on_gpu: bool,
    worker: Worker,
    /// The buffer's failure, when the caller last heard of an error or caused one.
    known: Mutex<Option<Error>>,
}

impl Buffer {
    pub fn of(inner: AnyBuffer) -> PyResult<Self> {
        let is_on_gpu = matches!(inner, Either::Cuda(_));
        let inner = Mutex::new(Some(Arc::new(inner)));
        Ok(Self { inner, is_on_gpu, worker: Worker::new()?, known: Mutex::default() })
    }

    pub fn get(&self) -> PyResult<Arc<AnyBuffer>> {
        let inner = lock(&self.inner).clone();
        inner.ok_or_else(|| invalid("the buffer is closed".into()))
    }

    fn failure(&self) -> Option<Error> {
        on!(&*self.get().ok()?, |it| it.status()).err()
    }

    fn note_failure(&self) {
        *lock(&self.known) = self.failure();
    }

    fn raise<T>(&self, outcome: Result<T>) -> PyResult<T> {
        outcome.inspect_err(|_| self.note_failure()).or_raise()
    }

    /// For a call that may wait for a peer. Ctrl-C aborts the buffer.
    fn wait<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&AnyBuffer) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.get()?;
        if !is_main_thread() {
            return self.raise(py.detach(move || work(&inner)));
        }
        let theirs = inner.clone();
        let promise = self.worker.start(move || work(&theirs));
        let outcome = promise.wait_or_stop(py, || on!(&*inner, |buffer| buffer.abort()));
        self.raise(outcome.inspect_err(|_| self.note_failure())?)
    }

    /// For an operation, which on a GPU is only queued.
    fn run(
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
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(
        py: Python<'_>,
        origin: Origin,
        gpu: Option<usize>,
        settings: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        setup::build(py, origin, gpu, Settings::read(settings))
    }

    /// Drops the buffer, as soon as no call on another thread has it.
    fn release(&self, py: Python<'_>) {
        let inner = lock(&self.inner).take();
        py.detach(|| drop(inner));
    }

    /// The rank, the number of places, and the default SM budget.
    fn place(&self) -> PyResult<(usize, usize, usize)> {
        Ok(on!(&*self.get()?, |it| (it.rank(), it.num_ranks(), it.num_sms())))
    }

    /// The host and the route of each active rank.
    fn ranks(&self) -> PyResult<BTreeMap<usize, (String, String)>> {
        let ranks = on!(&*self.get()?, |it| it.ranks()).into_iter();
        Ok(ranks.map(|(rank, info)| (rank, (info.host, info.route.to_string()))).collect())
    }

    fn status(&self) -> PyResult<()> {
        self.raise(on!(&*self.get()?, |it| it.status()))
    }

    /// Whether the buffer has failed, and the caller has been told.
    fn has_known_failure(&self) -> bool {
        self.failure().is_some_and(|failure| lock(&self.known).as_ref() == Some(&failure))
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

    fn abort(&self) -> PyResult<()> {
        on!(&*self.get()?, |it| it.abort());
        self.note_failure();
        Ok(())
    }

    fn refuse(&self, reason: &str) -> PyResult<()> {
        on!(&*self.get()?, |it| it.refuse(reason));
        self.note_failure();
        Ok(())
    }

    fn synchronize(&self, py: Python<'_>, how: Options) -> PyResult<()> {
        self.wait(py, work!(|it| it.synchronize(how.call())))
    }

    fn suspend(&self, py: Python<'_>, how: Options) -> PyResult<()> {
        self.wait(py, work!(|it| it.suspend(how.call())))
    }

    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, work!(|it| it.resume()))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<EpochRow> {
        self.wait(py, work!(|it| it.recover())).map(epoch_row)
    }

    fn change(
        &self,
        py: Python<'_>,
        admit: Option<(usize, Vec<u8>)>,
        remove: Vec<usize>,
        peers: Option<Vec<usize>>,
        pipeline: Option<(usize, usize)>,
        collectives: Option<usize>,
    ) -> PyResult<EpochRow> {
        let mut change = remove.into_iter().fold(Change::new(), Change::remove);
        change = peers.into_iter().fold(change, Change::peers);
        change = collectives.into_iter().fold(change, Change::collectives);
        if let Some((max_tensor_bytes, window)) = pipeline {
            change = change.pipeline(max_tensor_bytes, window);
        }
        if let Some((rank, id)) = admit {
            change = change.admit(rank, &UniqueId::from_bytes(&id).or_raise()?);
        }
        self.wait(py, work!(|it| it.change(&change))).map(epoch_row)
    }

    fn alloc(&self, py: Python<'_>, bytes: usize, adopt: bool) -> PyResult<Allocation> {
        let take = move |either: &AnyBuffer| match either {
            Either::Host(it) => {
                if adopt { it.adopt(bytes) } else { it.alloc(bytes) }.map(Either::Host)
            }
            Either::Cuda(it) => {
                if adopt { it.adopt(bytes) } else { it.alloc(bytes) }.map(Either::Cuda)
            }
        };
        self.wait(py, take).map(Allocation)
    }

    fn barrier(&self, py: Python<'_>, how: Options) -> PyResult<()> {
        self.run(py, work!(|it| it.barrier(how.call())))
    }

    fn all_reduce(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        op: &str,
        how: Options,
    ) -> PyResult<()> {
        let op = reduce_op(op)?;
        self.run(py, work!(|it| it.all_reduce(&from.0, &mut to.0, op, how.call())))
    }

    fn all_reduce_rms_norm(
        &self,
        py: Python<'_>,
        tensors: [Raw; 4],
        epsilon: f32,
        how: Options,
    ) -> PyResult<()> {
        let [Raw(from), Raw(mut to), Raw(mut residual), Raw(weight)] = tensors;
        self.run(
            py,
            work!(|it| {
                let norm = RmsNorm::new(&mut residual, &weight, epsilon);
                it.all_reduce_rms_norm(&from, &mut to, norm, how.call())
            }),
        )
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        cut: Cut,
        how: Options,
    ) -> PyResult<()> {
        self.run(py, work!(|it| it.all_gather(&from.0, &mut to.0, along(&cut), how.call())))
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        op: &str,
        cut: Cut,
        how: Options,
    ) -> PyResult<()> {
        let op = reduce_op(op)?;
        self.run(py, work!(|it| it.reduce_scatter(&from.0, &mut to.0, op, along(&cut), how.call())))
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        mut tensor: Raw,
        root: usize,
        how: Options,
    ) -> PyResult<()> {
        self.run(py, work!(|it| it.broadcast(&mut tensor.0, root, how.call())))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        mut tensor: Raw,
        op: &str,
        root: usize,
        how: Options,
    ) -> PyResult<()> {
        let op = reduce_op(op)?;
        self.run(py, work!(|it| it.reduce(&mut tensor.0, op, root, how.call())))
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        from: Raw,
        mut to: Raw,
        lens: Option<[Vec<usize>; 2]>,
        how: Options,
    ) -> PyResult<()> {
        self.run(
            py,
            work!(|it| match &lens {
                Some([sent, got]) =>
                    it.all_to_all_uneven(&from.0, sent, &mut to.0, got, how.call()),
                None => it.all_to_all(&from.0, &mut to.0, how.call()),
            }),
        )
    }

    fn pp_send(&self, py: Python<'_>, tensor: Raw, to: usize, how: Options) -> PyResult<()> {
        self.run(py, work!(|it| it.pp_send(&tensor.0, to, how.call())))
    }

    fn pp_recv(&self, py: Python<'_>, mut tensor: Raw, from: usize, how: Options) -> PyResult<()> {
        self.run(py, work!(|it| it.pp_recv(&mut tensor.0, from, how.call())))
    }

    fn send_recv(
        &self,
        py: Python<'_>,
        send: Raw,
        to: usize,
        mut recv: Raw,
        from: usize,
        how: Options,
    ) -> PyResult<()> {
        self.run(py, work!(|it| it.send_recv(&send.0, to, &mut recv.0, from, how.call())))
    }

    fn pp_clear_error(&self, py: Python<'_>, from: usize, how: Options) -> PyResult<()> {
        self.wait(py, work!(|it| it.pp_clear_error(from, how.call())))
    }

    fn pp_set_config(
        &self,
        py: Python<'_>,
        max_tensor_bytes: usize,
        window: usize,
    ) -> PyResult<()> {
        self.wait(py, work!(|it| it.pp_set_config(max_tensor_bytes, window)))
    }

    /// A handle's length, and where its tokens' rows begin.
    fn moe_handle(&self, routing: Routing) -> PyResult<(usize, usize)> {
        let routing = &routing.get();
        on!(&*self.get()?, |it| Ok((
            it.moe_handle_len(routing).or_raise()?,
            it.moe_handle_rows(routing).or_raise()?.start
        )))
    }

    fn dispatch_send(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        side: Side,
        how: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run(
            py,
            work!(|it| it.dispatch_send(&routing, &mut handle.0, side.dispatch_in(), how.call())),
        )
    }

    /// The tokens that come, and those for each expert.
    fn dispatch_counts(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        how: Options,
    ) -> PyResult<(usize, Vec<usize>)> {
        let routing = routing.get();
        let counts =
            self.wait(py, work!(|it| it.dispatch_counts(&routing, &mut handle.0, how.call())))?;
        Ok((counts.from_rank.iter().sum(), counts.for_expert))
    }

    fn dispatch_recv(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        mut side: Side,
        how: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run(
            py,
            work!(|it| it.dispatch_recv(&routing, &mut handle.0, side.dispatch_out(), how.call())),
        )
    }

    fn combine_send(
        &self,
        py: Python<'_>,
        routing: Routing,
        handle: Raw,
        side: Side,
        how: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run(
            py,
            work!(|it| it.combine_send(&routing, &handle.0, side.combine_in(), how.call())),
        )
    }

    fn combine_recv(
        &self,
        py: Python<'_>,
        routing: Routing,
        handle: Raw,
        mut side: Side,
        how: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run(
            py,
            work!(|it| it.combine_recv(&routing, &handle.0, side.combine_out(), how.call())),
        )
    }
}
