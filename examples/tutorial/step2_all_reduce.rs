//! Step 2: an all-reduce, and then one whose ranks disagree about the length.

use elastic_buffer::{ElasticBuffer, ErrorKind, Group, Host, HostStream, ReduceOp};

use crate::Outcome;

pub fn run(group: &Group) -> Outcome {
    let buffer = ElasticBuffer::builder(group).collectives(1 << 20).build(Host::new())?;
    let (rank, stream) = (buffer.rank(), HostStream::new());

    let mut x = [rank as f32, 10.0];
    buffer.all_reduce_in_place(&mut x, ReduceOp::Sum, &stream)?;
    buffer.synchronize(&stream)?;
    assert_eq!(x, [3.0, 30.0]);
    println!("rank {rank} has the sum {x:?}");

    // The mistake below fails every call that is under way, so all ranks finish the sum first.
    group.all_gather(&[])?;

    let mut y = vec![1f32; if rank == 2 { 3 } else { 2 }]; // a mistake on rank 2
    let error = buffer
        .all_reduce_in_place(&mut y, ReduceOp::Sum, &stream)
        .and_then(|()| buffer.synchronize(&stream))
        .expect_err("the lengths differ");
    assert!(matches!(error.kind(), ErrorKind::CallMismatch { .. }), "{error}");
    assert!(y.iter().all(|value| value.is_nan()));
    if rank == 0 {
        println!("rank 0 has {y:?} and the error \"{error}\"");
    }
    Ok(())
}
