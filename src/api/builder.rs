//! `Builder`: a buffer's settings, and their checks.

use std::marker::PhantomData;
use std::time::Duration;

use super::buffer::ElasticBuffer;
use super::footprint::Footprint;
use super::settings::{Moe, Pipeline};
use crate::base::{
    DEFAULT_TIMEOUT, Error, Label, RankSet, Reduction, Result, Scale, check_rank, env,
};
use crate::bootstrap::{UniqueId, random};
use crate::coll::{Link, LinkKind, LinkSpeed};
use crate::comm::{EpochConfig, LocalConfig, RankRoutes, SharedConfig, init, join};
use crate::device::Backend;
use crate::group::Group;
use crate::membership::DEFAULT_SILENCE_LIMIT;
use crate::memory::{BufferSizes, P2pPeers};
use crate::message::Limits;
use crate::transport::Transport;

/// What keeps this rank from mapping the memory of its peers' GPUs.
const P2P_VARIABLES: [&str; 2] = ["EBUF_P2P", "NCCL_P2P_DISABLE"];

/// The most rank slots of a buffer.
pub const MAX_BUFFER_RANKS: usize = crate::protocol::abi::MAX_RANKS;
const MAX_NAME_BYTES: usize = 64;
const DEFAULT_TRAP_GRACE: Duration = Duration::from_secs(10);
/// Ten times the shortest heartbeat period.
const MIN_SILENCE_LIMIT: Duration = Duration::from_millis(100);

/// The settings of an [`ElasticBuffer`]. All ranks must give the same, except where it says so.
#[derive(Debug)]
#[must_use]
pub struct Builder<'g, B> {
    origin: Origin<'g>,
    name: Option<String>,
    capacity: Option<usize>,
    pipeline: Option<Pipeline>,
    moe: Option<Moe>,
    collectives_bytes: usize,
    all_pairs: bool,
    windows_bytes: usize,
    heap_bytes: usize,
    host_heap_bytes: usize,
    trace_bytes: usize,
    transport: Transport,
    reduction: Reduction,
    silence_limit: Duration,
    pub(super) local_config: LocalConfig,
    /// Only tests change `first_count` and `queue_depth`.
    pub(super) first_count: u64,
    pub(super) queue_depth: usize,
    backend: PhantomData<B>,
}

/// How the rank comes into the job.
#[derive(Debug)]
enum Origin<'g> {
    Initial(&'g Group),
    Newcomer(usize, UniqueId),
}

impl<'g, B: Backend> Builder<'g, B> {
    pub(crate) fn new(group: &'g Group) -> Self {
        Self { name: group.axis().map(Into::into), ..Self::of(Origin::Initial(group)) }
    }

    pub(crate) fn for_newcomer(rank: usize, id: &UniqueId) -> Self {
        Self::of(Origin::Newcomer(rank, *id))
    }

    fn of(origin: Origin<'g>) -> Self {
        Self {
            origin,
            name: None,
            capacity: None,
            pipeline: None,
            moe: None,
            collectives_bytes: 0,
            all_pairs: false,
            windows_bytes: 0,
            heap_bytes: 0,
            host_heap_bytes: 0,
            trace_bytes: 1 << 20,
            transport: Transport::default(),
            reduction: Reduction::default(),
            silence_limit: DEFAULT_SILENCE_LIMIT,
            local_config: LocalConfig {
                host: env::text("EBUF_HOST"),
                num_sms: None,
                allow_capture: false,
                timeout: DEFAULT_TIMEOUT,
                limits: Limits::default(),
                trap_grace: DEFAULT_TRAP_GRACE,
                // `check_local_config` reports a bad value of these two.
                uses_peer_access: env::is_off(P2P_VARIABLES) != Ok(true),
                link_speed: given_link_speed().unwrap_or(None),
                unmappable: RankSet::default(),
                lost_writes: RankSet::default(),
            },
            first_count: 0,
            queue_depth: 4096,
            backend: PhantomData,
        }
    }

    /// The name by which errors, logs, traces and [spares](crate::Place::take_buffer) know the
    /// buffer, of 1 to 64 bytes. On a [grid](Group::grid)'s group it is by default `tensor`,
    /// `pipeline` or `expert`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How many rank slots the buffer has, up to 1,024; by default as many as the group has ranks.
    /// Those beyond the group's ranks are spare, for [newcomers](ElasticBuffer::newcomer).
    pub fn capacity(self, num_ranks: usize) -> Self {
        Self { capacity: Some(num_ranks), ..self }
    }

    /// Makes room for pipeline messages.
    pub fn pipeline(self, pipeline: Pipeline) -> Self {
        Self { pipeline: Some(pipeline), ..self }
    }

    /// Makes room for dispatch and combine.
    pub fn moe(self, moe: Moe) -> Self {
        Self { moe: Some(moe), ..self }
    }

    /// The size of the collectives' workspace. Larger tensors pass through it in chunks, so it
    /// limits only speed. 16 MiB is plenty; a barrier needs none.
    pub fn collectives(self, bytes: usize) -> Self {
        Self { collectives_bytes: bytes, ..self }
    }

    /// Links every two ranks of a buffer that has more than 64, as smaller ones always are.
    ///
    /// Otherwise a rank is linked to its host's ranks, its pipeline peers and at most five others.
    /// Between hosts, these calls then are refused: all-to-all, gather, scatter and fetch; reductions
    /// with a factor, of 8-bit floats, or an average of integers; and a call that names its algorithm.
    /// [`moe`](Self::moe), [`messages`](Self::messages) and [`Reduction::RankOrder`] imply this.
    pub fn all_pairs(self) -> Self {
        Self { all_pairs: true, ..self }
    }

    /// The memory for [`ElasticBuffer::send`] and [`ElasticBuffer::recv`]. Each rank slot gets an
    /// equal part of it, its *window*. Larger messages pass through that in chunks, so it limits
    /// only speed, and how far a sender can be ahead. 32 MiB is plenty.
    pub fn messages(self, bytes: usize) -> Self {
        Self { windows_bytes: bytes, ..self }
    }

    /// The size of the heap in which [`ElasticBuffer::alloc`] puts symmetric tensors, each at a
    /// multiple of 256 bytes.
    pub fn heap(self, bytes: usize) -> Self {
        Self { heap_bytes: bytes, ..self }
    }

    /// The size of a further part of the heap, for [`ElasticBuffer::alloc_on_host`]. On a GPU it is
    /// pinned host memory behind GPU addresses, which needs a driver for CUDA 12.2.
    pub fn host_heap(self, bytes: usize) -> Self {
        Self { host_heap_bytes: bytes, ..self }
    }

    /// The device memory in which a [`Profiler`](crate::Profiler) keeps the latest operations, 64
    /// bytes each, shared equally among the channels. It is 1 MiB by default and at most 1 GiB.
    pub fn trace(self, bytes: usize) -> Self {
        Self { trace_bytes: bytes, ..self }
    }

    /// The most that a [dictionary or an object](crate::dict) may hold. Ranks may differ in it.
    pub fn message_limits(mut self, limits: Limits) -> Self {
        self.local_config.limits = limits;
        self
    }

    /// Which routes to use.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Treats this rank as running on the host of that name, so that one machine can simulate
    /// several. Ranks with different names reach each other only over the network. The default is
    /// `EBUF_HOST`, if set.
    pub fn host(mut self, name: impl Into<String>) -> Self {
        self.local_config.host = Some(name.into());
        self
    }

    /// What reductions guarantee about the order in which they sum.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The longest that one wait for a peer may last; 100 s by default. Ranks may differ in it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.local_config.timeout = timeout;
        self
    }

    /// How long a rank may send no heartbeat before it counts as
    /// [unreachable](crate::ErrorKind::PeerUnreachable): 10 s by default, and at least 0.1 s. A
    /// rank that is only busy keeps sending them.
    pub fn silence_limit(self, silence_limit: Duration) -> Self {
        Self { silence_limit, ..self }
    }

    /// The SM budget of calls that set none. By default it is 32, or an equal part of the GPU if
    /// ranks share one and that is less. Ranks may differ in it.
    pub fn num_sms(mut self, num_sms: usize) -> Self {
        self.local_config.num_sms = Some(num_sms);
        self
    }

    /// Makes a queued operation that fails stop all work in its CUDA context, with the cause in the
    /// log. The next synchronisation then returns an error before the CPU can read the operation's
    /// outputs, and the process cannot recover. It is for an interface whose callers never ask for
    /// the [status](ElasticBuffer::status). Ranks may differ in it.
    ///
    /// By default work is stopped only once it has run on the failed buffer for 10 s, and no call
    /// has returned the failure.
    pub fn stop_on_failure(mut self) -> Self {
        self.local_config.trap_grace = Duration::ZERO;
        self
    }

    /// Lets calls be captured in CUDA graphs. Ranks may differ in it.
    ///
    /// # Safety
    /// A replay uses the tensors of the captured calls without borrowing them. They and the buffer
    /// must outlive every replay, and during a replay the tensors must meet the conditions of
    /// [`RawTensor::new`](crate::RawTensor::new). No thread may begin or end a capture on a stream
    /// while another makes a call on it.
    pub unsafe fn allow_capture(mut self) -> Self {
        self.local_config.allow_capture = true;
        self
    }

    /// The exact memory that [`build`](Self::build) would take on this rank. It allocates nothing
    /// and needs no peer, so under [`Transport::Auto`] it assumes that every peer on this host can
    /// be mapped. With GPUDirect, the data of proxied peers moves from the pinned bytes to the
    /// device's. On a newcomer it is an error, since the job decides the sizes.
    pub fn size_hint(&self) -> Result<Footprint> {
        let Origin::Initial(group) = self.origin else {
            return Err(Error::unsupported("a newcomer gets its sizes from the job that it joins"));
        };
        let layout = self
            .config(group)
            .and_then(|config| Ok(config.layout(group.rank(), group.control()?.active())));
        layout.map(|layout| Footprint::of(&layout)).map_err(|error| error.on(group.rank()))
    }

    /// Allocates the buffer and connects it to its peers. This is collective: it succeeds on all
    /// ranks, or fails on all with the same error.
    pub fn build(self, backend: B) -> Result<ElasticBuffer<B>> {
        let local_config = self.local_config.clone();
        let (rank, comm) = match &self.origin {
            Origin::Initial(group) => {
                (group.rank(), init::init(group, self.config(group), local_config, backend))
            }
            Origin::Newcomer(rank, id) => {
                let peers = self.pipeline.as_ref().and_then(|pipeline| pipeline.peers.as_deref());
                let peers = self.check_local_config().map(|()| peers);
                (*rank, join::join((*rank, id), peers, local_config, backend))
            }
        };
        let label = match self.origin {
            Origin::Initial(group) => {
                let job_ranks = group.global_ranks().iter().copied().map(Some).collect();
                Label { name: self.name.filter(|name| name.len() <= MAX_NAME_BYTES), job_ranks }
            }
            Origin::Newcomer(..) => Label::default(),
        };
        comm.map(ElasticBuffer::new).map_err(|error| error.on(rank).labelled(&label))
    }

    fn check_local_config(&self) -> Result<()> {
        if self.local_config.num_sms == Some(0) {
            return Err(Error::invalid("num_sms must be at least 1"));
        }
        env::is_off(P2P_VARIABLES).and(given_link_speed()).and(self.local_config.limits.check())
    }

    /// Checks an initial rank's settings, and returns its configuration. The routes in it are a
    /// prediction, which set-up replaces with what it finds.
    fn config(&self, group: &Group) -> Result<EpochConfig> {
        let (rank, num_initial) = (group.rank(), group.num_ranks());
        let capacity = self.capacity.unwrap_or(num_initial);
        self.check_local_config()?;
        if capacity < num_initial {
            return Err(Error::invalid(format!(
                "a capacity of {capacity} is less than the group's {num_initial} ranks"
            )));
        }
        if capacity > MAX_BUFFER_RANKS {
            return Err(Error::invalid(format!(
                "a buffer has 1 to {MAX_BUFFER_RANKS} ranks, not {capacity}: split the group"
            )));
        }
        if let Some(bytes) = self
            .name
            .as_ref()
            .map(String::len)
            .filter(|bytes| !(1..=MAX_NAME_BYTES).contains(bytes))
        {
            return Err(Error::invalid(format!(
                "a name has 1 to {MAX_NAME_BYTES} bytes, not {bytes}"
            )));
        }
        if self.moe.is_some_and(|moe| moe.slabs.batches == 0) {
            return Err(Error::invalid("the MoE's batches must be at least 1"));
        }
        if self.silence_limit < MIN_SILENCE_LIMIT {
            return Err(Error::invalid(format!(
                "silence_limit must be at least {MIN_SILENCE_LIMIT:?}"
            )));
        }
        let mut rank_routes = vec![RankRoutes::default(); capacity];
        if let Some(Pipeline { slots, peers }) = &self.pipeline {
            slots.check()?;
            let ring = [group.prev_rank(), group.next_rank()];
            let peers = peers.as_deref().unwrap_or(&ring);
            peers.iter().try_for_each(|&peer| check_rank(peer, capacity))?;
            rank_routes[rank].p2p_peers =
                P2pPeers::default().grown_for(peers, (capacity - 1).min(2))?;
            rank_routes[rank]
                .p2p_peers
                .reserve_for(RankSet::all(capacity).without(RankSet::all(num_initial)));
        }
        let scale = group.control()?.job.scale();
        let is_large = scale.is_large(capacity);
        let needs_all_pairs =
            self.moe.is_some() || self.windows_bytes > 0 || self.reduction == Reduction::RankOrder;
        let sizes = BufferSizes {
            tuning: B::TUNING,
            num_ranks: capacity,
            is_large,
            all_pairs: !is_large
                || self.all_pairs
                || needs_all_pairs
                || scale == Scale::LargeWithAllPairs,
            slots: self.pipeline.as_ref().map(|pipeline| pipeline.slots).unwrap_or_default(),
            slabs: self.moe.map(|moe| moe.slabs(capacity, is_large)).unwrap_or_default(),
            collectives_bytes: self.collectives_bytes,
            windows_bytes: self.windows_bytes,
            heap_bytes: self.heap_bytes,
            host_heap_bytes: self.host_heap_bytes,
            trace_bytes: self.trace_bytes,
            queue_depth: self.queue_depth,
        };
        sizes.check()?;
        let active = group.control()?.active();
        let host = group.address_book()?.local_ranks().and(active);
        let mapped = if self.transport == Transport::Auto { host } else { RankSet::of(rank) };
        rank_routes[rank].host = host;
        if mapped != active || (self.transport != Transport::Auto && capacity > 1) {
            rank_routes[rank].proxied = RankSet::all(capacity).without(mapped);
        }
        let Self { transport, reduction, silence_limit, first_count, .. } = *self;
        let num_groups = group.control()?.job.capacity.div_ceil(num_initial);
        Ok(EpochConfig {
            id: random()?,
            name: self.name.clone(),
            job_id: group.control()?.job.id(),
            job_ranks: group.global_ranks().to_vec(),
            ordinal: 0,
            shared_config: SharedConfig {
                sizes,
                transport,
                reduction,
                silence_limit,
                has_overlay: group.control()?.job.has_overlay(capacity),
                first_count,
                num_groups,
            },
            topology: None,
            slot_config: (0, sizes.slots),
            rank_routes,
            members: RankSet::default(),
        })
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// A builder of a buffer for the ranks of `group`. The buffer numbers its ranks as the group
    /// does; [`Group::global_ranks`] has their numbers in the whole job.
    pub fn builder(group: &Group) -> Builder<'_, B> {
        Builder::new(group)
    }
}

/// The speed of the kind of link that the environment names.
fn given_link_speed() -> Result<Option<LinkSpeed>> {
    let words =
        [("auto", None), ("nvlink", Some(LinkKind::NvLink)), ("pcie", Some(LinkKind::Pcie))];
    Ok(env::choice("EBUF_LINK", words)?.flatten().and_then(|kind| Link::typical(kind).speed))
}
