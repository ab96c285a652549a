//! Computes one rank's inputs and expected outputs for an MoE case.
//!
//! Every row is a slice of a small pool, at an offset that is a hash of whose row it is. So a rank
//! knows the others' rows without storing them, and a misplaced row has the wrong bytes.

use std::hash::{DefaultHasher, Hash, Hasher};

use elastic_buffer::DType;
use elastic_buffer::moe::{ScaleOrder, Scaling};
use float8::F8E4M3;
use half::{bf16, f16};
use rand::RngExt;
use rayon::prelude::*;

use super::case::{Case, Payload, SCALE_GROUP};
use crate::harness::device::POISON;
use crate::reference::data::{fill_chunks, random_bytes, rng};

const POOL_STARTS: usize = 65_521;
/// Outputs have this many extra rows, which must not be written.
const SPARE_ROWS: usize = 3;

/// A token: its source rank and its number there.
type Token = (usize, usize);
/// A received row: its token, and if rows are grouped its physical expert. `None` is padding.
type Row = Option<(Token, Option<usize>)>;

/// Gives the bytes of the row at an index, if that row is written.
type RowBytes<'a> = dyn Fn(usize) -> Option<Vec<u8>> + Sync + 'a;

/// The bytes of one rank's tensors. An output's are those expected of a tensor that was poisoned
/// before the call.
#[derive(Default)]
pub(crate) struct Solution {
    pub(super) x: Vec<u8>,
    pub(super) x_scales: Vec<u8>,
    pub(super) ids: Vec<u8>,
    pub(super) weights: Vec<u8>,
    pub(super) placement: Vec<u8>,
    /// Dispatch's outputs: rows, scales, ids, weights, sources, counts, offsets and rank offsets.
    pub(super) dispatched: [Vec<u8>; 8],
    pub(super) y: Vec<u8>,
    pub(super) y_weights: Vec<u8>,
    pub(super) carry: Vec<u8>,
    pub(super) biases: Vec<Vec<u8>>,
    /// Combine's outputs: rows and carried weights.
    pub(super) combined: [Vec<u8>; 2],
    /// For each rank, how many tokens it receives, and how many rows they fill.
    pub traffic: Vec<(usize, usize)>,
    /// The number of rows in dispatch's outputs, which is the same on all ranks.
    pub(super) num_rows: usize,
}

struct Solver<'a> {
    case: &'a Case,
    /// For each rank, token and top-k choice: the id, the weight and the physical expert.
    choices: Vec<Vec<(i64, f32, Option<usize>)>>,
    bytes: Vec<u8>,
    values: Vec<f32>,
}

fn hash(key: impl Hash) -> usize {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish() as usize % POOL_STARTS
}

fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).into(),
        DType::F16 => f16::from_f32(value).into(),
        _ => value,
    }
}

fn encode(values: &[f32], dtype: DType) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    let halves = bytes.as_chunks_mut().0.iter_mut().zip(values);
    match dtype {
        DType::BF16 => {
            halves.for_each(|(half, &value)| *half = bf16::from_f32(value).to_le_bytes())
        }
        DType::F16 => halves.for_each(|(half, &value)| *half = f16::from_f32(value).to_le_bytes()),
        _ => bytes.copy_from_slice(bytemuck::cast_slice(values)),
    }
    bytes
}

fn integers(values: impl Iterator<Item = i64>, dtype: DType) -> Vec<u8> {
    values.flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size())).collect()
}

/// Builds `count` rows of `bytes` each. A row for which `row` returns `None` is all `filler`.
fn matrix(count: usize, bytes: usize, filler: u8, row: &RowBytes<'_>) -> Vec<u8> {
    let mut all = vec![filler; count * bytes];
    fill_chunks(&mut all, bytes.max(1), &|index, target| {
        if let Some(row) = row(index) {
            target.copy_from_slice(&row);
        }
    });
    all
}

impl<'a> Solver<'a> {
    fn new(case: &'a Case) -> Self {
        let placement = case.placement();
        let physical = |id: i64| usize::try_from(placement[usize::try_from(id).ok()?]).ok();
        let of_rank = |rank| {
            case.choices(rank).into_iter().map(|(id, weight)| (id, weight, physical(id))).collect()
        };
        let (rng, len) = (&mut rng(case.seed, "values", 0), POOL_STARTS + case.hidden);
        // The values have many magnitudes, each for long enough that a whole scale group can be
        // tiny.
        let value = |i: usize| {
            round((rng.random::<f32>() - 0.5) * 2f32.powi((i / 300 % 28) as i32 - 20), case.dtype)
        };
        let values = (0..len).map(value).collect();
        Self {
            case,
            choices: (0..case.tokens.len()).map(of_rank).collect(),
            bytes: random_bytes(case.seed, 4 * len),
            values,
        }
    }

    fn choices(&self, (source, token): Token) -> &[(i64, f32, Option<usize>)] {
        &self.choices[source][token * self.case.top_k..][..self.case.top_k]
    }

    fn is_on(&self, physical: Option<usize>, rank: usize) -> bool {
        physical.is_some_and(|physical| physical / self.case.experts_per_rank == rank)
    }

    /// A token's physical experts on a rank, each once, in the order of its choices.
    fn physical_experts(&self, token: Token, rank: usize) -> Vec<usize> {
        let mut physical_experts = Vec::new();
        for physical in self
            .choices(token)
            .iter()
            .filter(|choice| self.is_on(choice.2, rank))
            .filter_map(|choice| choice.2)
        {
            if !physical_experts.contains(&physical) {
                physical_experts.push(physical);
            }
        }
        physical_experts
    }

    /// The tokens that a rank receives, and those of each of its experts.
    fn arrivals(&self, rank: usize) -> (Vec<Token>, Vec<Vec<Token>>) {
        let (local, mut all) = (self.case.experts_per_rank, Vec::new());
        let mut by_expert = vec![Vec::new(); local];
        for token in self
            .case
            .tokens
            .iter()
            .enumerate()
            .flat_map(|(source, &count)| (0..count).map(move |token| (source, token)))
        {
            let physical_experts = self.physical_experts(token, rank);
            all.extend((!physical_experts.is_empty()).then_some(token));
            physical_experts
                .into_iter()
                .for_each(|physical| by_expert[physical % local].push(token));
        }
        (all, by_expert)
    }

    fn rows(&self, rank: usize) -> Vec<Row> {
        let (all, by_expert) = self.arrivals(rank);
        let Some(alignment) = self.case.alignment else {
            return all.into_iter().map(|token| Some((token, None))).collect();
        };
        let mut rows = Vec::new();
        for (physical, tokens) in (rank * self.case.experts_per_rank..).zip(by_expert) {
            rows.extend(tokens.into_iter().map(|token| Some((token, Some(physical)))));
            rows.resize(rows.len().next_multiple_of(alignment), None);
        }
        rows
    }

    fn pool_row(&self, key: impl Hash) -> &[f32] {
        &self.values[hash(key)..][..self.case.hidden]
    }

    /// A token's row and its scales, as they arrive.
    fn payload(&self, token: Token) -> (Vec<u8>, Vec<u8>) {
        let (dtype, scale, scales) = self.case.format();
        let Payload::Quantized(scaling) = self.case.payload else {
            let bytes = |salt, len| self.bytes[hash((token, salt))..][..len].to_vec();
            return (bytes(0, self.case.hidden * dtype.size()), bytes(1, scales * scale.size()));
        };
        let (mut row, mut scales) = (Vec::new(), Vec::new());
        for group in self.pool_row(token).chunks(SCALE_GROUP) {
            let group = group.iter().map(|&value| round(value, DType::BF16));
            let tight = group.clone().map(f32::abs).fold(1e-4, f32::max) / 448.0;
            let scale = if scaling == Scaling::Tight {
                tight
            } else {
                f64::from(tight).log2().ceil().exp2() as f32
            };
            row.extend(group.map(|value| F8E4M3::from_f32(value * scale.recip()).to_bits()));
            scales.extend(scale.to_le_bytes());
        }
        (row, scales)
    }

    fn scales(&self, order: ScaleOrder, count: usize, row: &RowBytes<'_>) -> Vec<u8> {
        let (_, scale, scales) = self.case.format();
        let (size, by_row) = (scale.size(), matrix(count, scales * scale.size(), POISON, row));
        if order == ScaleOrder::RowMajor {
            return by_row;
        }
        (0..scales * count)
            .flat_map(|i| &by_row[(i % count * scales + i / count) * size..][..size])
            .copied()
            .collect()
    }

    fn solve_inputs(&self, rank: usize, solution: &mut Solution) {
        let (case, choices) = (self.case, &self.choices[rank]);
        let (tokens, quantized) =
            (case.tokens[rank], matches!(case.payload, Payload::Quantized(_)));
        solution.ids = integers(choices.iter().map(|choice| choice.0), case.id_dtype);
        solution.weights = choices.iter().flat_map(|choice| choice.1.to_le_bytes()).collect();
        solution.placement = bytemuck::cast_slice(&case.placement()).to_vec();
        if quantized {
            solution.x = matrix(tokens, 2 * case.hidden, 0, &|token| {
                Some(encode(self.pool_row((rank, token)), DType::BF16))
            });
        } else {
            solution.x = matrix(tokens, case.hidden * case.format().0.size(), 0, &|token| {
                Some(self.payload((rank, token)).0)
            });
            solution.x_scales =
                self.scales(case.orders[0], tokens, &|token| Some(self.payload((rank, token)).1));
        }
    }

    fn solve_dispatch(&self, rank: usize, rows: &[Row], num_rows: usize) -> [Vec<u8>; 8] {
        let (case, (dtype, scale, scales)) = (self.case, self.case.format());
        let (row_bytes, local) = (case.hidden * dtype.size(), case.experts_per_rank);
        let payload = |index: usize| match rows.get(index)? {
            Some((token, _)) => Some(self.payload(*token)),
            None => case.zero_padding.then(|| (vec![0; row_bytes], vec![0; scales * scale.size()])),
        };
        let labels = |row: &Row| match *row {
            None => vec![(-1, 0.0)],
            Some((token, Some(physical))) => {
                let weights = self
                    .choices(token)
                    .iter()
                    .filter(|choice| choice.2 == Some(physical))
                    .map(|choice| choice.1);
                vec![((physical % local) as i64, weights.sum())]
            }
            Some((token, None)) => {
                let here = |&(_, weight, physical): &(i64, f32, Option<usize>)| {
                    physical
                        .filter(|_| self.is_on(physical, rank))
                        .map_or((-1, 0.0), |physical| ((physical % local) as i64, weight))
                };
                self.choices(token).iter().map(here).collect()
            }
        };
        let (labels, width): (Vec<(i64, f32)>, _) =
            (rows.iter().flat_map(labels).collect(), self.width());
        let poisoned = |mut bytes: Vec<u8>, words: usize| {
            bytes.resize(4 * words, POISON);
            bytes
        };
        let source = |row: &Row| {
            row.map_or(-1, |((source, token), _)| (source * case.limits.max_tokens + token) as i64)
        };
        let (all, by_expert) = self.arrivals(rank);
        let aligned =
            |tokens: &Vec<Token>| tokens.len().next_multiple_of(case.alignment.unwrap_or(1)) as i64;
        [
            matrix(num_rows, row_bytes, POISON, &|index| Some(payload(index)?.0)),
            self.scales(case.orders[1], num_rows, &|index| Some(payload(index)?.1)),
            integers(
                labels
                    .iter()
                    .map(|label| label.0)
                    .chain(std::iter::repeat(-1))
                    .take(num_rows * width),
                case.id_dtype,
            ),
            poisoned(
                labels.iter().flat_map(|label| label.1.to_le_bytes()).collect(),
                num_rows * width,
            ),
            poisoned(integers(rows.iter().map(source), DType::I32), num_rows),
            integers(by_expert.iter().map(|tokens| tokens.len() as i64), DType::I32),
            integers(
                (0..=local).map(|expert| by_expert[..expert].iter().map(aligned).sum()),
                DType::I32,
            ),
            integers(
                (0..=case.tokens.len())
                    .map(|source| all.partition_point(|token| token.0 < source) as i64),
                DType::I32,
            ),
        ]
    }

    /// The number of ids or weights in a received row.
    fn width(&self) -> usize {
        if self.case.alignment.is_some() { 1 } else { self.case.top_k }
    }

    /// An expert's result for a row, and the row's weight.
    fn result(&self, token: Token, rank: usize, physical: Option<usize>) -> (&[f32], f32) {
        let weight = if self.case.weighted {
            hash((token, rank, physical, 1)) as f32 / POOL_STARTS as f32
        } else {
            1.0
        };
        (self.pool_row((token, rank, physical)), weight)
    }

    fn carried(&self, token: Token, rank: usize, physical: Option<usize>, k: usize) -> [u8; 4] {
        (hash((token, rank, physical.ok_or(k))) as f32 + 1.0).to_le_bytes()
    }

    /// A token's combined row. `hosts` are the sets of ranks that add up their partial sums before
    /// sending them to a token of another host.
    fn sum(&self, token: Token, hosts: &[Vec<usize>]) -> Vec<f32> {
        let (case, mut total) = (self.case, vec![0f32; self.case.hidden]);
        let add = |sum: &mut [f32], (row, weight): (&[f32], f32)| {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value)
        };
        let send = |mut sum: Vec<f32>| {
            sum.iter_mut()
                .filter(|_| !case.exact_sums)
                .for_each(|value| *value = round(*value, case.dtype));
            sum
        };
        let of_rank = |rank: usize| {
            let mut physical_experts: Vec<_> = self
                .physical_experts(token, rank)
                .into_iter()
                .map(|physical| case.alignment.map(|_| physical))
                .collect();
            physical_experts.dedup();
            let mut partial = vec![0f32; case.hidden];
            physical_experts
                .into_iter()
                .for_each(|physical| add(&mut partial, self.result(token, rank, physical)));
            send(partial)
        };
        // The partial sums are added in the order of the ranks that send them.
        let position = hosts
            .iter()
            .find_map(|host| host.iter().position(|&rank| rank == token.0))
            .unwrap_or(0);
        let mut senders: Vec<(usize, &[usize])> = Vec::new();
        for host in hosts {
            match host.contains(&token.0) {
                true => senders.extend(host.chunks(1).map(|rank| (rank[0], rank))),
                false => senders.push((host[position % host.len()], host)),
            }
        }
        senders.sort();
        for (_, ranks) in senders {
            let mut sum = vec![0f32; case.hidden];
            let busy = ranks.iter().filter(|&&rank| !self.physical_experts(token, rank).is_empty());
            if busy.map(|&rank| add(&mut sum, (&of_rank(rank), 1.0))).count() > 0 {
                add(&mut total, (&send(sum), 1.0));
            }
        }
        (0..case.biases).for_each(|bias| add(&mut total, (self.pool_row((token, bias)), 1.0)));
        total
    }

    fn solve_combine(
        &self,
        rank: usize,
        rows: &[Row],
        hosts: &[Vec<usize>],
        solution: &mut Solution,
    ) {
        // Inputs that combine must never read are NaN.
        const UNREAD: u8 = 0xff;
        let (case, num_rows, width) = (self.case, solution.num_rows, self.width());
        let (tokens, row_bytes) = (case.tokens[rank], case.hidden * case.dtype.size());
        let row = |index: usize| rows.get(index).copied().flatten();
        let result = |index| row(index).map(|(token, physical)| self.result(token, rank, physical));
        solution.y = matrix(num_rows, row_bytes, UNREAD, &|index| {
            Some(encode(result(index)?.0, case.dtype))
        });
        solution.y_weights =
            matrix(num_rows, 4, UNREAD, &|index| Some(result(index)?.1.to_le_bytes().into()));
        solution.carry = matrix(num_rows * width, 4, UNREAD, &|i| {
            row(i / width)
                .map(|(token, physical)| self.carried(token, rank, physical, i % width).into())
        });
        let bias = |bias| {
            matrix(tokens, row_bytes, 0, &|token| {
                Some(encode(self.pool_row(((rank, token), bias)), case.dtype))
            })
        };
        solution.biases = (0..case.biases).map(bias).collect();
        let carried = |i: usize| {
            let (token, physical) = ((rank, i / case.top_k), self.choices[rank][i].2?);
            Some(
                self.carried(
                    token,
                    physical / case.experts_per_rank,
                    case.alignment.map(|_| physical),
                    i % case.top_k,
                )
                .into(),
            )
        };
        solution.combined = [
            matrix(tokens + 1, row_bytes, POISON, &|token| {
                (token < tokens).then(|| encode(&self.sum((rank, token), hosts), case.dtype))
            }),
            matrix(if case.carries { tokens * case.top_k } else { 0 }, 4, 0, &carried),
        ];
    }
}

impl Case {
    /// Solves the case for `rank`, after halving every rank's tokens until no rank receives more
    /// rows than the limits allow. Combine is solved only if `hosts` is given.
    pub fn solve(&mut self, rank: usize, hosts: Option<&Vec<Vec<usize>>>) -> Solution {
        loop {
            let solver = Solver::new(self);
            let rows: Vec<_> =
                (0..self.tokens.len()).into_par_iter().map(|rank| solver.rows(rank)).collect();
            let most = rows.iter().map(Vec::len).max().unwrap_or(0);
            if most <= self.limits.rows {
                let traffic = |(rank, rows): (usize, &Vec<Row>)| {
                    (solver.arrivals(rank).0.len(), rows.iter().flatten().count())
                };
                let num_rows = most + SPARE_ROWS;
                let dispatched = solver.solve_dispatch(rank, &rows[rank], num_rows);
                let mut solution = Solution {
                    traffic: rows.iter().enumerate().map(traffic).collect(),
                    num_rows,
                    dispatched,
                    ..Default::default()
                };
                solver.solve_inputs(rank, &mut solution);
                if let Some(hosts) = hosts {
                    solver.solve_combine(rank, &rows[rank], hosts, &mut solution);
                }
                return solution;
            }
            self.tokens.iter_mut().for_each(|tokens| *tokens /= 2);
        }
    }
}
