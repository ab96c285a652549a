//! Sets of ranks, and how lists of them are shown.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most ranks of a job, and so of a group.
pub const MAX_JOB_RANKS: usize = 2048;
/// A job or a buffer with more ranks is *large*. Its ranks are not all connected to each other.
pub(crate) const MAX_SMALL_RANKS: usize = 64;
const WORDS: usize = MAX_JOB_RANKS / 64;

/// A set of ranks below `MAX_JOB_RANKS`. In messages it is the bounds of its runs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "Vec<u16>", try_from = "Vec<u16>")]
pub(crate) struct RankSet([u64; WORDS]);

impl RankSet {
    pub fn all(num_ranks: usize) -> Self {
        let mut words = [0; WORDS];
        words[..num_ranks / 64].fill(u64::MAX);
        words
            .iter_mut()
            .skip(num_ranks / 64)
            .take(1)
            .for_each(|it| *it = (1 << (num_ranks % 64)) - 1);
        Self(words)
    }

    pub fn of(rank: usize) -> Self {
        Self::from_iter([rank])
    }

    /// The set of a mask's bits.
    #[cfg(test)]
    pub fn of_mask(mask: u64) -> Self {
        Self(std::array::from_fn(|index| if index == 0 { mask } else { 0 }))
    }

    /// A bit for each rank, from the lowest bit of the first word.
    pub fn words(&self) -> &[u64; WORDS] {
        &self.0
    }

    /// Those words, without the zeros at their end.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0[..self.num_words()])
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut set = Self::default();
        bytemuck::bytes_of_mut(&mut set.0).get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(set)
    }

    fn num_words(&self) -> usize {
        self.0.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1)
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }

    /// Adds or removes a rank.
    pub fn set(&mut self, rank: usize, is_member: bool) {
        let (word, bit) = (&mut self.0[rank / 64], rank % 64);
        *word = *word & !(1 << bit) | u64::from(is_member) << bit;
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_within(self, other: Self) -> bool {
        self.without(other).is_empty()
    }

    fn combine(mut self, other: Self, f: impl Fn(u64, u64) -> u64) -> Self {
        for index in 0..WORDS {
            self.0[index] = f(self.0[index], other.0[index]);
        }
        self
    }

    pub fn and(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours & theirs)
    }

    pub fn or(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours | theirs)
    }

    pub fn without(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }

    pub fn first(&self) -> Option<usize> {
        self.first_from(0)
    }

    /// The lowest member that is at least `rank`.
    pub fn first_from(&self, rank: usize) -> Option<usize> {
        let mut index = rank / 64;
        let mut word = self.0.get(index)? >> (rank % 64) << (rank % 64);
        while word == 0 {
            index += 1;
            word = *self.0.get(index)?;
        }
        Some(64 * index + word.trailing_zeros() as usize)
    }

    /// The index of `rank` among the members, in ascending order.
    pub fn position(&self, rank: usize) -> Option<usize> {
        self.contains(rank).then(|| self.and(Self::all(rank)).len())
    }

    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let mut next = 0;
        std::iter::from_fn(move || self.first_from(next).inspect(|rank| next = rank + 1))
    }

    pub fn filter(self, keep: impl Fn(usize) -> bool) -> Self {
        self.iter().filter(|&rank| keep(rank)).collect()
    }

    pub fn to_vec(self) -> Vec<usize> {
        self.iter().collect()
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut set = Self::default();
        ranks.into_iter().for_each(|rank| set.set(rank, true));
        set
    }
}

impl From<RankSet> for Vec<u16> {
    fn from(set: RankSet) -> Self {
        let (mut bounds, mut next) = (Vec::new(), 0);
        let others = RankSet::all(MAX_JOB_RANKS).without(set);
        while let Some(start) = set.first_from(next) {
            next = others.first_from(start).unwrap_or(MAX_JOB_RANKS);
            bounds.extend([start as u16, next as u16]);
        }
        bounds
    }
}

impl TryFrom<Vec<u16>> for RankSet {
    type Error = &'static str;

    fn try_from(bounds: Vec<u16>) -> Result<Self, Self::Error> {
        let (runs, rest) = bounds.as_chunks();
        if !rest.is_empty() || !bounds.is_sorted() || bounds.last() > Some(&(MAX_JOB_RANKS as u16))
        {
            return Err("a set of ranks is malformed");
        }
        Ok(runs.iter().flat_map(|&[start, end]| start.into()..end.into()).collect())
    }
}

impl fmt::Debug for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", RankList(&self.to_vec()))
    }
}

/// Shows ranks in brackets. A list of more than 64, or with `{:#}` of more than 16, has its runs
/// shortened, as in `[0-63, 70, 72-143]`.
pub struct RankList<'a>(pub &'a [usize]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_ITEMS: usize = 16;
        if self.0.len() <= if f.alternate() { MAX_ITEMS } else { MAX_SMALL_RANKS } {
            return write!(f, "{:?}", self.0);
        }
        let mut runs = self.0.chunk_by(|rank, next| rank.checked_add(1) == Some(*next));
        let mut items = Vec::from_iter(runs.by_ref().take(MAX_ITEMS).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        }));
        let more: usize = runs.map(<[_]>::len).sum();
        items.extend((more > 0).then(|| format!("and {more} more")));
        write!(f, "[{}]", items.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_survives_both_encodings() {
        let lists = [vec![], vec![0], vec![63, 64, 130, 2047], Vec::from_iter(0..MAX_JOB_RANKS)];
        for list in lists {
            let set = RankSet::from_iter(list.iter().copied());
            assert_eq!(RankSet::try_from(Vec::from(set)).unwrap().to_vec(), list);
            assert_eq!(RankSet::from_bytes(set.as_bytes()), Some(set));
            assert_eq!(list.last().and_then(|&last| set.position(last)), list.len().checked_sub(1));
        }
        for bounds in [vec![1], vec![2, 1], vec![0, 2049]] {
            assert!(RankSet::try_from(bounds).is_err());
        }
    }

    #[test]
    fn a_long_list_is_shown_in_one_line() {
        let show = |ranks: Vec<usize>| RankList(&ranks).to_string();
        let small = Vec::from_iter(0..64);
        assert_eq!(show(small.clone()), format!("{small:?}"));
        assert_eq!(format!("{:#}", RankList(&small)), "[0-63]");
        assert_eq!(show((0..64).chain([70]).chain(72..144).collect()), "[0-63, 70, 72-143]");
        assert!(show((0..2048).step_by(8).collect()).ends_with("112, 120, and 240 more]"));
    }
}
