//! Aligns the ranks' clocks by what must have happened first.

use std::collections::BTreeMap;

use super::Traces;
use super::pairs::Pairs;

/// Clocks that seem to differ by at most this many nanoseconds are taken to be the same.
const TOLERANCE: i64 = 5_000;
/// Clocks drift, so the orders may contradict each other. They are loosened by the first of these
/// nanoseconds that is enough.
const SLACKS: [i64; 7] = [0, 1_000, 4_000, 16_000, 64_000, 256_000, 1_024_000];

/// At `[later][earlier]`: the least by which the first clock's shift must exceed the second's.
type Bounds = Vec<Vec<Option<i64>>>;

/// Numbers the clocks, lowest rank first, and gives each trace's. The traces that one process
/// recorded as one rank of the job have the same.
pub(super) fn clocks(traces: &Traces) -> Vec<usize> {
    let key = |index: usize| (traces.holder(index), traces.traces[index].process());
    let mut indices = Vec::from_iter(0..traces.traces.len());
    indices.sort_by_key(|&index| (traces.holder(index), *traces.traces[index].epochs.start()));
    let mut numbers = BTreeMap::new();
    for index in indices {
        let next = numbers.len();
        numbers.entry(key(index)).or_insert(next);
    }
    (0..traces.traces.len()).map(|index| numbers[&key(index)]).collect()
}

/// What to add to each trace's times, in nanoseconds.
pub(super) fn shifts(pairs: &Pairs, clocks: &[usize]) -> Vec<i64> {
    let by_clock = solve(bounds(pairs, clocks));
    clocks.iter().map(|&clock| by_clock[clock]).collect()
}

fn bounds(pairs: &Pairs, clocks: &[usize]) -> Bounds {
    let count = clocks.iter().max().map_or(0, |last| last + 1);
    let mut bounds = vec![vec![None; count]; count];
    let mut order = |(first, before): (usize, i64), (second, after): (usize, i64)| {
        if clocks[first] != clocks[second] {
            let bound = &mut bounds[clocks[second]][clocks[first]];
            *bound = Some(before - after).max(*bound);
        }
    };
    for (send, recv) in pairs.messages() {
        order((send.trace, send.ready), (recv.trace, recv.ended));
    }
    // No rank's wait in a collective ends before every rank has begun it.
    for (a, b) in pairs.collectives() {
        order((a.trace, a.began), (b.trace, b.ready));
    }
    bounds
}

/// Loosens the bounds by `slack`, and adds those that follow through other clocks (Floyd and
/// Warshall). Then any shift within its bounds leaves room for the rest. `None` if they contradict
/// each other.
fn with_implied(bounds: &Bounds, slack: i64) -> Option<Bounds> {
    let mut bounds = bounds.clone();
    bounds.iter_mut().flatten().flatten().for_each(|bound| *bound = bound.saturating_sub(slack));
    for middle in 0..bounds.len() {
        let onward = bounds[middle].clone();
        for row in &mut bounds {
            let Some(first) = row[middle] else { continue };
            for (bound, second) in row.iter_mut().zip(&onward) {
                *bound = second.map(|second| first.saturating_add(second)).max(*bound);
            }
        }
    }
    bounds.iter().enumerate().all(|(clock, row)| row[clock] <= Some(0)).then_some(bounds)
}

/// Each clock's shift. A clock that breaks no order stays as it is.
fn solve(direct: Bounds) -> Vec<i64> {
    if direct.iter().flatten().all(|&bound| bound <= Some(TOLERANCE)) {
        return vec![0; direct.len()];
    }
    let bounds = SLACKS.iter().find_map(|&slack| with_implied(&direct, slack)).unwrap_or(direct);
    let mut shifts = vec![None::<i64>; bounds.len()];
    loop {
        let limits = |clock: usize| {
            let settled =
                || shifts.iter().enumerate().filter_map(|(other, shift)| Some((other, (*shift)?)));
            let least = settled()
                .filter_map(|(other, shift)| Some(shift.saturating_add(bounds[clock][other]?)))
                .max();
            let most = settled()
                .filter_map(|(other, shift)| Some(shift.saturating_sub(bounds[other][clock]?)))
                .min();
            (clock, least, most)
        };
        // Next is the clock whose shift is best bounded by those that are already chosen.
        let open = (0..bounds.len()).filter(|&clock| shifts[clock].is_none()).map(limits);
        let Some((clock, least, most)) =
            open.min_by_key(|&(_, least, most)| (least.is_none() as u8) + (most.is_none() as u8))
        else {
            return shifts.into_iter().flatten().collect();
        };
        let is_fine = least.is_none_or(|least| least <= TOLERANCE)
            && most.is_none_or(|most| most >= -TOLERANCE);
        shifts[clock] = Some(match (least, most) {
            _ if is_fine => 0,
            (Some(least), Some(most)) => least.midpoint(most),
            _ => least.or(most).unwrap_or(0),
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MILLISECOND: i64 = 1_000_000;

    proptest! {
        /// Times are in milliseconds, so that no break of an order is within the tolerance.
        #[test]
        fn no_effect_stays_before_its_cause(
            offsets in prop::collection::vec(-10_000..10_000i64, 6),
            messages in prop::collection::vec((0..6usize, 1..6usize, 0..3_000i64), 0..14),
        ) {
            let mut bounds = vec![vec![None; 6]; 6];
            for (from, step, delay) in messages {
                let to = (from + step) % 6;
                bounds[to][from] = Some((offsets[from] - offsets[to] - delay) * MILLISECOND);
            }
            let shifts = solve(bounds.clone());
            for (to, row) in bounds.iter().enumerate() {
                for (from, &bound) in row.iter().enumerate() {
                    prop_assert!(bound <= Some(shifts[to] - shifts[from] + TOLERANCE));
                }
            }
        }
    }

    #[test]
    fn orders_that_contradict_each_other_are_met_halfway() {
        for drift in [10_000, 50 * MILLISECOND] {
            let offset = 1000 * MILLISECOND;
            let bounds = vec![vec![None, Some(drift - offset)], vec![Some(offset + drift), None]];
            assert_eq!(solve(bounds), [0, offset]);
        }
    }
}
