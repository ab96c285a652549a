//! cudarc's binding of NCCL, on our library. The ranks meet in the folder `NCCL_TEST_DIR`.
//!
//! ```sh
//! ebuf run --nccl -n 3 -- with-cudarc
//! ```

use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use cudarc::driver::{CudaContext, CudaSlice};
use cudarc::nccl::{Comm, Id, ReduceOp, group_end, group_start};

const SIZE: usize = 3;
const COUNT: usize = 3 * 70_001;

fn shared_id(rank: usize) -> Id {
    let path = Path::new(&env::var("NCCL_TEST_DIR").unwrap()).join("id");
    if rank == 0 {
        let bytes = Id::new().unwrap().internal().map(|byte| byte.to_ne_bytes()[0]);
        fs::write(path.with_extension("new"), bytes).unwrap();
        fs::rename(path.with_extension("new"), &path).unwrap();
    }
    while !path.exists() {
        thread::sleep(Duration::from_millis(10));
    }
    let bytes = fs::read(path).unwrap();
    Id::uninit(std::array::from_fn(|index| bytes[index] as _))
}

/// Only a communicator of ours starts this thread.
fn is_our_library() -> bool {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.any(|task| fs::read(task.path().join("comm")).is_ok_and(|it| it == b"ebuf-watcher\n"))
}

/// A rank's input is this for its number plus one, so the sum is this for 6.
fn values(scale: usize) -> Vec<f32> {
    (0..COUNT).map(|index| (scale * (index + 1)) as f32).collect()
}

fn main() {
    let rank: usize = env::var("EBUF_RANK").unwrap().parse().unwrap();
    let (next, previous) = ((rank + 1) % SIZE, (rank + SIZE - 1) % SIZE);
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let comm = Comm::from_rank(stream.clone(), rank, SIZE, shared_id(rank)).unwrap();
    let input = stream.clone_htod(&values(rank + 1)).unwrap();
    let expect = |name: &str, wanted: &[f32], call: &dyn Fn(&mut CudaSlice<f32>)| {
        let mut output = stream.alloc_zeros(wanted.len()).unwrap();
        call(&mut output);
        let found = stream.clone_dtoh(&output).unwrap();
        stream.synchronize().unwrap();
        assert!(found == wanted, "rank {rank}: {name} gave {:?} and so on", &found[..4]);
    };

    expect("all_reduce", &values(6), &|out| {
        _ = comm.all_reduce(&input, out, &ReduceOp::Sum).unwrap()
    });
    assert!(is_our_library(), "cudarc is on another NCCL");
    expect("all_gather", &[1, 2, 3].map(values).concat(), &|out| {
        _ = comm.all_gather(&input, out).unwrap()
    });
    expect("reduce_scatter", &values(2)[rank * COUNT / SIZE..][..COUNT / SIZE], &|out| {
        comm.reduce_scatter(&input, out, &ReduceOp::Avg).unwrap();
    });
    expect("broadcast", &values(2), &|out| {
        _ = comm.broadcast((rank == 1).then_some(&input), out, 1).unwrap()
    });
    expect("reduce", &values(if rank == 0 { 3 } else { 0 }), &|out| {
        comm.reduce(&input, (rank == 0).then_some(out), &ReduceOp::Max, 0).unwrap();
    });
    expect("a ring", &values(previous + 1), &|out| {
        group_start().unwrap();
        comm.recv(out, previous as i32).unwrap();
        comm.send(&input, next as i32).unwrap();
        group_end().unwrap();
    });
    // cudarc ends every communicator with an abort, which must not fail the slower ranks.
    drop(comm);
    println!("rank {rank}: cudarc passed");
}
