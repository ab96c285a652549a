//! One dispatch and combine of all ranks, drawn from a seed.

use elastic_buffer::moe::{Routing, ScaleOrder, Scaling};
use elastic_buffer::{DType, Moe};
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

use crate::harness::profile::Profile;
use crate::reference::data::{Rng, rng};

pub(super) const SCALE_GROUP: usize = 128;
const MAX_ALIGNMENT: usize = 128;
const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Payload {
    /// Values of the case's `dtype`.
    Plain,
    /// FP8 values, with an f32 scale for each 128.
    Fp8,
    /// Bytes, with a byte of scale for each 16.
    Opaque,
    Quantized(Scaling),
}

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Distribution {
    Uniform,
    /// Low ids are far more popular.
    Skewed,
    /// Each token chooses within four of eight groups.
    GroupLimited,
    /// Some ids are masked or repeated.
    Messy,
}

/// The largest sizes that any case of a profile may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub num_ranks: usize,
    pub max_tokens: usize,
    pub row_bytes: usize,
    /// The most rows that a rank receives, grouped or not.
    pub rows: usize,
    experts_per_rank: usize,
    top_k: usize,
}

/// The profile's types that combine takes, or else bf16.
fn dtypes(profile: &Profile) -> Vec<DType> {
    let dtypes: Vec<_> =
        profile.dtypes.iter().copied().filter(|dtype| FLOATS.contains(dtype)).collect();
    if dtypes.is_empty() { vec![DType::BF16] } else { dtypes }
}

impl Limits {
    pub fn new(profile: &Profile, num_ranks: usize) -> Self {
        let Profile { num_tokens: max_tokens, num_topk: top_k, .. } = *profile;
        let size = dtypes(profile).iter().map(|dtype| dtype.size()).max().unwrap_or(2);
        let experts_per_rank = profile.num_experts.div_ceil(num_ranks) + 1;
        let rows = max_tokens * top_k * 3 / 2 + experts_per_rank * MAX_ALIGNMENT;
        Self {
            num_ranks,
            max_tokens,
            row_bytes: size * profile.hidden + 4,
            rows,
            experts_per_rank,
            top_k,
        }
    }

    pub fn moe(&self) -> Moe {
        Moe::new(self.max_tokens, self.row_bytes)
            .max_experts(self.num_ranks * self.experts_per_rank)
            .max_top_k(self.top_k)
    }

    /// The plain and the symmetric bytes that any case's tensors fit in.
    pub fn memory_bytes(&self) -> (usize, usize) {
        let (n, tokens) = (self.num_ranks, self.max_tokens + 4);
        let per_row = self.row_bytes.next_multiple_of(16) + 16 * self.top_k + 64;
        let handle = 4
            * (n + 1)
            * ((self.experts_per_rank + 2) * (tokens / 16 + 12) + tokens * (2 * self.top_k + 1));
        let rows = self.rows + 4;
        ((3 * rows + 6 * tokens) * per_row + handle + (1 << 16), 2 * rows * per_row + (1 << 12))
    }
}

/// The shape and options of one dispatch and combine. Errors print its `Debug` form.
#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub seed: u64,
    pub limits: Limits,
    /// The number of tokens on each rank.
    pub tokens: Vec<usize>,
    pub hidden: usize,
    pub dtype: DType,
    pub payload: Payload,
    pub alignment: Option<usize>,
    pub symmetric: bool,
    pub choice: Distribution,
    pub num_experts: usize,
    pub experts_per_rank: usize,
    pub top_k: usize,
    pub placed: bool,
    pub id_dtype: DType,
    /// The layouts of the input's scales and of the output's.
    pub orders: [ScaleOrder; 2],
    pub zero_padding: bool,
    pub misaligned: bool,
    pub batch: usize,
    pub exact_sums: bool,
    pub weighted: bool,
    pub carries: bool,
    pub biases: usize,
}

impl Case {
    /// The case with the profile's own shape, uniform routing and no optional tensors.
    pub fn of(profile: &Profile, num_ranks: usize, seed: u64) -> Self {
        Self {
            seed,
            limits: Limits::new(profile, num_ranks),
            tokens: vec![profile.num_tokens; num_ranks],
            hidden: profile.hidden,
            dtype: dtypes(profile)[0],
            payload: Payload::Plain,
            alignment: None,
            symmetric: false,
            choice: Distribution::Uniform,
            num_experts: profile.num_experts,
            experts_per_rank: profile.num_experts.div_ceil(num_ranks),
            top_k: profile.num_topk,
            placed: false,
            id_dtype: DType::I64,
            orders: [ScaleOrder::RowMajor; 2],
            zero_padding: false,
            misaligned: false,
            batch: 0,
            exact_sums: false,
            weighted: false,
            carries: false,
            biases: 0,
        }
    }

    /// Draws a case in which every option is random, and with `random_sizes` the shape too.
    pub fn draw(profile: &Profile, num_ranks: usize, seed: u64) -> Self {
        fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
            from[rng.random_range(0..from.len())]
        }
        let (rng, mut case) = (&mut rng(seed, "moe case", 0), Self::of(profile, num_ranks, seed));
        if profile.random_sizes {
            let mut up_to = |least: usize, most: usize| {
                let choices = [
                    least,
                    rng.random_range(least..=most),
                    rng.random_range(least..=most.div_ceil(8).max(least)),
                    most,
                ];
                pick(rng, &choices)
            };
            case.tokens.iter_mut().for_each(|tokens| *tokens = up_to(0, *tokens));
            (case.num_experts, case.top_k) = (up_to(1, case.num_experts), up_to(1, case.top_k));
            let unit = [1, 8, SCALE_GROUP, SCALE_GROUP][up_to(0, 3)].min(case.hidden);
            case.hidden = unit * up_to(1, case.hidden / unit);
        }
        case.placed = rng.random_ratio(1, 3);
        case.experts_per_rank = case.num_experts.div_ceil(num_ranks) + usize::from(case.placed);
        case.dtype = pick(rng, &dtypes(profile));
        case.misaligned = rng.random_ratio(1, 6);
        let scaling = pick(rng, &[Scaling::Tight, Scaling::PowerOfTwo]);
        case.payload = match pick(
            rng,
            &[Payload::Plain, Payload::Fp8, Payload::Opaque, Payload::Quantized(scaling)],
        ) {
            Payload::Quantized(_) if case.misaligned || case.hidden % SCALE_GROUP != 0 => {
                Payload::Plain
            }
            payload => payload,
        };
        case.alignment = pick(rng, &[None, None, None, Some(1), Some(3), Some(MAX_ALIGNMENT)]);
        case.symmetric = rng.random();
        case.choice = pick(
            rng,
            &[
                Distribution::Uniform,
                Distribution::Skewed,
                Distribution::GroupLimited,
                Distribution::Messy,
            ],
        );
        case.id_dtype = pick(rng, &[DType::I32, DType::U32, DType::I64]);
        case.orders = [(); 2].map(|()| pick(rng, &[ScaleOrder::RowMajor, ScaleOrder::ColumnMajor]));
        case.exact_sums = 4 * case.hidden <= case.limits.row_bytes && rng.random();
        (case.zero_padding, case.weighted, case.carries) = rng.random();
        (case.batch, case.biases) = (rng.random_range(0..2), rng.random_range(0..3));
        case
    }

    pub fn routing(&self, rank: usize) -> Routing {
        let mut routing =
            Routing::new(self.tokens[rank], self.num_experts, self.top_k).batch(self.batch);
        if self.placed {
            routing = routing.experts_per_rank(self.experts_per_rank);
        }
        if self.exact_sums {
            routing = routing.exact_sums();
        }
        self.alignment.map_or(routing, |alignment| routing.grouped(alignment))
    }

    /// The type of the values as they are sent, and the type and number of a row's scales.
    pub(super) fn format(&self) -> (DType, DType, usize) {
        match self.payload {
            Payload::Plain => (self.dtype, DType::U8, 0),
            Payload::Opaque => (DType::U8, DType::U8, self.hidden.div_ceil(16)),
            _ => (DType::F8E4M3, DType::F32, self.hidden.div_ceil(SCALE_GROUP)),
        }
    }

    /// The bytes of a token as dispatch reads it, and as it is sent.
    pub fn token_bytes(&self) -> (usize, usize) {
        let (dtype, scale, scales) = self.format();
        let sent = self.hidden * dtype.size() + scales * scale.size();
        (if matches!(self.payload, Payload::Quantized(_)) { 2 * self.hidden } else { sent }, sent)
    }

    /// The physical expert of each expert. With `placed` they are shuffled, and one in sixteen is
    /// dropped.
    pub(super) fn placement(&self) -> Vec<i32> {
        let mut physical: Vec<_> =
            (0..(self.tokens.len() * self.experts_per_rank) as i32).collect();
        if self.placed {
            let rng = &mut rng(self.seed, "placement", 0);
            physical.shuffle(rng);
            physical.iter_mut().filter(|_| rng.random_ratio(1, 16)).for_each(|expert| *expert = -1);
        }
        physical.truncate(self.num_experts);
        physical
    }

    /// The top-k expert ids of a rank's tokens, each with its weight.
    pub(super) fn choices(&self, rank: usize) -> Vec<(i64, f32)> {
        let (rng, experts) = (&mut rng(self.seed, "choices", rank as u64), self.num_experts);
        let mut choices = Vec::<(i64, f32)>::new();
        for _ in 0..self.tokens[rank] {
            let groups: Vec<_> = [0, 1, 2, 3, 4, 5, 6, 7].sample(rng, 4).copied().collect();
            let first = choices.len();
            while choices.len() < first + self.top_k {
                let any = rng.random_range(0..experts);
                let id = match self.choice {
                    Distribution::Messy if rng.random_ratio(1, 4) => -1,
                    Distribution::Messy => {
                        (any % (2 * self.top_k)) as i64 * experts.div_ceil(2 * self.top_k) as i64
                            % experts as i64
                    }
                    Distribution::Skewed => (any as f64 * rng.random::<f64>().powi(3)) as i64,
                    Distribution::GroupLimited => {
                        ((groups[rng.random_range(0..4)] * experts + any) / 8) as i64
                    }
                    Distribution::Uniform => any as i64,
                };
                let distinct =
                    matches!(self.choice, Distribution::Uniform) && experts >= self.top_k;
                if !distinct || choices[first..].iter().all(|choice| choice.0 != id) {
                    choices.push((id, rng.random()));
                }
            }
        }
        choices
    }
}
