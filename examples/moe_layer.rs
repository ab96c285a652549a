//! An expert-parallel MoE layer, checked against the same layer computed on one rank.

mod common;

use common::{Outcome, launch, read};
use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
use elastic_buffer::{Backend, Call, ElasticBuffer, Group, Moe};

const TOKENS: usize = 16;
const HIDDEN: usize = 32;
const EXPERTS: usize = 10;
const TOP_K: usize = 3;

/// A value from -1 to 1 that every rank can work out.
fn noise(seed: usize) -> f32 {
    (seed as f32).sin()
}

/// One expert, on one token: a matrix and a ReLU.
fn expert(number: usize, x: &[f32]) -> Vec<f32> {
    let matrix = |row: usize, column: usize| noise((number * HIDDEN + row) * HIDDEN + column);
    let dot = |row| (0..HIDDEN).map(|column| matrix(row, column) * x[column]).sum::<f32>();
    (0..HIDDEN).map(|row| dot(row).max(0.0)).collect()
}

/// A token's best experts, with their weights.
fn route(x: &[f32]) -> Vec<(usize, f32)> {
    let mut scores = Vec::from_iter((0..EXPERTS).map(|number| (number, x[number].exp())));
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    scores.truncate(TOP_K);
    let total: f32 = scores.iter().map(|score| score.1).sum();
    scores.into_iter().map(|(number, score)| (number, score / total)).collect()
}

fn dense(x: &[f32]) -> Vec<f32> {
    route(x).into_iter().fold(vec![0.0; HIDDEN], |sum, (number, weight)| {
        sum.iter().zip(expert(number, x)).map(|(sum, y)| sum + weight * y).collect()
    })
}

fn run<B: Backend>(group: &Group, backend: B, call: Call<'_, B>) -> Outcome {
    let moe = Moe::new(TOKENS, HIDDEN * size_of::<f32>());
    let buffer = ElasticBuffer::builder(group).moe(moe).heap(4 << 20).build(backend)?;
    // A row for each token and expert, with each expert's rows together as a grouped GEMM wants
    // them.
    let routing = Routing::new(TOKENS, EXPERTS, TOP_K).grouped(1);
    let (rank, max_rows) = (buffer.rank(), buffer.moe_max_rows(&routing)?);

    let x = Vec::from_iter((0..TOKENS * HIDDEN).map(|index| noise(index * index + rank)));
    let (chosen, gates): (Vec<i32>, Vec<f32>) =
        x.chunks(HIDDEN).flat_map(route).map(|(number, gate)| (number as i32, gate)).unzip();
    let mut tokens = buffer.alloc::<f32>(x.len())?;
    let mut ids = buffer.alloc::<i32>(chosen.len())?;
    let mut weights = buffer.alloc::<f32>(gates.len())?;
    buffer.copy_from_host(&x, &mut tokens, call)?;
    buffer.copy_from_host(&chosen, &mut ids, call)?;
    buffer.copy_from_host(&gates, &mut weights, call)?;

    let mut handle = buffer.alloc::<i32>(buffer.moe_handle_len(&routing)?)?;
    let mut rows = buffer.alloc::<f32>(max_rows * HIDDEN)?;
    let mut row_ids = buffer.alloc::<i32>(max_rows)?;
    let mut row_weights = buffer.alloc::<f32>(max_rows)?;
    let input = DispatchIn::new(&tokens, HIDDEN).ids(&ids).weights(&weights);
    let output = DispatchOut::new(&mut rows, HIDDEN).ids(&mut row_ids).weights(&mut row_weights);
    buffer.dispatch(&routing, &mut handle, input, output, call)?;

    // This rank's experts. A row's id counts from the first of them, and is -1 past the last row.
    let first = rank * EXPERTS.div_ceil(buffer.num_ranks());
    let mut results = read(&buffer, &rows, call)?;
    for (row, id) in results.chunks_mut(HIDDEN).zip(read(&buffer, &row_ids, call)?) {
        if let Ok(local) = usize::try_from(id) {
            row.copy_from_slice(&expert(first + local, row));
        }
    }
    buffer.copy_from_host(&results, &mut rows, call)?;

    let input = CombineIn::new(&rows, HIDDEN).weights(&row_weights);
    buffer.combine(&routing, &handle, input, CombineOut::new(&mut tokens, HIDDEN), call)?;

    let (y, expected) = (read(&buffer, &tokens, call)?, x.chunks(HIDDEN).flat_map(dense));
    for (index, (y, expected)) in y.into_iter().zip(expected).enumerate() {
        assert!((y - expected).abs() < 1e-4, "element {index} is {y}, not {expected}");
    }
    println!("rank {rank}: {TOKENS} tokens equal the dense layer's");
    Ok(())
}

fn main() -> std::process::ExitCode {
    launch(run, run)
}
