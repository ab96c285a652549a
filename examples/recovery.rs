//! A loop of all-reduces that outlives rank 0.

mod common;

use common::{Outcome, launch, read};
use elastic_buffer::{Backend, Call, Channel, ElasticBuffer, Group, ReduceOp};

const STEPS: u64 = 10;
const FATAL_STEP: u64 = 5;

fn run<B: Backend>(group: &Group, backend: B, call: Call<'_, B>) -> Outcome {
    let buffer = ElasticBuffer::builder(group).collectives(1 << 20).heap(1 << 20).build(backend)?;
    let (rank, mut tensor) = (buffer.rank(), buffer.alloc::<i64>(1)?);
    let input = |rank: usize, step: u64| (rank as i64 + 1) * (step as i64 + 1);
    let first = buffer.completed(Channel::Collectives)?;

    let mut step = 0;
    while step < STEPS {
        if rank == 0 && step == FATAL_STEP {
            // Nothing is dropped, so the others see a crash. With another status than 0 most
            // launchers would end them too; `ebuf run --keep-going` does not.
            std::process::exit(0);
        }
        let sum = buffer
            .copy_from_host(&[input(rank, step)], &mut tensor, call)
            .and_then(|()| buffer.all_reduce_in_place(&mut tensor, ReduceOp::Sum, call))
            .and_then(|()| read(&buffer, &tensor, call));
        match sum {
            Ok(sum) => {
                let expected: i64 = buffer.ranks().into_keys().map(|rank| input(rank, step)).sum();
                assert_eq!(sum, [expected]);
                step += 1;
            }
            Err(error) => {
                let epoch = buffer.recover()?;
                // Ranks may have failed a step apart. This count is now the same on all, and it
                // may include a sum whose result this rank did not get to read.
                step = buffer.completed(Channel::Collectives)? - first;
                println!("rank {rank}: at step {step} with {:?}, after \"{error}\"", epoch.active);
            }
        }
    }
    assert!(!buffer.ranks().contains_key(&0));
    println!("rank {rank}: {STEPS} steps done, in epoch {}", buffer.epoch());
    Ok(())
}

fn main() -> std::process::ExitCode {
    launch(run, run)
}
