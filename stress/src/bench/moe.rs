//! The dispatch and combine benchmarks.

use elastic_buffer::moe::Scaling;

use super::arenas::Memory;
use super::context::BenchContext;
use super::table::Row;
use super::timer::Run;
use crate::harness::device::TestDevice;
use crate::harness::error::{Error, Result};
use crate::reference::moe::{Case, Fixture, Limits, MoeMemory, Payload, Solution};

const GROUP_ALIGNMENT: usize = 128;
/// A decode profile is also timed with this many tokens, where nearly all time is fixed cost.
const FEW_TOKENS: usize = 8;
const MAX_DECODE_TOKENS: usize = 256;
const SM_BUDGETS: [usize; 4] = [4, 8, 16, 32];

/// How many sets of tensors take turns, so that none is found in a cache.
fn num_sets(device: &dyn TestDevice, limits: &Limits) -> usize {
    (device.past_cache_bytes() / 4 / (limits.max_tokens * limits.row_bytes).max(1)).clamp(1, 4)
}

/// The plain and the symmetric bytes of all sets.
pub(super) fn memory_bytes(device: &dyn TestDevice, limits: &Limits) -> (usize, usize) {
    let (sets, (plain, symmetric)) = (num_sets(device, limits), limits.memory_bytes());
    (sets * plain, sets * symmetric)
}

impl BenchContext<'_> {
    pub(super) fn moe(&self, memory: MoeMemory) -> Result<()> {
        let profile = self.profile;
        let usual = Case::of(profile, self.num_ranks(), profile.seed);
        if (FEW_TOKENS + 1..=MAX_DECODE_TOKENS).contains(&profile.num_tokens) {
            let tokens = vec![FEW_TOKENS; self.num_ranks()];
            self.moe_batch(&Case { tokens, ..usual.clone() }, memory)?;
        }
        self.moe_batch(&usual, memory)
    }

    fn moe_batch(&self, usual: &Case, memory: MoeMemory) -> Result<()> {
        let (profile, rank) = (self.profile, self.rank());
        let quantized = (profile.hidden % 128 == 0).then_some(Payload::Quantized(Scaling::Tight));
        for alignment in [None, Some(GROUP_ALIGNMENT)] {
            for payload in [Payload::Plain, Payload::Fp8]
                .into_iter()
                .chain(quantized.filter(|_| alignment.is_none()))
            {
                let mut case = Case { payload, alignment, ..usual.clone() };
                let solution = case.solve(
                    rank,
                    (payload == Payload::Plain).then_some(&self.topology.reduce_groups),
                );
                for symmetric in [true, false] {
                    self.moe_rows(&Case { symmetric, ..case.clone() }, &solution, memory)?;
                }
            }
        }
        Ok(())
    }

    fn moe_rows(&self, case: &Case, solution: &Solution, mut memory: MoeMemory) -> Result<()> {
        let fixture = |_| Fixture::new(self.device, self.buffer, case, solution, &mut memory);
        let sets =
            (0..num_sets(self.device, &case.limits)).map(fixture).collect::<Result<Vec<_>>>()?;
        let most = self.buffer.num_sms();
        let sweeps = case.symmetric
            && case.tokens[0] == self.profile.num_tokens
            && case.alignment.is_none()
            && case.payload == Payload::Plain
            && self.device.raw_streams().is_some();
        for num_sms in [most]
            .into_iter()
            .chain(SM_BUDGETS.into_iter().filter(|&budget| sweeps && budget < most))
        {
            self.moe_row(case, solution, &sets, (true, num_sms))?;
            if case.payload == Payload::Plain {
                self.moe_row(case, solution, &sets, (false, num_sms))?;
            }
        }
        Ok(())
    }

    fn moe_row(
        &self,
        case: &Case,
        solution: &Solution,
        sets: &[Fixture<'_>],
        (dispatch, num_sms): (bool, usize),
    ) -> Result<()> {
        let (device, tokens, (read, sent)) =
            (self.device, case.tokens[self.rank()], case.token_bytes());
        let mean = |of: fn(&(usize, usize)) -> usize| {
            solution.traffic.iter().map(of).sum::<usize>() / self.num_ranks()
        };
        let (arrivals, rows) = (mean(|traffic| traffic.0), mean(|traffic| traffic.1));
        let zero_copy = case.symmetric
            && (dispatch || case.alignment.is_none())
            && self.buffer.ranks().values().all(|peer| peer.route == elastic_buffer::Route::Mapped);
        let moved = tokens * read + rows * sent + if zero_copy { 0 } else { 2 * arrivals * sent };

        let (op, memory) = (
            if dispatch { "dispatch" } else { "combine" },
            if case.symmetric { Memory::Symmetric } else { Memory::Plain },
        );
        let dtype =
            if case.payload == Payload::Plain { case.dtype.to_string() } else { "fp8".into() };
        let mut words = vec![if case.alignment.is_some() {
            "grouped".into()
        } else {
            "a row a token".to_string()
        }];
        words.extend(matches!(case.payload, Payload::Quantized(_)).then(|| "from bf16".into()));
        words.extend((num_sms != self.buffer.num_sms()).then(|| format!("{num_sms} SMs")));
        let name = format!("{op} {tokens} {dtype} {memory:?} {}", words.join(" ")).to_lowercase();

        let count = self.count_for(rows * sent).max(sets.len());
        let one = |set: &Fixture<'_>| {
            if dispatch { set.dispatch(false, false, num_sms) } else { set.combine(false, num_sms) }
        };
        sets.iter().try_for_each(Fixture::poison)?;
        let body = &|| self.back_to_back(count, |turn| one(&sets[turn % sets.len()]));
        let ours = self.measure(&Run { name, body, intervals: 1, count, written: None })?;
        for set in sets {
            set.check(dispatch, |actual, expected, id| device.check(actual, expected, id))?;
            if let Some((id, offset)) = device.take_result()?.first_wrong() {
                return Err(Error::Failed(format!(
                    "wrong data in {}: first wrong byte at offset {offset}",
                    set.describe(id)
                )));
            }
        }
        self.add(Row {
            op,
            case: words.join(", "),
            bytes: tokens * sent,
            dtype: Some(dtype),
            memory,
            num_tokens: Some(tokens),
            floor_us: self.floor_us(self.sharers, moved / 2),
            bus_factor: arrivals as f64 / tokens.max(1) as f64,
            ..ours.row(if dispatch { "dispatch_send" } else { "combine_send" }, 0)
        });
        Ok(())
    }
}
