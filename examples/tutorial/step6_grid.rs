//! Step 6: two pipeline stages of two tensor-parallel ranks each, with a buffer for each group.

use elastic_buffer::{ElasticBuffer, Grid, Group, Host, HostStream, Pipeline, ReduceOp};

use crate::Outcome;

pub fn run(group: &Group) -> Outcome {
    let grid = group.grid(Grid::new().tensor(2).pipeline(2))?;
    let tp = ElasticBuffer::builder(&grid.tensor).collectives(1 << 20).build(Host::new())?;
    let slots = Pipeline::new(1024, 4);
    let pp = ElasticBuffer::builder(&grid.pipeline).pipeline(slots).build(Host::new())?;
    let stream = HostStream::new();

    let mut x = [1f32];
    if !grid.pipeline.is_first() {
        pp.pp_recv(&mut x, grid.pipeline.prev_rank(), &stream)?;
        pp.synchronize(&stream)?;
    }
    x[0] *= (tp.rank() + 1) as f32; // this rank's part of a layer that multiplies by 1 + 2
    tp.all_reduce_in_place(&mut x, ReduceOp::Sum, &stream)?;
    tp.synchronize(&stream)?;
    if !grid.pipeline.is_last() {
        pp.pp_send(&x, grid.pipeline.next_rank(), &stream)?;
        pp.synchronize(&stream)?;
    }

    assert_eq!(x, [[3.0], [9.0]][pp.rank()]);
    let (tensor, pipeline) = (grid.tensor.global_ranks(), grid.pipeline.global_ranks());
    println!("rank {}: tensor group {tensor:?}, pipeline {pipeline:?}, x = {x:?}", group.rank());
    Ok(())
}
