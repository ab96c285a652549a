//! A test hook: runs a kernel as several coops, in orders that a GPU is free to choose.

use std::hash::{DefaultHasher, Hash, Hasher};

/// How the coops of a kernel are run. Their number is at most the SM budget.
#[derive(Clone, Copy, Debug)]
pub enum CoopOrder {
    /// One after another, as if only one were ever resident, in an order drawn from the seed.
    Shuffled(u64),
    /// All at once, a thread each.
    Concurrent,
}

impl CoopOrder {
    /// Small limits for `Device::inline_bytes`, so that larger messages use the kernels of a GPU.
    pub(super) const INLINE_BYTES: [usize; 2] = [64, 128];

    pub(super) fn run(self, count: u32, run: impl Fn(u32, u32) + Sync) {
        let run = &run;
        match self {
            Self::Shuffled(seed) => {
                let mut order: Vec<_> = (0..count).collect();
                order.sort_by_key(|index| {
                    let mut hasher = DefaultHasher::new();
                    (seed, count, index).hash(&mut hasher);
                    hasher.finish()
                });
                order.into_iter().for_each(|index| run(index, count));
            }
            Self::Concurrent => std::thread::scope(|scope| {
                let threads: Vec<_> =
                    (1..count).map(|index| scope.spawn(move || run(index, count))).collect();
                run(0, count);
                // ThreadSanitizer sees a join, but not the end of a scope.
                threads.into_iter().for_each(|thread| drop(thread.join()));
            }),
        }
    }
}
