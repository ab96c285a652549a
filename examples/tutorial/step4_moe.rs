//! Step 4: dispatch and combine, with two experts on each of two ranks.

use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
use elastic_buffer::{ElasticBuffer, Group, Host, HostStream, Moe};

use crate::Outcome;

const TOKENS: usize = 2;
/// The length of a token's row. One value keeps the output readable.
const HIDDEN: usize = 1;
const EXPERTS: usize = 4;
const TOP_K: usize = 2;

pub fn run(group: &Group) -> Outcome {
    let moe = Moe::new(TOKENS, HIDDEN * size_of::<f32>());
    let buffer = ElasticBuffer::builder(group).moe(moe).build(Host::new())?;
    let (rank, stream) = (buffer.rank(), HostStream::new());

    let tokens = [[1f32, 2.0], [10.0, 20.0]][rank];
    let ids = [0i32, 3, 1, 2]; // the first token chooses experts 0 and 3, the second 1 and 2
    let weights = [0.5f32, 0.5, 0.75, 0.25];

    let routing = Routing::new(TOKENS, EXPERTS, TOP_K).grouped(1);
    let mut handle = vec![0i32; buffer.moe_handle_len(&routing)?];
    let max_rows = buffer.moe_max_rows(&routing)?;
    let mut rows = vec![0f32; max_rows * HIDDEN];
    let (mut row_ids, mut row_weights) = (vec![0i32; max_rows], vec![0f32; max_rows]);

    let input = DispatchIn::new(&tokens, HIDDEN).ids(&ids).weights(&weights);
    let output = DispatchOut::new(&mut rows, HIDDEN).ids(&mut row_ids).weights(&mut row_weights);
    buffer.dispatch(&routing, &mut handle, input, output, &stream)?;
    buffer.synchronize(&stream)?;

    // A row's id counts from this rank's first expert, and is -1 past the last row.
    let first_expert = (rank * EXPERTS / buffer.num_ranks()) as i32;
    let experts = Vec::from_iter(row_ids.iter().filter(|&&id| id >= 0).map(|id| first_expert + id));
    println!("rank {rank} got the rows {:?} for the experts {experts:?}", &rows[..experts.len()]);
    for (row, expert) in rows.iter_mut().zip(experts) {
        *row *= (expert + 1) as f32; // expert e multiplies by e + 1
    }

    let mut sums = [0f32; TOKENS * HIDDEN];
    let input = CombineIn::new(&rows, HIDDEN).weights(&row_weights);
    buffer.combine(&routing, &handle, input, CombineOut::new(&mut sums, HIDDEN), &stream)?;
    buffer.synchronize(&stream)?;
    assert_eq!(sums, [tokens[0] * (0.5 * 1.0 + 0.5 * 4.0), tokens[1] * (0.75 * 2.0 + 0.25 * 3.0)]);
    println!("rank {rank} sent {tokens:?} and got back {sums:?}");
    Ok(())
}
