//! The `collectives` suite: all-gather, reduce-scatter, broadcast, reduce, all-to-all and the fused
//! RMSNorm, in random shapes. A batch of cases runs with no host sync, on two sets of data in turn.

use cudarc::driver::CudaGraph;
use elastic_buffer::{Algorithm, Along, Backend, Call, ElasticBuffer, ReduceOp, RmsNorm};
use rand::RngExt;

use crate::harness::buffer::Allocation;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::harness::profile::Profile;
use crate::reference::collectives::{Case, EPSILON, Kind};
use crate::reference::data::{Rng, rng};
use crate::reference::reduce::Values;
use crate::stress::session::{Prepared, Session};

const TENSORS: [&str; 4] = ["input", "output", "residual", "weight"];
const MAX_BATCH: usize = 12;
const LATE_CYCLES: u64 = 100_000;

fn tensor_bytes(profile: &Profile) -> usize {
    let size = profile.dtypes.iter().map(|dtype| dtype.size()).fold(2, usize::max);
    (profile.max_size().max(1) * size).next_multiple_of(256) + Span::MARGIN
}

pub(super) fn heap_bytes(profile: &Profile) -> usize {
    2 * tensor_bytes(profile)
}

/// The most that one case keeps in the pool: its tensors before and after, for both sets of data.
fn case_bytes(profile: &Profile) -> usize {
    2 * 2 * TENSORS.len() * tensor_bytes(profile)
}

struct Suite<'s> {
    session: &'s Session<'s>,
    algorithms: Vec<Algorithm>,
    pool: Span,
    plain: Span,
    symmetric: Allocation,
}

/// A case, ready to run.
struct Ready {
    case: Case,
    tensors: Vec<Span>,
    /// For each set of data and tensor: what it holds before, if anything, and after.
    data: [Vec<(Option<Span>, Span)>; 2],
    num_sms: usize,
    graph: Option<CudaGraph>,
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let Session { device, profile, .. } = *session;
    let symmetric = session.buffer.alloc(heap_bytes(profile))?;
    let (pool, plain) =
        (device.alloc(case_bytes(profile))?, device.alloc(TENSORS.len() * tensor_bytes(profile))?);
    let suite = Suite { session, algorithms: session.algorithms(), pool, plain, symmetric };
    Ok(Box::new(move |seed| suite.round(seed)))
}

impl Suite<'_> {
    fn round(&self, seed: u64) -> Result<()> {
        let (profile, num_ranks) = (self.session.profile, self.session.num_ranks());
        let (shared, own) =
            (&mut rng(seed, "collectives", 0), &mut rng(seed, "own", self.session.rank() as u64));
        let (mut batch, mut used) = (Vec::new(), 0);
        for kind in Kind::ALL.into_iter().cycle().take(profile.num_collective_cases) {
            let mut case = Case::draw(kind, profile, &self.algorithms, num_ranks, shared);
            // Along rails, an average of floats rounds each host's share.
            let takes_rails =
                self.session.topology.sums_along_rails && case.algorithm == Algorithm::Auto;
            if takes_rails && case.op == ReduceOp::Avg && case.dtype.is_float() {
                case.op = ReduceOp::Sum;
            }
            // This size is the same on all ranks, so that they end their batches together.
            let len =
                case.outer * case.sizes.iter().max().unwrap_or(&0) * case.sizes.len() * case.inner;
            let bytes = case_bytes(profile) / tensor_bytes(profile)
                * (len.max(1) * case.dtype.size()).next_multiple_of(256);
            if used + bytes > self.pool.bytes || batch.len() == MAX_BATCH {
                self.run(&std::mem::take(&mut batch), own)?;
                used = 0;
            }
            batch.push(self.ready(case, self.pool.part(used, bytes), shared, own)?);
            used += bytes;
        }
        self.run(&batch, own)
    }

    fn ready(&self, case: Case, pool: Span, shared: &mut Rng, own: &mut Rng) -> Result<Ready> {
        let Session { device, profile, buffer, .. } = *self.session;
        let (n, mut used) = (self.session.num_ranks(), 0);
        let mut upload = |bytes: Vec<u8>| {
            let span = pool.part(used, bytes.len());
            used += bytes.len().next_multiple_of(256);
            device.upload(span, &bytes).map(|()| span)
        };
        let values = match case.algorithm {
            Algorithm::Auto => Values::predictable(self.session.topology),
            _ => Values::Random,
        };
        let mut load = || -> Result<Vec<_>> {
            let contents = case.solve(shared.random(), values, self.session.rank(), n).into_iter();
            contents
                .map(|(before, after)| Ok((before.map(&mut upload).transpose()?, upload(after)?)))
                .collect()
        };
        let data = [load()?, load()?];

        let stride = tensor_bytes(profile);
        let locate = |(index, (_, after)): (usize, &(Option<Span>, Span))| {
            // Symmetric tensors must have the same offset on all ranks.
            let (memory, skewed) = match case.symmetric && index < 2 {
                true => (self.symmetric.span(), shared.random_ratio(1, 8)),
                false => (self.plain, own.random_ratio(1, 4 * n as u32)),
            };
            memory
                .part(index * stride, stride)
                .guarded(usize::from(skewed) * case.dtype.size(), after.bytes)
        };
        let tensors = data[0].iter().enumerate().map(locate).collect();
        let most = buffer.num_sms();
        let num_sms =
            if own.random_ratio(1, 2 * n as u32) { own.random_range(1..=most) } else { most };
        let mut ready = Ready { case, tensors, data, num_sms, graph: None };
        if profile.graphs && own.random_ratio(3, 4) {
            ready.graph = device.capture(&|| self.call(&ready))?;
        }
        Ok(ready)
    }

    fn run(&self, batch: &[Ready], own: &mut Rng) -> Result<()> {
        let Session { device, profile, .. } = *self.session;
        self.session.sync()?;
        for run in 0..2.max(1 + profile.num_replays) {
            for (index, ready) in batch.iter().enumerate() {
                let tensors = || ready.tensors.iter().zip(&ready.data[run % 2]);
                tensors().try_for_each(|(&tensor, &(before, _))| device.fill(tensor, before))?;
                device.sleep(if own.random_ratio(1, 16) { LATE_CYCLES } else { 0 })?;
                device.replay(ready.graph.as_ref().filter(|_| run > 0), &|| self.call(ready))?;
                for (which, (&tensor, &(_, after))) in tensors().enumerate() {
                    self.session.check(tensor, after, index * TENSORS.len() + which)?;
                }
                self.session.count(ready.case.kind.name(), 1);
            }
        }
        self.session.finish_checks(&|id| {
            format!("the {} of {:?}", TENSORS[id % TENSORS.len()], batch[id / TENSORS.len()].case)
        })
    }

    fn call(&self, ready: &Ready) -> Result<()> {
        with_backend!(self.session.buffer, |buffer, call| ready.call(buffer, call))
    }
}

impl Ready {
    fn call<B: Backend>(&self, buffer: &ElasticBuffer<B>, call: Call<'_, B>) -> Result<()> {
        let (rank, case) = (buffer.rank(), &self.case);
        let call = call.algorithm(case.algorithm).num_sms(self.num_sms);
        let tensor = |index: usize| self.tensors[index].tensor(case.dtype);
        let size =
            if case.kind == Kind::AllGather { case.sizes[rank] } else { case.sizes.iter().sum() };
        let shape = [case.outer, size, case.inner];
        let along = Along::dim([1, -2][rank % 2], &shape);
        let along = if case.is_even() { along } else { along.uneven(&case.sizes) };
        Ok(match case.kind {
            Kind::AllGather => buffer.all_gather(&tensor(0), &mut tensor(1), along, call),
            Kind::ReduceScatter => {
                buffer.reduce_scatter(&tensor(0), &mut tensor(1), case.op, along, call)
            }
            Kind::Broadcast => buffer.broadcast(&mut tensor(0), case.root, call),
            Kind::Reduce => buffer.reduce(&mut tensor(0), case.op, case.root, call),
            Kind::AllToAll if case.is_even() => buffer.all_to_all(&tensor(0), &mut tensor(1), call),
            Kind::AllToAll => {
                let lens = |peer| (case.between(rank, peer), case.between(peer, rank));
                let (sent, received): (Vec<_>, Vec<_>) = (0..buffer.num_ranks()).map(lens).unzip();
                buffer.all_to_all_uneven(&tensor(0), &sent, &mut tensor(1), &received, call)
            }
            Kind::RmsNorm => {
                let (residual, weight) = (&mut tensor(2), &tensor(3));
                buffer.all_reduce_rms_norm(
                    &tensor(0),
                    &mut tensor(1),
                    RmsNorm::new(residual, weight, EPSILON),
                    call,
                )
            }
        }?)
    }
}
