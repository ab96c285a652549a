//! Takes the measurements.
//!
//! A run is captured in a graph where possible, and timed by the device's clock on cold data. Its
//! results are checked. A sample is the slowest rank's time, and a figure is the samples' median.

use std::collections::BTreeMap;

use cudarc::driver::CudaGraph;
use elastic_buffer::Profiler;
use serde_json::Value;

use super::arenas::{PERIOD, Rotation};
use super::context::BenchContext;
use super::table::Row;
use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::harness::trace_file::{self, Trace};
use crate::reference::data::random_bytes;

const MAX_OPERATIONS: usize = 100;
const COPY_BYTES: usize = 56 << 20;
const COPIES: usize = 20;

/// Work to be timed.
pub(super) struct Run<'a> {
    pub name: String,
    /// Makes the calls. Stamps 0 and 1 enclose the first timed interval, and 2 and 3 the second.
    pub body: &'a dyn Fn() -> Result<()>,
    pub intervals: usize,
    /// The number of operations in each interval.
    pub count: usize,
    /// The tensors whose outputs must equal the expected bytes afterwards, on this rank.
    pub written: Option<Rotation>,
}

/// Our own library's figures for a run.
pub(super) struct Measured {
    /// Microseconds per operation in each interval, with the profiler off. `traced` has it on.
    pub plain: Vec<f64>,
    pub traced: Vec<f64>,
    /// The trace's arguments for the first operation of each name.
    args: BTreeMap<String, Value>,
}

impl Measured {
    /// The argument `key` of this rank's first operation named `op` in the trace.
    pub fn arg(&self, op: &str, key: &str) -> &Value {
        self.args.get(op).map_or(&Value::Null, |args| &args[key])
    }

    /// Starts the row of an interval, whose operations the trace calls `op`.
    pub fn row(&self, op: &'static str, interval: usize) -> Row {
        Row {
            op,
            time_us: self.plain[interval],
            traced_us: Some(self.traced[interval]),
            link_bytes: self.arg(op, "Link bytes").as_u64().unwrap_or(0),
            bus_factor: 1.0,
            ..Row::default()
        }
    }

    /// A collective's algorithm, and what its data went through.
    pub fn method(&self, op: &str) -> String {
        ["Algorithm", "Through"].map(|key| self.arg(op, key).as_str().unwrap_or("?")).join(", ")
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

impl BenchContext<'_> {
    pub(super) fn num_samples(&self) -> usize {
        self.profile.num_replays.max(1)
    }

    /// How many operations on `bytes` make a run.
    pub(super) fn count_for(&self, bytes: usize) -> usize {
        (8 * self.device.past_cache_bytes() / bytes.max(1)).clamp(2, MAX_OPERATIONS)
    }

    /// The body of a run of `count` operations. An untimed one comes first, to synchronise the
    /// ranks.
    pub(super) fn back_to_back(
        &self,
        count: usize,
        op: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        op(0)?;
        self.device.stamp(0)?;
        (1..=count).try_for_each(op)?;
        self.device.stamp(1)
    }

    /// `rows` has a row of figures for each sample. For each column, this takes the maximum over
    /// the ranks and then the median over the samples. It is collective.
    pub(super) fn slowest_medians(&self, rows: &[Vec<f64>]) -> Result<Vec<f64>> {
        let (all, width) = (self.sync.all_gather(Ok(rows.concat()))?, rows[0].len());
        let slowest = |index: usize| all.iter().map(|theirs| theirs[index]).fold(0.0, f64::max);
        let column =
            |column| median((0..rows.len()).map(|row| slowest(row * width + column)).collect());
        Ok((0..width).map(column).collect())
    }

    pub(super) fn capture(&self, run: &Run<'_>) -> Result<Option<CudaGraph>> {
        let graph = self.device.capture(run.body)?;
        self.sync.barrier().map(|()| graph)
    }

    /// Does the run once, and returns this rank's microseconds per operation in each interval.
    pub(super) fn sample(&self, run: &Run<'_>, graph: Option<&CudaGraph>) -> Result<Vec<f64>> {
        let (device, expected) = (self.device, self.arenas.expected);
        let outputs = run.written.iter().flat_map(Rotation::outputs).collect::<Vec<_>>();
        outputs.iter().try_for_each(|&(output, _)| device.fill(output, None))?;
        run.written.iter().try_for_each(|tensors| tensors.restore(device))?;
        // Reading this much leaves the cache clean, and empty of the tensors.
        let other = expected.part(0, self.device.past_cache_bytes());
        device.check(other, other, 0)?;
        device.take_result()?;
        self.sync.barrier()?;

        device.replay(graph, run.body)?;
        self.buffer.synchronize()?;
        let stamps = device.stamps()?;
        // A rank that is done must not load the device while the others are being timed.
        self.sync.barrier()?;
        outputs.iter().try_for_each(|&(output, at)| {
            device.check(output, expected.part(at, output.bytes), 0)
        })?;
        if let Some((_, offset)) = device.take_result()?.first_wrong() {
            return Err(Error::Failed(format!(
                "wrong data in {}: first wrong byte at offset {offset}",
                run.name
            )));
        }
        let each =
            |pair: &[u64]| pair[1].saturating_sub(pair[0]) as f64 / 1000.0 / run.count as f64;
        Ok(stamps.chunks(2).take(run.intervals).map(each).collect())
    }

    /// The median time of each interval. An extra first sample warms up.
    pub(super) fn time(&self, run: &Run<'_>, graph: Option<&CudaGraph>) -> Result<Vec<f64>> {
        let samples = (0..=self.num_samples()).map(|_| self.sample(run, graph));
        self.slowest_medians(&samples.collect::<Result<Vec<_>>>()?[1..])
    }

    /// Calls `then` with a run that applies `op` to the tensors in turn.
    pub(super) fn with_run<T>(
        &self,
        name: String,
        (tensors, count): (Rotation, usize),
        op: impl Fn(Span, Span) -> Result<()>,
        then: impl FnOnce(Run<'_>) -> Result<T>,
    ) -> Result<T> {
        let body =
            &|| self.back_to_back(count, |turn| op(tensors.input(turn), tensors.output(turn)));
        then(Run { name, body, intervals: 1, count, written: Some(tensors) })
    }

    /// Times a baseline's run. The first pass is eager, since the baseline may connect or allocate.
    pub(super) fn time_baseline(&self, run: &Run<'_>) -> Result<f64> {
        self.sample(run, None)?;
        Ok(self.time(run, self.capture(run)?.as_ref())?[0])
    }

    /// Times a baseline's reduction. It sums in an order of its own, so it is checked on exact sums
    /// and timed unchecked. `data` has inputs and results: first the random ones, which are loaded
    /// before and after, and then the exact ones.
    pub(super) fn time_baseline_sums(
        &self,
        run: Run<'_>,
        data: &[(Vec<u8>, Vec<u8>); 2],
    ) -> Result<f64> {
        let load =
            |(input, result): &(Vec<u8>, Vec<u8>)| self.arenas.load(self.device, input, result);
        load(&data[1])?;
        self.sample(&run, None)?;
        load(&data[0])?;
        self.time_baseline(&Run { written: None, ..run })
    }

    /// Runs `work` with the profiler on, and returns its result and the trace.
    pub(super) fn traced<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Trace)> {
        let folder = tempfile::tempdir()
            .map_err(|error| Error::Failed(format!("cannot make a temporary folder: {error}")))?;
        let path = folder.path().join("trace.json");
        let profiler = Profiler::new().cupti(false);
        let recording = with_backend!(self.buffer, |buffer, _| profiler.record(buffer, &path))?;
        let outcome = work()?;
        recording.finish()?;
        Ok((outcome, Trace::open(&path)?))
    }

    /// Times our library, with the profiler off and on.
    pub(super) fn measure(&self, run: &Run<'_>) -> Result<Measured> {
        let graph = self.capture(run)?;
        let plain = self.time(run, graph.as_ref())?;
        let (traced, trace) = self.traced(|| self.time(run, graph.as_ref()))?;
        self.dump(&run.name, || self.sample(run, graph.as_ref()).map(drop))?;
        self.sync.barrier()?;
        Ok(Measured { plain, traced, args: trace.first_args()? })
    }

    /// With `--dump-profile-traces`, records `work` in a folder named after the case.
    pub(super) fn dump(&self, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(folder) = self.traces else { return Ok(()) };
        let (profiler, folder) =
            (Profiler::new(), folder.join(name.replace(',', "").replace(' ', "_")));
        let recording =
            self.sync.all_ok(trace_file::record(&profiler, self.buffer, &folder, "bench"))?;
        let annotation = profiler.annotate(name);
        work()?;
        drop(annotation);
        self.sync.barrier()?;
        Ok(recording.finish()?)
    }

    /// The device's copy rate, eagerly or in a graph, whichever is faster. One `cudaMemcpyAsync`
    /// reaches a GPU's full rate, but the host back end needs a `memcpy` on every rank.
    pub(super) fn measure_copy_rate(&self) -> Result<f64> {
        let bytes = COPY_BYTES.min(self.arenas.expected.bytes / 2);
        let count = COPIES.min(self.count_for(bytes));
        let tensors = self.arenas.plain.rotation(bytes, count);
        let data = random_bytes(self.profile.seed, PERIOD);
        self.arenas.load(self.device, &data, &data)?;
        let (copiers, on_device) = match self.device.raw_streams() {
            Some(_) => (1, 1),
            None => (self.num_ranks(), self.sharers),
        };
        let copies = self.rank() < copiers;
        let copy = |turn| {
            if copies {
                self.device.memcpy(tensors.output(turn), tensors.input(turn))
            } else {
                Ok(())
            }
        };
        let body = &|| self.back_to_back(count, copy);
        let run = Run {
            name: "copy".into(),
            body,
            intervals: 1,
            count,
            written: copies.then_some(tensors),
        };
        let times = [self.time(&run, None)?[0], self.time(&run, self.capture(&run)?.as_ref())?[0]];
        Ok((2 * on_device * bytes) as f64 / times[0].min(times[1]))
    }
}
