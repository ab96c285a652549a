//! Exact percentiles in two passes over the values, which are never held. The first pass counts
//! them in buckets, and the second counts the distinct values of the one bucket that matters.

use std::collections::BTreeMap;

/// The values of a bucket have this many leading bits in common.
const BUCKET_BITS: u32 = 10;

fn bucket(value: u64) -> u64 {
    let dropped = (u64::BITS - value.leading_zeros()).saturating_sub(BUCKET_BITS);
    value >> dropped << dropped
}

/// The key that holds the value at `index` of the sorted values, and the index within that key.
fn locate(counts: &BTreeMap<u64, u64>, mut index: u64) -> (u64, u64) {
    for (&key, &count) in counts {
        if index < count {
            return (key, index);
        }
        index -= count;
    }
    (0, 0)
}

/// The first pass, which counts the values in buckets.
#[derive(Default)]
pub(super) struct Histogram(BTreeMap<u64, u64>);

impl Histogram {
    pub fn add(&mut self, value: u64) {
        *self.0.entry(bucket(value)).or_default() += 1;
    }

    pub fn count(&self) -> u64 {
        self.0.values().sum()
    }

    /// Starts the second pass, for the least value that `percent` of the values do not exceed.
    pub fn percentile(&self, percent: u64) -> Percentile {
        let index = (self.count() * percent).div_ceil(100).saturating_sub(1);
        let (bucket, index) = locate(&self.0, index);
        Percentile { bucket, index, counts: BTreeMap::new() }
    }
}

/// The second pass, which counts the distinct values in one bucket.
pub(super) struct Percentile {
    bucket: u64,
    index: u64,
    counts: BTreeMap<u64, u64>,
}

impl Percentile {
    pub fn add(&mut self, value: u64) {
        if bucket(value) == self.bucket {
            *self.counts.entry(value).or_default() += 1;
        }
    }

    pub fn value(&self) -> u64 {
        locate(&self.counts, self.index).0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_is_what_sorting_gives(
            mut values in prop::collection::vec(
                prop_oneof![0..9u64, 1_000_000..1_003_000u64, any::<u64>()], 1..300),
            percent in 1..=100u64,
        ) {
            let mut histogram = Histogram::default();
            values.iter().for_each(|&value| histogram.add(value));
            let mut percentile = histogram.percentile(percent);
            values.iter().for_each(|&value| percentile.add(value));
            values.sort_unstable();
            let index = (values.len() * percent as usize).div_ceil(100) - 1;
            prop_assert_eq!(percentile.value(), values[index]);
        }
    }
}
