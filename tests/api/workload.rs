//! Every operation over all ranks, captured once, with what it should give for any active ranks.

use std::rc::Rc;

use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
use elastic_buffer::*;

use crate::harness::*;
use crate::poison::fail_alone;

pub const MAX_TOKENS: usize = 40;
const HIDDEN: usize = 8;
const LONGEST: usize = 20_000;
/// What outputs are filled with beforehand.
const UNTOUCHED: f32 = -1.0;

/// How a job's ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Mapped,
    Pinned,
    Proxy,
    Tcp,
    /// Several hosts, with two ranks on each.
    Hosts,
}

pub const TOPOLOGIES: [Topology; 5] =
    [Topology::Mapped, Topology::Pinned, Topology::Proxy, Topology::Tcp, Topology::Hosts];

impl Topology {
    pub fn configure<B: Target>(self, builder: Builder<'_, B>, rank: usize) -> Builder<'_, B> {
        let builder = builder
            .collectives(1 << 16)
            .heap(1 << 20)
            .moe(Moe::new(MAX_TOKENS, 4 * HIDDEN))
            .pipeline(Pipeline::new(1 << 15, 4).named_slots(1));
        match self {
            Self::Mapped => builder,
            Self::Pinned => builder.without_peer_access(),
            Self::Proxy => builder.transport(Transport::Proxy),
            Self::Tcp => builder.transport(Transport::Tcp),
            Self::Hosts => builder.host(format!("host{}", rank / 2)),
        }
    }

    pub fn init<B: Target>(self, r: &Rank<B>) -> ElasticBuffer<B> {
        r.build_for_graphs(self.configure(r.builder(), r.rank))
    }

    pub fn join<B: Target>(self, r: &Rank<B>, id: &UniqueId) -> ElasticBuffer<B> {
        let builder =
            ElasticBuffer::newcomer(r.rank, id).timeout(std::time::Duration::from_secs(20));
        r.build_for_graphs(self.configure(builder, r.rank))
    }
}

pub fn active<B: Target>(buffer: &ElasticBuffer<B>) -> Vec<usize> {
    buffer.ranks().into_keys().collect()
}

/// Small integers, whose sums are exact in any order. They are multiples of 60, so averages are
/// too.
fn value(rank: usize, index: usize) -> f32 {
    (60 * ((index * 7 + rank * 13) % 101)) as f32
}

fn sum(ranks: &[usize], index: usize) -> f32 {
    ranks.iter().map(|&rank| value(rank, index)).sum()
}

type Calls<B> = dyn Fn(&ElasticBuffer<B>, RawTensor, RawTensor, Call<'_, B>) -> Result<()>;
/// Computes an element of the output from the active ranks and its index.
type Oracle = dyn Fn(&[usize], usize) -> f32;

struct Case<B> {
    name: String,
    tensors: [RawTensor; 2],
    output_len: usize,
    is_symmetric: bool,
    calls: Box<Calls<B>>,
    expected: Box<Oracle>,
    graph: Box<dyn Fn()>,
}

pub struct Workload<'r, B: Target> {
    r: &'r Rank<B>,
    cases: Vec<Case<B>>,
    plain: [&'static B::Tensor<f32>; 2],
    pub symmetric: [Symmetric<f32, B>; 2],
}

impl<'r, B: Target> Workload<'r, B> {
    /// The last rank slot is the root of rooted calls, and must be active.
    pub fn new(
        r: &'r Rank<B>,
        buffer: &ElasticBuffer<B>,
        topology: Topology,
        is_newcomer: bool,
    ) -> Self {
        let input = Vec::from_iter((0..LONGEST).map(|index| value(r.rank, index)));
        let take = |()| if is_newcomer { buffer.adopt(LONGEST) } else { buffer.alloc(LONGEST) };
        let mut symmetric = [(); 2].map(take).map(Result::unwrap);
        buffer.copy_from_host(&input, &mut symmetric[0], r.call()).unwrap();
        let mut all =
            Self { r, cases: Vec::new(), plain: [r.tensor(&input), r.tensor(&input)], symmetric };
        let transport =
            if topology == Topology::Mapped { Transport::Auto } else { Transport::Proxy };
        for (&algorithm, len) in algorithms(transport)
            .iter()
            .flat_map(|a| [1, 130, 600, LONGEST / 8].map(|len| (a, len)))
        {
            all.add_all_reduces(buffer, algorithm, len);
            all.add_sharded(buffer, algorithm, len);
        }
        all.add_moe(buffer, Routing::grouped, false);
        all.add_moe(buffer, |routing, _| routing, true);
        all
    }

    /// The start of the memory that the cases use as inputs (`index` 0) or as outputs.
    fn backing(&self, symmetric: bool, index: usize, len: usize) -> RawTensor {
        match symmetric {
            true => {
                // SAFETY: it is within the tensor, which outlives the cases.
                unsafe { RawTensor::new(self.symmetric[index].as_ptr().cast(), len, DType::F32) }
                    .symmetric()
            }
            false => raw::<B, f32>(self.plain[index], 0, len),
        }
    }

    fn add(
        &mut self,
        buffer: &ElasticBuffer<B>,
        (name, lens, symmetric): (String, [usize; 2], bool),
        calls: impl Fn(&ElasticBuffer<B>, RawTensor, RawTensor, Call<'_, B>) -> Result<()> + 'static,
        expected: impl Fn(&[usize], usize) -> f32 + 'static,
    ) {
        let tensors = [0, 1].map(|index| self.backing(symmetric, index, lens[index]));
        let graph = B::capture(&self.r.stream, || {
            calls(buffer, tensors[0], tensors[1], self.r.call()).unwrap()
        });
        let name = format!("{name}, {lens:?}, symmetric: {symmetric}");
        self.cases.push(Case {
            name,
            tensors,
            output_len: lens[1],
            is_symmetric: symmetric,
            calls: Box::new(calls),
            expected: Box::new(expected),
            graph,
        });
    }

    fn add_all_reduces(&mut self, buffer: &ElasticBuffer<B>, algorithm: Algorithm, len: usize) {
        for (op, symmetric) in [(ReduceOp::Sum, false), (ReduceOp::Avg, true)] {
            let divisor =
                move |ranks: &[usize]| if op == ReduceOp::Avg { ranks.len() as f32 } else { 1.0 };
            self.add(
                buffer,
                (format!("all_reduce by {algorithm}"), [8 * len; 2], symmetric),
                move |b, x, mut y, call| b.all_reduce(&x, &mut y, op, call.algorithm(algorithm)),
                move |ranks, index| sum(ranks, index) / divisor(ranks),
            );
            // A row of one element is normalised to its sign, so the sum shows in the residual.
            let [normed, weight] =
                [len, 1].map(|len| raw::<B, f32>(self.r.tensor(&vec![1f32; len]), 0, len));
            self.add(
                buffer,
                (format!("all_reduce_rms_norm by {algorithm}"), [len; 2], symmetric),
                move |b, x, mut y, call| {
                    b.all_reduce_rms_norm(
                        &x,
                        &mut { normed },
                        RmsNorm::new(&mut y, &weight, 1.0),
                        call.algorithm(algorithm),
                    )
                },
                |ranks, index| UNTOUCHED + sum(ranks, index),
            );
        }
    }

    fn add_sharded(&mut self, buffer: &ElasticBuffer<B>, algorithm: Algorithm, len: usize) {
        let (rank, n) = (self.r.rank, buffer.num_ranks());
        let or_untouched = |ranks: &[usize], from: usize, value| {
            if ranks.contains(&from) { value } else { UNTOUCHED }
        };
        for (rows, symmetric) in [(1, false), (1, true), (2, false)]
            .into_iter()
            .filter(|(rows, _)| len.is_multiple_of(*rows))
        {
            let run = len / rows;
            self.add(
                buffer,
                (format!("all_gather of {rows} rows by {algorithm}"), [len, n * len], symmetric),
                move |b, x, mut y, call| {
                    let call = call.algorithm(algorithm).allow_absent();
                    b.all_gather(&x, &mut y, Along::dim(1, &[rows, run]), call)
                },
                move |ranks, i| {
                    or_untouched(
                        ranks,
                        i / run % n,
                        value(i / run % n, i / run / n * run + i % run),
                    )
                },
            );
            self.add(
                buffer,
                (
                    format!("reduce_scatter of {rows} rows by {algorithm}"),
                    [n * len, len],
                    symmetric,
                ),
                move |b, x, mut y, call| {
                    b.reduce_scatter(
                        &x,
                        &mut y,
                        ReduceOp::Sum,
                        Along::dim(1, &[rows, n * run]),
                        call.algorithm(algorithm),
                    )
                },
                move |ranks, i| sum(ranks, (i / run * n + rank) * run + i % run),
            );
        }
        let lens = Rc::new(vec![len; n]);
        self.add(
            buffer,
            (format!("all_to_all by {algorithm}"), [n * len; 2], false),
            move |b, x, mut y, call| {
                let call = call.algorithm(algorithm).allow_absent();
                match len % 2 {
                    0 => b.all_to_all(&x, &mut y, call),
                    _ => b.all_to_all_uneven(&x, &lens, &mut y, &lens, call),
                }
            },
            move |ranks, i| or_untouched(ranks, i / len, value(i / len, rank * len + i % len)),
        );
        let root = *active(buffer).last().unwrap();
        self.add(
            buffer,
            (format!("reduce and broadcast by {algorithm}"), [len; 2], false),
            move |b, _, mut y, call| {
                let reduced = b.reduce(&mut y, ReduceOp::Sum, root, call.algorithm(algorithm));
                reduced.and(b.broadcast(&mut y, root, call.algorithm(algorithm)))
            },
            |ranks, _| UNTOUCHED * ranks.len() as f32,
        );
    }

    /// Each rank slot has one expert, which changes nothing. A token goes to two neighbouring ones.
    fn add_moe(
        &mut self,
        buffer: &ElasticBuffer<B>,
        layout: fn(Routing, usize) -> Routing,
        symmetric: bool,
    ) {
        let (r, rank, n) = (self.r, self.r.rank, buffer.num_ranks());
        let (tokens, expert) =
            (MAX_TOKENS - 10 - rank, move |token: usize, k: usize| (token + k) % n);
        let routing = layout(Routing::new(tokens, n, 2), 4);
        let ids = Vec::from_iter((0..2 * tokens).map(|i| expert(i / 2, i % 2) as i32));
        let words = |values: &[i32]| raw::<B, i32>(r.tensor(values), 0, values.len());
        // With room for a larger `max_tokens`.
        let (ids, handle) =
            (words(&ids), words(&vec![0; 2 * buffer.moe_handle_len(&routing).unwrap()]));
        let absent = words(&[0]);
        let rows_len = buffer.moe_max_rows(&routing).unwrap() * HIDDEN;
        let rows = match symmetric {
            // SAFETY: the end of the tensor, which the case's output does not reach.
            true => unsafe {
                RawTensor::new(
                    self.symmetric[1].as_ptr().add(LONGEST / 2).cast(),
                    rows_len,
                    DType::F32,
                )
            }
            .symmetric(),
            false => raw::<B, f32>(r.tensor(&vec![0f32; rows_len]), 0, rows_len),
        };
        self.add(
            buffer,
            (format!("dispatch and combine of {routing:?}"), [tokens * HIDDEN; 2], false),
            move |b, x, mut y, call| {
                let (mut handle, mut rows, mut absent) = (handle, rows, absent);
                let input = DispatchIn::new(&x, HIDDEN).ids(&ids);
                let output = DispatchOut::new(&mut rows, HIDDEN).absent(&mut absent);
                let dispatched = b.dispatch(&routing, &mut handle, input, output, call);
                let (input, output) =
                    (CombineIn::new(&rows, HIDDEN), CombineOut::new(&mut y, HIDDEN));
                dispatched.and(b.combine(&routing, &handle, input, output, call))
            },
            move |ranks, i| {
                value(rank, i)
                    * (0..2).filter(|&k| ranks.contains(&expert(i / HIDDEN, k))).count() as f32
            },
        );
    }

    /// Odd ranks make the calls anew, and the others replay their graphs.
    pub fn run(&self, buffer: &ElasticBuffer<B>) {
        let (r, ranks) = (self.r, active(buffer));
        for Case { name, tensors: [x, y], output_len, calls, expected, graph, .. } in &self.cases {
            buffer.copy_from_host(&vec![UNTOUCHED; *output_len], &mut { *y }, r.call()).unwrap();
            if r.rank % 2 == 0 {
                graph()
            } else {
                calls(buffer, *x, *y, r.call()).unwrap()
            }
            let found = r.read::<f32>(buffer, y, *output_len);
            let wrong = (0..*output_len).find(|&index| found[index] != expected(&ranks, index));
            assert_eq!(wrong, None, "{name}, on rank {} of {ranks:?}", r.rank);
        }
    }

    /// Each case fails on rank 0, and is then skipped there, eagerly and in its graph. Its output
    /// must be poison each time, and what lies behind that untouched.
    pub fn fail(&self, buffer: &ElasticBuffer<B>) {
        let r = self.r;
        for (index, case) in self.cases.iter().enumerate() {
            let Case { name, tensors: [x, y], output_len, calls, graph, .. } = case;
            let len = LONGEST.min(output_len + 64);
            let mut whole = self.backing(case.is_symmetric, 1, len);
            fail_alone(r, buffer, || {
                for turn in index..index + 3 {
                    buffer.copy_from_host(&vec![UNTOUCHED; len], &mut whole, r.call()).unwrap();
                    if turn % 2 == 0 {
                        graph()
                    } else {
                        drop(calls(buffer, *x, *y, r.call()))
                    }
                    let found = r.peek::<f32>(buffer, &whole, len);
                    let bits = |i| if i < *output_len { !0 } else { UNTOUCHED.to_bits() };
                    let wrong = (0..len).find(|&i| found[i].to_bits() != bits(i));
                    assert_eq!(wrong, None, "{name}, in turn {}", turn - index);
                }
            });
        }
        self.run(buffer);
    }
}
