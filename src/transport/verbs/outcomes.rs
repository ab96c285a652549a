//! What came of a step on each of a rank's endpoints, in the form that all other ranks gather.

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::endpoint::{Endpoint, ProbeResult};
use crate::base::RankSet;

/// Marks a cell that holds the index of a reason. A queue pair's number has 24 bits.
const FAILED: u32 = 1 << 31;
const CELL_DIGITS: usize = 8;

/// For each peer, and each candidate pair of ports with it: a queue pair's number, or why there is
/// none.
///
/// Where all pairs are linked, a rank gathers N x N rows and needs N. So the cells are one string,
/// which takes no time to parse.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Outcomes {
    peers: RankSet,
    /// The cells in each peer's row.
    width: usize,
    cells: String,
    reasons: Vec<String>,
}

impl Outcomes {
    /// `rows` is indexed by rank slot, and only those of `peers` are kept.
    pub fn of(rows: &[Vec<ProbeResult>], peers: RankSet) -> Self {
        Self::of_numbers(rows, peers, |endpoint: &Endpoint| endpoint.info.qp_num)
    }

    fn of_numbers<T>(
        rows: &[Vec<Result<T, String>>],
        peers: RankSet,
        number: fn(&T) -> u32,
    ) -> Self {
        let width = peers.iter().map(|peer| rows[peer].len()).max().unwrap_or(0);
        let mut reasons = IndexSet::new();
        let places =
            peers.iter().flat_map(|peer| (0..width).map(move |index| rows[peer].get(index)));
        let cells = places.map(|outcome| match outcome {
            Some(Ok(value)) => number(value),
            Some(Err(reason)) => FAILED | reasons.insert_full(reason).0 as u32,
            None => u32::MAX,
        });
        let cells = hex::encode(Vec::from_iter(cells.flat_map(u32::to_be_bytes)));
        Self { peers, width, cells, reasons: reasons.into_iter().cloned().collect() }
    }

    /// `None` if the peer has no row, or its row is shorter.
    pub fn get(&self, peer: usize, index: usize) -> Option<Result<u32, &String>> {
        let row = self.peers.position(peer).filter(|_| index < self.width)?;
        let digits =
            self.cells.get((row * self.width + index) * CELL_DIGITS..)?.get(..CELL_DIGITS)?;
        match u32::from_str_radix(digits, 16).ok()? {
            number @ ..FAILED => Some(Ok(number)),
            cell => self.reasons.get((cell - FAILED) as usize).map(Err),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cell_is_found_and_each_reason_is_kept_once() {
        let dead = || Err("dead".to_string());
        let rows = [vec![Ok(1)], vec![dead()], vec![Ok(0xff_ffff), dead(), Err("full".into())]];
        let outcomes = Outcomes::of_numbers(&rows, RankSet::from_iter([1, 2]), |&number| number);
        for (peer, index) in (0..4).flat_map(|peer| (0..4).map(move |index| (peer, index))) {
            let row = rows.get(peer).filter(|_| peer > 0);
            let expected = row.and_then(|row| row.get(index)).map(|it| it.as_ref().copied());
            assert_eq!(outcomes.get(peer, index), expected, "{peer} {index}");
        }
        assert_eq!(outcomes.reasons, ["dead", "full"]);
    }
}
