//! `ebuf bench`: times the operations. `docs/performance.md` states the method.
//!
//! This file sets up a rank, `timer` takes the measurements, and `table` prints them. Each
//! benchmark has a file of its own.

mod arenas;
mod baseline;
mod collectives;
mod context;
mod dylib;
mod fetch;
mod gemm;
mod messages;
mod moe;
mod norm;
mod overhead;
mod pipeline;
mod product;
mod sessions;
mod sharded;
mod start_up;
mod table;
mod timer;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::path::PathBuf;

pub use baseline::BaselineChoice;
use elastic_buffer::{Group, Pipeline};
use serde_json::{Map, Value};

use self::arenas::Arenas;
use self::baseline::{Baseline, Mpi, Nccl};
use self::context::BenchContext;
use self::table::Table;
use crate::harness::buffer::{Buffer, BufferConfig};
use crate::harness::device::TestDevice;
use crate::harness::error::{Error, Result};
use crate::harness::files::write_json;
use crate::harness::host_sync::{HostSync, check_same_workload};
use crate::harness::job::JobOptions;
use crate::harness::names::Named;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;
use crate::reference::moe::{Limits, MoeMemory};

/// A family of things to time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Benchmark {
    /// A ring step by the pipeline and by a batch, and the pipeline's sends and receives apart.
    Pp,
    /// Barriers.
    Barrier,
    /// All-reduce.
    AllReduce,
    /// All-gather.
    AllGather,
    /// All-gather by the copy engines.
    Sessions,
    /// Rows by index from tables in device and host memory.
    Fetch,
    /// Reduce-scatter.
    ReduceScatter,
    /// All-reduce fused with RMSNorm.
    RmsNorm,
    /// The round trip of a small dictionary.
    Messages,
    /// Dispatch and combine.
    Moe,
    /// The CPU time of a call, and how much a pending receive slows a matrix product.
    Overhead,
}

impl Named for Benchmark {
    const ALL: &'static [Self] = &[
        Self::Pp,
        Self::Barrier,
        Self::AllReduce,
        Self::AllGather,
        Self::Sessions,
        Self::Fetch,
        Self::ReduceScatter,
        Self::RmsNorm,
        Self::Messages,
        Self::Moe,
        Self::Overhead,
    ];
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            [
                "pp",
                "barrier",
                "all-reduce",
                "all-gather",
                "sessions",
                "fetch",
                "reduce-scatter",
                "rms-norm",
                "messages",
                "moe",
                "overhead",
            ][*self as usize],
        )
    }
}

/// The options of `ebuf bench`.
#[derive(Clone, Debug)]
pub struct Bench {
    /// What to time.
    pub benchmarks: Vec<Benchmark>,
    /// The back end and the routes.
    pub job: JobOptions,
    /// The sizes and types to time.
    pub profile: Profile,
    /// A library to time beside ours.
    pub baseline: Option<BaselineChoice>,
    /// The file for the table.
    pub json: Option<PathBuf>,
    /// The folder that gets a folder of traces for each case.
    pub traces: Option<PathBuf>,
}

impl Bench {
    /// Loads the profile `name`, which by default is `bench`.
    pub fn profile(name: Option<&str>, overrides: &Map<String, Value>) -> Result<Profile> {
        Profile::load(name.unwrap_or("bench"), overrides)
    }

    /// Runs this rank's part, and returns the exit code. Rank 0 prints the table and writes the
    /// file.
    pub fn run(&self, group: &Group) -> u8 {
        self.table(group).0
    }

    /// Like `run`, with the table too.
    pub(crate) fn table(&self, group: &Group) -> (u8, Value) {
        let (sync, table) = (HostSync::new(group), RefCell::default());
        let save = |table: &Table| {
            self.json
                .iter()
                .filter(|_| group.rank() == 0)
                .try_for_each(|path| write_json(path, table))
        };
        let run = || {
            // The empty table is saved first, so that an unwritable path fails early.
            let device = sync.all_ok(save(&table.borrow()).and_then(|()| self.job.open(group)))?;
            self.run_on(&*device, &sync, &table)?;
            drop(device);
            table.borrow_mut().ok = true;
            save(&table.borrow())
        };
        if sync.all_ok(run()).is_ok() {
            return (0, serde_json::json!(table.take()));
        }
        let (failures, mut table) = (sync.take_failures(), table.take());
        (table.ok, table.errors) = (false, failures.errors);
        let _ = save(&table);
        if failures.prints {
            table.errors.iter().for_each(|error| esay!("FAILED: {error}"));
        }
        (failures.exit_code.max(1), serde_json::json!(table))
    }

    fn run_on(
        &self,
        device: &dyn TestDevice,
        sync: &HostSync<'_>,
        table: &RefCell<Table>,
    ) -> Result<()> {
        let (group, profile) = (sync.group, &self.profile);
        let names: Vec<_> = self.benchmarks.iter().map(Benchmark::to_string).collect();
        let baseline_name = self.baseline.map(|baseline| baseline.to_string());
        let rest = serde_json::json!({
            "benchmarks": names, "peer": baseline_name, "traces": self.traces.is_some(),
        });
        check_same_workload(group, profile, rest)?;

        let has = |benchmark| self.benchmarks.contains(&benchmark);
        let size = profile.dtypes.iter().map(|dtype| dtype.size()).max().unwrap_or(1);
        let largest = |lens: &[usize]| lens.iter().max().map_or(0, |len| len * size);
        let message_bytes = if has(Benchmark::Pp) { largest(&profile.message_lens()) } else { 0 };
        let collectives = [
            Benchmark::AllReduce,
            Benchmark::AllGather,
            Benchmark::Sessions,
            Benchmark::ReduceScatter,
        ];
        let tensor_bytes =
            if collectives.into_iter().any(has) { largest(&profile.sizes) } else { 0 };
        let norm_bytes = if has(Benchmark::RmsNorm) { norm::tensor_bytes(profile) } else { 0 };
        let fetch_bytes = if has(Benchmark::Fetch) { fetch::output_bytes(profile) } else { 0 };
        let largest_tensor = message_bytes.max(tensor_bytes).max(norm_bytes).max(fetch_bytes);
        let arena_bytes = Arenas::bytes_for(device, largest_tensor);
        let pipeline =
            Pipeline::new(message_bytes.max(overhead::MAX_BYTES), profile.num_max_inflight_tensors);

        let limits = has(Benchmark::Moe)
            .then(|| profile.check_for_moe().map(|()| Limits::new(profile, group.num_ranks())))
            .transpose()?;
        let (plain, symmetric) =
            limits.as_ref().map_or((0, 0), |limits| moe::memory_bytes(device, limits));
        let config = BufferConfig {
            pipeline: Some(pipeline),
            moe: limits.as_ref().map(Limits::moe),
            workspace_bytes: profile.workspace_bytes,
            windows_bytes: if has(Benchmark::Pp) { pipeline::WINDOWS_BYTES } else { 0 },
            heap_bytes: 2 * arena_bytes + symmetric.next_multiple_of(256) + 256,
            all_pairs: true,
            host_heap_bytes: if has(Benchmark::Fetch) { arena_bytes } else { 0 },
            ..Default::default()
        };
        let buffer = &Buffer::new(device, &self.job, group, config)?;
        let topology = &Topology::of(group, buffer, &self.job)?;
        let symmetric = buffer.alloc(symmetric)?;
        let memory =
            MoeMemory { plain: sync.all_ok(device.alloc(plain))?, symmetric: symmetric.span() };

        let start = |baseline: BaselineChoice| {
            let connect = || baseline.connect(device, sync, buffer.num_sms());
            start_up::measure((device, buffer), sync, connect)
        };
        let (baseline, start_up) = self.baseline.map(start).transpose()?.unzip();
        let arenas = &sync.all_ok(Arenas::new(device, buffer, baseline.as_deref(), arena_bytes))?;
        let ours = &buffer.ranks()[&buffer.rank()];
        let sharers = buffer
            .ranks()
            .values()
            .filter(|theirs| {
                theirs.device_uuid == ours.device_uuid
                    && (ours.device_uuid.is_some() || theirs.host == ours.host)
            })
            .count();
        let context = BenchContext {
            profile,
            traces: self.traces.as_deref(),
            sync,
            table,
            device,
            buffer,
            topology,
            baseline: baseline.as_deref(),
            arenas,
            sharers,
            copy_rate: Cell::new(0.0),
        };
        let run = || {
            context.copy_rate.set(context.measure_copy_rate()?);
            context.begin_table(start_up.flatten());
            self.benchmarks.iter().try_for_each(|benchmark| match benchmark {
                Benchmark::Pp => context.pipeline(),
                Benchmark::Barrier => context.barrier(),
                Benchmark::AllReduce => context.all_reduce(),
                Benchmark::AllGather => context.sharded(true),
                Benchmark::Sessions => context.sessions(),
                Benchmark::Fetch => context.fetch(),
                Benchmark::ReduceScatter => context.sharded(false),
                Benchmark::RmsNorm => context.rms_norm(),
                Benchmark::Messages => context.messages(),
                Benchmark::Moe => context.moe(memory),
                Benchmark::Overhead => context.overhead(),
            })
        };
        // The others must not wait on the device for a rank that has stopped, and no rank may free
        // its memory before they all have.
        let outcome = run().inspect_err(|_| buffer.abort());
        sync.all_ok(outcome)
    }
}

impl BaselineChoice {
    fn connect(
        self,
        device: &dyn TestDevice,
        sync: &HostSync<'_>,
        num_sms: usize,
    ) -> Result<Box<dyn Baseline>> {
        match (self, device.raw_streams()) {
            (Self::Nccl, Some([stream, _])) => Ok(Box::new(Nccl::connect(sync, stream, num_sms)?)),
            (Self::Mpi, None) => Ok(Box::new(Mpi::connect(sync)?)),
            (Self::Nccl, None) => Err(Error::Usage("--peer nccl needs --backend cuda".into())),
            (Self::Mpi, Some(_)) => Err(Error::Usage("--peer mpi needs --backend host".into())),
        }
    }
}
