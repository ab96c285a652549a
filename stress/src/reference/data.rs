//! Seeded random data, and filling it in parallel.

use rand::{Rng as _, SeedableRng};
use rayon::prelude::*;

const CHUNK_BYTES: usize = 1 << 17;

/// A generator whose output is the same on every platform and in every release of rand.
pub(crate) type Rng = rand::rngs::Xoshiro256PlusPlus;

/// An independent generator for each purpose and index.
pub(crate) fn rng(seed: u64, purpose: &str, index: u64) -> Rng {
    let stir = |state: u64, word: u64| Rng::seed_from_u64(state ^ word).next_u64();
    let state = purpose.bytes().map(u64::from).fold(stir(seed, 0), stir);
    Rng::seed_from_u64(stir(state, index))
}

/// Calls `fill(index, chunk)` in parallel. It is not generic, since each instance of rayon's
/// iterators is slow to compile.
pub(super) fn fill_chunks(
    data: &mut [u8],
    chunk_bytes: usize,
    fill: &(dyn Fn(usize, &mut [u8]) + Sync),
) {
    data.par_chunks_mut(chunk_bytes).enumerate().for_each(|(index, chunk)| fill(index, chunk));
}

pub(crate) fn random_bytes(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fill_chunks(&mut data, CHUNK_BYTES, &|index, chunk| {
        rng(seed, "bytes", index as u64).fill_bytes(chunk)
    });
    data
}
