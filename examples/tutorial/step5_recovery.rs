//! Step 5: a loop of all-reduces that goes on after rank 2 dies.

use elastic_buffer::{Channel, ElasticBuffer, Group, Host, HostStream, ReduceOp};

use crate::Outcome;

pub fn run(group: &Group) -> Outcome {
    let buffer = ElasticBuffer::builder(group).collectives(1 << 20).build(Host::new())?;
    let (rank, stream) = (buffer.rank(), HostStream::new());

    let mut sums = [0f32; 4];
    let mut round = 0;
    while round < sums.len() {
        if rank == 2 && round == 2 {
            std::process::exit(0); // drops nothing, so to the others it is a kill
        }
        let outcome = buffer.all_reduce(&[1f32], &mut sums[round..=round], ReduceOp::Sum, &stream);
        if let Err(error) = outcome.and_then(|()| buffer.synchronize(&stream)) {
            let epoch = buffer.recover()?;
            println!("rank {rank} goes on with ranks {:?} after \"{error}\"", epoch.active);
        }
        round = buffer.completed(Channel::Collectives)? as usize;
    }

    // Round 1 is repeated without rank 2 if its death interrupted another rank there.
    assert!(matches!(sums, [3.0, 3.0 | 2.0, 2.0, 2.0]), "{sums:?}");
    println!("rank {rank} has the sums {sums:?}");
    Ok(())
}
