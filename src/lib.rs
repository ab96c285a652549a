//! Moves tensors between the ranks of a model: messages, collectives, [dictionaries](dict)
//! and [MoE dispatch and combine](moe), as kernels over memory that peers write into directly.
//!
//! ```no_run
//! use elastic_buffer::{Cuda, ElasticBuffer, Group, Pipeline, ReduceOp};
//!
//! let group = Group::from_env()?; // mpirun, srun, torchrun or `ebuf run`
//! let cuda = Cuda::new(group.local_rank())?;
//! let stream = cuda.context().new_stream()?;
//! let buffer = ElasticBuffer::builder(&group)
//!     .pipeline(Pipeline::new(1 << 20, 4))
//!     .collectives(16 << 20)
//!     .build(cuda)?;
//!
//! let (rank, n) = (buffer.rank(), buffer.num_ranks());
//! let mut sum = stream.alloc_zeros::<f32>(4096)?;
//! let mut hidden = stream.alloc_zeros::<f32>(4096)?;
//! buffer.all_reduce_in_place(&mut sum, ReduceOp::Sum, &stream)?;
//! buffer.pp_send(&sum, (rank + 1) % n, &stream)?;
//! buffer.pp_recv(&mut hidden, (rank + n - 1) % n, &stream)?;
//! buffer.synchronize(&stream)?; // an error names the operation and the peer
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`ElasticBuffer`] has all the operations, and is the page to read first. A [`Job`] recovers all
//! of a process's buffers together, and a [`Spare`] replaces a lost rank. Without a GPU, [`Host`]
//! runs the same kernel source on CPU threads, with slices as tensors. Other frameworks' memory and
//! streams come in through [`RawTensor`] and [`Call::on_raw`].
//!
//! # Rules that the crate keeps
//!
//! - No wait is unbounded, unless the call [opts out](Call::no_deadline). A failure is an [`Error`]
//!   that names its rank, and the other ranks can [recover](Job::recover) from it.
//! - A failure never passes for a result. The outputs of a failed operation get all-one bits. If
//!   work goes on for 10 s on a failed buffer and no call has returned the error, that work is
//!   [stopped](Builder::stop_on_failure).
//! - After set-up an operation on tensors allocates nothing and never waits for the CPU. All its
//!   state is in device memory, so it can be captured in a CUDA graph and mixed with eager calls.
//! - Each [`Channel`] runs its eager calls in the order issued, whichever streams they are on. A
//!   graph replay that overlaps another call on its channel is an error.
//! - The crate does not panic on input, exit or print. It logs through `tracing`. Its only
//!   process-wide state is its `fork` handlers, the kernels that it has loaded, and CUPTI's state
//!   once a [`Profiler`] uses CUPTI.
//! - A forked child cannot harm its parent's job. Calls on inherited objects return
//!   [`Forked`](ErrorKind::Forked), and dropping them does nothing. The child can make groups and
//!   buffers of its own.
//!
//! # A rule for the caller
//!
//! CUDA does not promise that two streams overlap. A program is safe if it would finish with each
//! rank's calls run one by one, in the order issued.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("elastic-buffer needs 64-bit little-endian Linux");

// The layers, from the top. A module uses only those in later rows, and no files import each other
// in a circle. `scripts/check-layers` checks both.
//
// api                `ElasticBuffer` and its calls, `Job` and `Spare`
// job                the recovery of all buffers together, and placing spares
// comm               a buffer's life: set-up, recovery, changes, joining, suspending, closing
// message            dictionaries and objects, carried by `p2p` and `coll`
// profiling          the kernels' records, and the traces made of them
// coll, p2p, moe     collectives, messages between two ranks, and dispatch and combine
// runtime            checks a call, orders it on its channel, launches it and waits for it
// group              `Group`: some of the job's ranks, their all-gather and their splits
// membership         the control plane: heartbeats, failures, and agreement on each epoch's ranks
// transport          the proxy, which reaches unmapped peers by shared memory, TCP or RDMA
// memory             the layout of a rank's regions, their mappings, and the symmetric heap
// device, bootstrap  the CUDA and host back ends; and how ranks find each other
// protocol           the structs, constants and bit fields that Rust and the kernels share
// base               errors, element types, rank sets and deadlines
//
// The kernels are in `cuda/`. To follow one call down, read `api/collectives.rs`,
// `coll/all_reduce.rs` and `runtime/mod.rs`. To follow a recovery, read `comm/recover.rs`.

mod api;
mod base;
mod bootstrap;
mod coll;
mod comm;
mod device;
mod group;
mod job;
mod membership;
mod memory;
mod message;
pub mod moe;
mod p2p;
mod profiling;
mod protocol;
mod runtime;
mod transport;

pub use api::{
    Annotation, Batch, Builder, Call, Change, Channel, ElasticBuffer, Fetched, Footprint,
    GatherArea, Job, MAX_BUFFER_RANKS, Moe, Pipeline, Place, Profiler, Recording, RecvSlot,
    RmsNorm, SendSlot, Spare, StateCopy, Symmetric, SymmetricView, SymmetricViewMut, dict, inspect,
};
pub use base::{
    Algorithm, Bool, Counters, DType, Element, Error, ErrorKind, MAX_JOB_RANKS, Operation,
    RankList, ReduceOp, Reduction, Result, Standing, Traffic, Wait,
};
#[cfg(feature = "unstable")]
pub use bootstrap::wire::num_control_messages;
pub use bootstrap::{Bootstrap, Rendezvous, UniqueId};
pub use coll::{Along, LinkKind, LinkSpeed, Plan};
pub use comm::{Epoch, Position, Queue, RankInfo};
pub use device::{Backend, Cuda, Host, HostStream, RawTensor, Tensor, TensorMut};
#[cfg(feature = "unstable")]
pub use device::{CoopOrder, HostGraph};
pub use group::{Grid, GridGroups, Group};
pub use job::{Recovered, Recovery};
pub use runtime::{CallState, PastCall};
#[cfg(feature = "unstable")]
pub use transport::time_null_transport;
pub use transport::{Route, Transport};

// The crates whose types appear in this API, so that callers can use the same versions.
#[cfg(feature = "metrics")]
pub use metrics;
pub use {cudarc, float8, half};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/elastic.md")]
struct ElasticPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/jobs.md")]
struct JobsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/migrating.md")]
struct MigratingPage;
