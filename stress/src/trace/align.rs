//! Aligns the ranks' clocks by what must have happened first.

use std::collections::BTreeMap;

use super::pairs::Pairs;

/// Clocks that seem to differ by at most this many nanoseconds are taken to be the same.
const TOLERANCE: i64 = 5_000;

/// For each pair of traces (later, earlier): the least by which the first's shift must exceed the
/// second's.
fn bounds(pairs: &Pairs) -> BTreeMap<(usize, usize), i64> {
    let mut bounds = BTreeMap::new();
    let mut order = |(first, before): (usize, i64), (second, after): (usize, i64)| {
        let bound = bounds.entry((second, first)).or_insert(i64::MIN);
        *bound = (before - after).max(*bound);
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

/// What to add to each trace's times, in nanoseconds. A clock that breaks no order stays as it is.
pub(super) fn shifts(pairs: &Pairs, num_traces: usize) -> Vec<i64> {
    let (bounds, mut shifts) = (bounds(pairs), vec![None::<i64>; num_traces]);
    loop {
        let limits = |index: usize| {
            let settled =
                || shifts.iter().enumerate().filter_map(|(other, shift)| Some((other, (*shift)?)));
            let least = settled()
                .filter_map(|(other, shift)| {
                    Some(shift.saturating_add(*bounds.get(&(index, other))?))
                })
                .max();
            let most = settled()
                .filter_map(|(other, shift)| {
                    Some(shift.saturating_sub(*bounds.get(&(other, index))?))
                })
                .min();
            (index, least, most)
        };
        // Next is the trace whose shift is best bounded by those that are already chosen.
        let open = (0..num_traces).filter(|&index| shifts[index].is_none()).map(limits);
        let Some((index, least, most)) =
            open.min_by_key(|&(_, least, most)| (least.is_none() as u8) + (most.is_none() as u8))
        else {
            return shifts.into_iter().flatten().collect();
        };
        let is_fine = least.is_none_or(|least| least <= TOLERANCE)
            && most.is_none_or(|most| most >= -TOLERANCE);
        shifts[index] = Some(match (least, most) {
            _ if is_fine => 0,
            (Some(least), Some(most)) => least.midpoint(most),
            _ => least.or(most).unwrap_or(0),
        });
    }
}
