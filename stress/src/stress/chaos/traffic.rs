//! The operations that run while ranks come and go. Each result is checked on the CPU.

use std::cell::Cell;

use cudarc::driver::CudaGraph;
use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
use elastic_buffer::{Along, Change, DType, Moe, Pipeline, ReduceOp};
use rand::RngExt;

use crate::harness::buffer::{Allocation, Buffer, BufferConfig};
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Result};
use crate::harness::profile::Profile;
use crate::reference::data::Rng;
use crate::stress::report::Stats;

const TOKENS: usize = 8;
const TOP_K: usize = 2;
/// Enough slots for the messages that `queues.rs` keeps in flight.
const MIN_INFLIGHT: usize = 10;

fn row_bytes(profile: &Profile) -> usize {
    profile.hidden * size_of::<f32>()
}

/// The size of a pipeline slot, and of a rank's tensor.
pub(super) fn tensor_bytes(profile: &Profile) -> usize {
    TOKENS * row_bytes(profile)
}

pub(super) fn buffer_config(profile: &Profile, num_ranks: usize) -> BufferConfig {
    BufferConfig {
        pipeline: Some(Pipeline::new(tensor_bytes(profile).max(64), MIN_INFLIGHT)),
        moe: Some(Moe::new(TOKENS, row_bytes(profile)).batches(1)),
        workspace_bytes: profile.workspace_bytes,
        windows_bytes: 0,
        host_heap_bytes: 0,
        heap_bytes: (num_ranks + 1) * tensor_bytes(profile).next_multiple_of(256),
        all_pairs: true,
        trace_bytes: None,
        silence_limit: Some(profile.silence_limit()),
    }
}

/// A change to random sizes, which all traffic and graphs still fit.
pub(super) fn resize(profile: &Profile, num_ranks: usize, rng: &mut Rng) -> Change {
    Change::new()
        .pipeline(
            tensor_bytes(profile).max(64) << rng.random_range(0..3),
            MIN_INFLIGHT + rng.random_range(0..8),
        )
        .collectives((2048 * num_ranks) << rng.random_range(0..10))
        .moe_max_tokens(TOKENS + rng.random_range(0..32))
}

/// Compares results on the CPU, and keeps the stats.
pub(super) struct Checker {
    pub stats: Stats,
    pub to_corrupt: Cell<bool>,
}

impl Checker {
    pub fn check(
        &mut self,
        op: &str,
        mut actual: Vec<u8>,
        expected: &[u8],
        detail: impl FnOnce() -> String,
    ) -> Result<()> {
        if let Some(byte) = actual.first_mut().filter(|_| self.to_corrupt.take()) {
            *byte ^= 1;
        }
        *self.stats.ops.entry(op.into()).or_default() += 1;
        self.stats.bytes_verified += expected.len() as u64;
        let mut wrong =
            (0..expected.len().max(actual.len())).filter(|&at| actual.get(at) != expected.get(at));
        let Some(first) = wrong.next() else { return Ok(()) };
        self.stats.mismatches += 1 + wrong.count() as u64;
        Err(Error::Failed(format!(
            "wrong data in {op} ({}): first wrong byte at offset {first}",
            detail()
        )))
    }
}

/// Copies a span to the CPU. This works after the buffer has failed, too.
pub(super) fn download(buffer: &Buffer<'_>, span: Span) -> Result<Vec<u8>> {
    let mut bytes = vec![0u8; span.bytes];
    let tensor = &span.tensor(DType::U8);
    with_backend!(buffer, |buffer, call| buffer.copy_to_host(tensor, &mut bytes, call))?;
    Ok(bytes)
}

/// Small integers, whose sums are exact in any order.
fn value(rank: usize, salt: u64, index: usize) -> f32 {
    ((index as u64 * 7 + rank as u64 * 13 + salt % 251 * 31) % 251) as f32
}

fn bytes_of(len: usize, value: impl Fn(usize) -> f32) -> Vec<u8> {
    (0..len).flat_map(|index| value(index).to_ne_bytes()).collect()
}

/// A rank's plain memory, which it keeps when it joins again.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    input: Span,
    output: Span,
    ids: Span,
    rows: Span,
    handle: Span,
    absent: Span,
    pub messages: [Span; 2],
}

impl Scratch {
    pub fn new(device: &dyn TestDevice, profile: &Profile, num_ranks: usize) -> Result<Self> {
        let tensor = || device.alloc(tensor_bytes(profile));
        Ok(Self {
            input: tensor()?,
            output: tensor()?,
            ids: device.alloc(4 * TOKENS * TOP_K)?,
            rows: device.alloc(num_ranks * tensor_bytes(profile))?,
            handle: device.alloc(1 << 20)?,
            absent: device.alloc(4)?,
            messages: [tensor()?, tensor()?],
        })
    }
}

/// The collectives and the MoE calls. Call `capture` before any of them.
pub(super) struct Traffic<'a> {
    device: &'a dyn TestDevice,
    buffer: &'a Buffer<'a>,
    scratch: Scratch,
    hidden: usize,
    /// The graphs of the all-reduce, and of dispatch and combine. They are captured once.
    graphs: [Option<CudaGraph>; 2],
    gathered: Allocation,
    /// A tensor that is written once, to check that the heap keeps its values across epochs.
    persistent: Allocation,
}

impl<'a> Traffic<'a> {
    pub fn new(
        device: &'a dyn TestDevice,
        buffer: &'a Buffer<'a>,
        scratch: Scratch,
        profile: &Profile,
        is_newcomer: bool,
    ) -> Result<Self> {
        let take = |bytes| if is_newcomer { buffer.adopt(bytes) } else { buffer.alloc(bytes) };
        let (gathered, persistent) =
            (take(buffer.num_ranks() * scratch.input.bytes)?, take(scratch.input.bytes)?);
        let traffic = Self {
            device,
            buffer,
            scratch,
            hidden: profile.hidden,
            graphs: [None, None],
            gathered,
            persistent,
        };
        device.upload(traffic.persistent.span(), &traffic.ours(0))?;
        let ids = (0..TOKENS * TOP_K)
            .flat_map(|i| (traffic.expert(i / TOP_K, i % TOP_K) as i32).to_ne_bytes());
        device.upload(scratch.ids, &Vec::from_iter(ids))?;
        Ok(traffic)
    }

    /// Captures the graphs. This is not part of `new`, since a newcomer's first epoch may have
    /// ended already.
    pub fn capture(&mut self) -> Result<()> {
        if self.graphs[0].is_none() {
            self.graphs =
                [self.device.capture(&|| self.reduce())?, self.device.capture(&|| self.route())?];
        }
        Ok(())
    }

    fn len(&self) -> usize {
        TOKENS * self.hidden
    }

    fn ours(&self, salt: u64) -> Vec<u8> {
        bytes_of(self.len(), |index| value(self.buffer.rank(), salt, index))
    }

    /// A token's `k`th expert. Each rank slot has two experts, which return their rows unchanged.
    fn expert(&self, token: usize, k: usize) -> usize {
        (2 * (self.buffer.rank() + token) + 3 * k) % (2 * self.buffer.num_ranks())
    }

    fn reduce(&self) -> Result<()> {
        let (input, mut output) =
            (self.scratch.input.tensor(DType::F32), self.scratch.output.tensor(DType::F32));
        Ok(with_backend!(self.buffer, |buffer, call| buffer.all_reduce(
            &input,
            &mut output,
            ReduceOp::Sum,
            call
        ))?)
    }

    fn route(&self) -> Result<()> {
        let Self { buffer, hidden, scratch, .. } = *self;
        let routing = Routing::new(TOKENS, 2 * buffer.num_ranks(), TOP_K);
        let [x, mut y, mut rows] =
            [scratch.input, scratch.output, scratch.rows].map(|span| span.tensor(DType::F32));
        let [ids, mut handle, mut absent] =
            [scratch.ids, scratch.handle, scratch.absent].map(|span| span.tensor(DType::I32));
        with_backend!(buffer, |buffer, call| {
            let input = DispatchIn::new(&x, hidden).ids(&ids);
            let output = DispatchOut::new(&mut rows, hidden).absent(&mut absent);
            buffer.dispatch(&routing, &mut handle, input, output, call)?;
            let (input, output) = (CombineIn::new(&rows, hidden), CombineOut::new(&mut y, hidden));
            Ok(buffer.combine(&routing, &handle, input, output, call)?)
        })
    }

    /// Waits for the stream, and downloads the output unless an operation has failed.
    fn finish(&self, output: Span) -> Result<Vec<u8>> {
        self.buffer.synchronize()?;
        download(self.buffer, output)
    }

    /// Runs and checks an all-reduce, and calls `done` as soon as the sum has arrived. All ranks
    /// give the same `salt`.
    pub fn all_reduce(
        &self,
        checker: &mut Checker,
        active: &[usize],
        salt: u64,
        done: impl FnOnce(),
    ) -> Result<()> {
        self.device.upload(self.scratch.input, &self.ours(salt))?;
        self.device.replay(self.graphs[0].as_ref(), &|| self.reduce())?;
        let actual = self.finish(self.scratch.output)?;
        done();
        let sum =
            bytes_of(self.len(), |index| active.iter().map(|&rank| value(rank, salt, index)).sum());
        checker.check("all_reduce", actual, &sum, || format!("over ranks {active:?}"))
    }

    /// Runs and checks an all-gather, on the input that `all_reduce` has uploaded.
    pub fn all_gather(&self, checker: &mut Checker, active: &[usize], salt: u64) -> Result<()> {
        let (whole, shard) = (self.gathered.span(), self.scratch.input.bytes);
        let (input, mut output) = (self.scratch.input.tensor(DType::F32), whole.tensor(DType::F32));
        with_backend!(self.buffer, |buffer, call| buffer.all_gather(
            &input,
            &mut output,
            Along::flat(),
            call.allow_absent()
        ))?;
        let all = self.finish(whole)?;
        let actual =
            active.iter().flat_map(|rank| &all[rank * shard..][..shard]).copied().collect();
        let expected = bytes_of(active.len() * self.len(), |at| {
            value(active[at / self.len()], salt, at % self.len())
        });
        checker.check("all_gather", actual, &expected, || format!("over ranks {active:?}"))
    }

    /// Runs and checks a dispatch and a combine, on the input that `all_reduce` has uploaded. A
    /// token comes back once from each active rank that has one of its experts.
    pub fn dispatch_and_combine(
        &self,
        checker: &mut Checker,
        active: &[usize],
        salt: u64,
    ) -> Result<()> {
        self.device.replay(self.graphs[1].as_ref(), &|| self.route())?;
        let actual = self.finish(self.scratch.output)?;
        let copies: [f32; TOKENS] = std::array::from_fn(|token| {
            active
                .iter()
                .filter(|&&rank| (0..TOP_K).any(|k| self.expert(token, k) / 2 == rank))
                .count() as f32
        });
        let rank = self.buffer.rank();
        let expected =
            bytes_of(self.len(), |index| value(rank, salt, index) * copies[index / self.hidden]);
        *checker.stats.ops.entry("dispatch".into()).or_default() += 1;
        checker.check("combine", actual, &expected, || format!("over ranks {active:?}"))
    }

    pub fn check_persistent(&self, checker: &mut Checker) -> Result<()> {
        let actual = download(self.buffer, self.persistent.span())?;
        checker.check("symmetric", actual, &self.ours(0), || {
            "a tensor that was to keep its values".into()
        })
    }
}
