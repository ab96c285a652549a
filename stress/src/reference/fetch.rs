//! Random indices into the ranks' tables, and the rows that they name.

use rand::RngExt;

use super::data::Rng;

/// `count` indices below `num_rows`.
pub(crate) fn draw_indices(count: usize, num_rows: usize, rng: &mut Rng) -> Vec<usize> {
    (0..count).map(|_| rng.random_range(0..num_rows)).collect()
}

/// The indices as a tensor of i32.
pub(crate) fn index_bytes(indices: &[usize]) -> Vec<u8> {
    indices.iter().flat_map(|&index| (index as i32).to_ne_bytes()).collect()
}

/// The rows of `row_bytes` that `indices` name, where each rank has `rows_per_rank`.
/// `byte(rank, offset)` gives a byte of a rank's table.
pub(crate) fn fetched_rows(
    indices: &[usize],
    (rows_per_rank, row_bytes): (usize, usize),
    byte: impl Fn(usize, usize) -> u8,
) -> Vec<u8> {
    let row = |&index: &usize| {
        let (rank, start) = (index / rows_per_rank, index % rows_per_rank * row_bytes);
        (start..start + row_bytes).map(move |offset| (rank, offset))
    };
    indices.iter().flat_map(row).map(|(rank, offset)| byte(rank, offset)).collect()
}
