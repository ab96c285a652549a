//! A kernel of your own that talks to other ranks, through `elastic_buffer/device.h`.

#[path = "../../common/mod.rs"]
mod common;
mod launch;
#[cfg(test)]
mod tests;

use common::{Outcome, read};
use elastic_buffer::{Call, ElasticBuffer, Group};
use launch::Launch;

const LEN: usize = 1001;

fn run<B: Launch>(group: &Group, backend: B, call: Call<'_, B>) -> Outcome {
    let buffer = ElasticBuffer::builder(group).heap(1 << 20).build(backend.clone())?;
    let (rank, n) = (buffer.rank(), buffer.num_ranks());
    let (mut values, inbox) = (buffer.alloc::<f32>(LEN)?, buffer.alloc::<f32>((n - 1) * LEN)?);
    let mut hops = buffer.alloc::<u64>(1)?;
    let times = |factor: usize| Vec::from_iter((0..LEN).map(|i| (i * factor) as f32));
    buffer.copy_from_host(&times(rank + 1), &mut values, call)?;
    buffer.copy_from_host(&[0u64], &mut hops, call)?;
    buffer.barrier_blocking(call)?; // no rank signals before all have cleared theirs

    let context = buffer.device_context();
    // SAFETY: the tensors have those sizes, and the buffer outlives the kernel.
    unsafe {
        backend.launch(
            &launch::RING_SUM,
            (context, values.as_ptr(), LEN as u64, inbox.as_ptr(), hops.as_ptr()),
        )
    }?;

    assert_eq!(read(&buffer, &values, call)?, times(n * (n + 1) / 2));
    println!("rank {rank}: the ring's sum is right");
    Ok(())
}

fn main() -> std::process::ExitCode {
    common::launch(run, run)
}
