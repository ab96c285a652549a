//! Sets of ranks, and how lists of them are shown.

use std::fmt;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The most ranks of a job, and so of a group.
pub const MAX_JOB_RANKS: usize = 2048;
/// A job or a buffer with more ranks is *large*. Its ranks are not all connected to each other.
pub(crate) const MAX_SMALL_RANKS: usize = 64;
const WORDS: usize = MAX_JOB_RANKS / 64;

/// A set of ranks below `MAX_JOB_RANKS`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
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

/// In messages a set is the bounds of its runs or, where that is shorter, its bits in hexadecimal.
impl Serialize for RankSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bounds = *self;
        for (index, word) in bounds.0.iter_mut().enumerate() {
            *word ^= *word << 1 | index.checked_sub(1).map_or(0, |last| self.0[last] >> 63);
        }
        // A bound takes about as long to read as four bytes of bits.
        if 4 * bounds.len() > self.as_bytes().len().max(16) {
            return serializer.serialize_str(&hex::encode(self.as_bytes()));
        }
        let end = self.contains(MAX_JOB_RANKS - 1).then_some(MAX_JOB_RANKS);
        serializer.collect_seq(bounds.iter().chain(end))
    }
}

impl<'de> Deserialize<'de> for RankSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SetVisitor)
    }
}

struct SetVisitor;

impl<'de> Visitor<'de> for SetVisitor {
    type Value = RankSet;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a set of ranks")
    }

    fn visit_str<E: de::Error>(self, digits: &str) -> Result<RankSet, E> {
        let mut set = RankSet::default();
        let bytes = bytemuck::bytes_of_mut(&mut set.0).get_mut(..digits.len() / 2);
        hex::decode_to_slice(digits, bytes.unwrap_or_default()).map(|()| set).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut bounds: A) -> Result<RankSet, A::Error> {
        let (mut set, mut end) = (RankSet::default(), 0);
        while let Some(start) = bounds.next_element()? {
            let is_in_order = |next: &usize| [end, start, *next, MAX_JOB_RANKS].is_sorted();
            let next = bounds.next_element()?.filter(is_in_order);
            end = next.ok_or_else(|| de::Error::custom("a run of ranks is malformed"))?;
            set = set.or(RankSet::all(end).without(RankSet::all(start)));
        }
        Ok(set)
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
    fn a_set_survives_each_encoding() {
        let scattered = [7, 300].map(|step| Vec::from_iter((1..MAX_JOB_RANKS).step_by(step)));
        let lists = [vec![], vec![0], vec![63, 64, 130, 2047], Vec::from_iter(0..MAX_JOB_RANKS)];
        for list in lists.into_iter().chain(scattered) {
            let set = RankSet::from_iter(list.iter().copied());
            let text = serde_json::to_string(&set).unwrap();
            assert_eq!(serde_json::from_str::<RankSet>(&text).unwrap().to_vec(), list);
            assert!(
                text.len() <= (2 * set.as_bytes().len() + 2).min(10 * list.len() + 2),
                "{text}"
            );
            assert_eq!(RankSet::from_bytes(set.as_bytes()), Some(set));
            assert_eq!(list.last().and_then(|&last| set.position(last)), list.len().checked_sub(1));
        }
        let too_long = format!("{:?}", "00".repeat(MAX_JOB_RANKS / 8 + 1));
        for text in
            ["[1]", "[2,1]", "[0,2049]", "[4,6,0,2]", "[-1,2]", "\"0\"", "\"xy\"", "3", &too_long]
        {
            assert!(serde_json::from_str::<RankSet>(text).is_err(), "{text}");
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
