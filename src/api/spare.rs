//! `Spare`: a process that stands by to replace a lost rank, and what it gets when it does.

use std::fmt;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::buffer::ElasticBuffer;
use crate::base::{
    Deadline, Error, ErrorKind, MAX_JOB_RANKS, ProcessLocal, Result, check_rank, env,
};
use crate::bootstrap::{IS_SPARE, UniqueId};
use crate::comm::{Communicator, LocalConfig};
use crate::device::{Backend, Host, Open};
use crate::group::{GridGroups, Group};
use crate::job::{Placed, Recovered, stand_by};

/// A process that stands by until a [job](crate::Job) has a vacant place, and then takes it with
/// all the groups and buffers of the rank that was lost.
///
/// ```no_run
/// # use elastic_buffer::*;
/// let (group, buffer, step) = match Spare::from_env()? {
///     Some(spare) => {
///         let mut place = spare.join(Cuda::new(spare.local_rank())?)?;
///         let buffer = place.take_buffer("model")?;
///         (place.group, buffer, place.recovered.steps.unwrap_or(0))
///     }
///     None => {
///         let group = Group::from_env()?;
///         let cuda = Cuda::new(group.local_rank())?;
///         let buffer = ElasticBuffer::builder(&group).name("model").build(cuda)?;
///         (group, buffer, 0)
///     }
/// };
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Spare {
    id: UniqueId,
    rank: Option<usize>,
    local_rank: Option<usize>,
    timeout: Duration,
    allow_capture: bool,
    is_cancelled: AtomicBool,
    has_had_place: AtomicBool,
    /// The socket at which the launcher learns that this process has got a place.
    notify: Option<String>,
}

impl Spare {
    /// A spare for the job that [accepts spares](crate::Job::accept_spares) at `id`. It may start
    /// before the job does.
    pub fn new(id: &UniqueId) -> Self {
        Self {
            id: *id,
            rank: None,
            local_rank: None,
            timeout: Duration::MAX,
            allow_capture: false,
            is_cancelled: AtomicBool::new(false),
            has_had_place: AtomicBool::new(false),
            notify: None,
        }
    }

    /// The spare that this process was started as, or `None` on one of a job's initial ranks. It
    /// reads `EBUF_SPARE`, `EBUF_SPARE_ID` and `EBUF_LOCAL_RANK`, which `ebuf run` sets.
    pub fn from_env() -> Result<Option<Self>> {
        if env::text(IS_SPARE).is_none() {
            return Ok(None);
        }
        let no_id = || Error::invalid(format!("{IS_SPARE} is set, but EBUF_SPARE_ID is not"));
        let id = UniqueId::of_spares()?.ok_or_else(no_id)?;
        let local_rank = env::number("EBUF_LOCAL_RANK", 0..=u16::MAX)?.map(usize::from);
        Ok(Some(Self { local_rank, notify: env::text("EBUF_SPARE_NOTIFY"), ..Self::new(&id) }))
    }

    /// Takes only this rank's place. By default a spare takes any, and first one on its own host.
    #[must_use]
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// How long to stand by; by default for ever.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lets the calls of this spare's buffers be captured in CUDA graphs.
    ///
    /// # Safety
    /// As for [`Builder::allow_capture`](crate::Builder::allow_capture).
    #[must_use]
    pub unsafe fn allow_capture(self) -> Self {
        Self { allow_capture: true, ..self }
    }

    /// The number by which this process chooses its GPU: its launcher's, or 0.
    pub fn local_rank(&self) -> usize {
        self.local_rank.unwrap_or(0)
    }

    /// Makes [`join`](Self::join) return [`Aborted`](ErrorKind::Aborted), unless the job has already
    /// offered a place. Any thread may call it.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Stands by until [`Job::recover`](crate::Job::recover) gives this process a place, and returns
    /// when that call does. It opens `backend` first, so do all else that takes time before this.
    ///
    /// Its buffers have the settings of those of the lost rank. Any that were on the host back end
    /// are so here too.
    pub fn join<B: Backend + Clone>(&self, backend: B) -> Result<Place> {
        self.rank.map_or(Ok(()), |rank| check_rank(rank, MAX_JOB_RANKS))?;
        let mut ready = Some(backend.clone().open()?.0);
        let mut open = |name: &str| match name {
            "host" if B::TUNING != Host::TUNING => Ok(Host::new().open()?.0),
            _ => ready.take().map_or_else(|| Ok(backend.clone().open()?.0), Ok),
        };
        let adjust = |config: &mut LocalConfig| {
            config.allow_capture = self.allow_capture;
            config.host = env::text("EBUF_HOST").or(config.host.take());
        };
        let deadline = Deadline::after(self.timeout);
        let keep_waiting = || match deadline.remaining() {
            _ if self.is_cancelled.load(Relaxed) => Err(ErrorKind::Aborted.into()),
            Some(_) => Ok(()),
            None => Err(ErrorKind::NeverPlaced { waited: self.timeout }.into()),
        };
        let Placed { mut groups, buffers, recovered } =
            stand_by((&self.id, self.rank, self.local_rank), &keep_waiting, &adjust, &mut open)?;
        // The launcher listens only until it has been told once.
        let is_first = !self.has_had_place.swap(true, Relaxed);
        if let Err(error) = self.notify.as_deref().filter(|_| is_first).map_or(Ok(()), notify) {
            tracing::warn!(%error, "the launcher cannot be told that this spare has a place");
        }
        Ok(Place {
            group: groups.remove(0),
            recovered,
            groups,
            buffers: ProcessLocal::new(buffers),
        })
    }
}

fn notify(name: &str) -> std::io::Result<()> {
    UnixDatagram::unbound()?
        .send_to_addr(b"placed", &SocketAddr::from_abstract_name(name)?)
        .map(drop)
}

/// What a [`Spare`] gets. Take every buffer before dropping this: the rank leaves those that remain.
///
/// The buffers hold no data yet. Get their symmetric tensors with [`adopt`](ElasticBuffer::adopt),
/// and a peer's values with [`copy_state`](ElasticBuffer::copy_state).
#[non_exhaustive]
pub struct Place {
    /// The group of the whole job, in which this process has the lost rank's number.
    pub group: Group,
    /// What the job's recovery gave on this rank.
    pub recovered: Recovered,
    /// The other groups that the lost rank had, oldest first.
    pub groups: Vec<Group>,
    buffers: ProcessLocal<Vec<Arc<Communicator>>>,
}

impl Place {
    /// The [names](crate::Builder::name) of the buffers that have not been taken, oldest first.
    pub fn buffer_names(&self) -> Vec<Option<String>> {
        self.buffers.iter().map(|comm| comm.name.clone()).collect()
    }

    /// Takes the oldest buffer with this name, or with `None` the oldest without one.
    pub fn take_buffer<'a, B: Backend>(
        &mut self,
        name: impl Into<Option<&'a str>>,
    ) -> Result<ElasticBuffer<B>> {
        let name = name.into();
        let index = self.buffers.get()?.iter().position(|comm| comm.name.as_deref() == name);
        let Some(index) = index else {
            let show = |name: Option<&str>| {
                name.map_or("one without a name".into(), |name| format!("{name:?}"))
            };
            let others = Vec::from_iter(self.buffers.iter().map(|comm| show(comm.name.as_deref())));
            let (name, others) = (show(name), others.join(", "));
            return Err(Error::invalid(format!(
                "of this place's buffers [{others}], none is {name}"
            )));
        };
        if self.buffers[index].persistent.layout().sizes.tuning != B::TUNING {
            return Err(Error::invalid("that buffer is on the other back end"));
        }
        Ok(ElasticBuffer::new(self.buffers.remove(index)))
    }

    /// Takes the three groups of the latest [`Group::grid`] out of [`groups`](Self::groups). It is
    /// `None` if the lost rank no longer had them all.
    pub fn take_grid(&mut self) -> Option<GridGroups> {
        GridGroups::take_from(&mut self.groups)
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Place")
            .field("group", &self.group)
            .field("buffers", &self.buffer_names())
            .finish_non_exhaustive()
    }
}
