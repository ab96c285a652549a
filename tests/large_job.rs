//! Jobs with more ranks than a buffer can have. The ranks are processes, and each test starts itself
//! again for them.

use std::process::{Command, Stdio};
use std::time::Duration;

use elastic_buffer::*;

const RANK: &str = "EBUF_TEST_RANK";
const TENSOR: usize = 8;
/// Two cores may be all that these ranks have.
const PATIENCE: Duration = Duration::from_secs(200);

fn sum(buffer: &ElasticBuffer<Host>, value: usize) -> Result<usize> {
    let (mut sum, stream) = ([value as u64], HostStream::new());
    buffer.all_reduce_in_place(&mut sum, ReduceOp::Sum, &stream)?;
    buffer.synchronize(&stream).map(|()| sum[0] as usize)
}

fn run_rank(rank: usize, num_ranks: usize, id: &UniqueId) {
    let world = Rendezvous::unique_id(rank, num_ranks, id).timeout(PATIENCE).join().unwrap();
    let too_large = ElasticBuffer::builder(&world).build(Host::new()).unwrap_err().to_string();
    assert!(too_large.contains(&format!("a buffer has 1 to 64 ranks, not {num_ranks}")));

    let grid = world.grid(Grid::new().tensor(TENSOR).pipeline(num_ranks / TENSOR)).unwrap();
    let buffers = [&grid.tensor, &grid.pipeline].map(|group| {
        let builder = ElasticBuffer::builder(group).host(format!("host{}", rank / TENSOR));
        let builder =
            builder.collectives(1 << 16).trace(0).timeout(PATIENCE).silence_limit(PATIENCE);
        (group, builder.build(Host::new()).unwrap())
    });
    let check_sums = |lost: &[usize]| {
        for (group, buffer) in &buffers {
            let members = group.global_ranks().iter().filter(|rank| !lost.contains(rank));
            assert_eq!(sum(buffer, rank).unwrap(), members.sum::<usize>());
        }
    };
    check_sums(&[]);
    let all = world.all_gather(&[rank as u8]).unwrap();
    assert_eq!(all.concat(), Vec::from_iter((0..num_ranks).map(|rank| rank as u8)));
    // The victim has got every rank's word that it is past the first sums.
    let victim = num_ranks - 3;
    if rank == victim {
        world.job().crash();
        std::process::exit(0);
    }
    let job = world.job();
    while job.status().is_ok() {
        std::thread::sleep(Duration::from_millis(200));
    }
    assert_eq!(job.recover(&Recovery::new()).unwrap().lost, [victim]);
    check_sums(&[victim]);
    assert_eq!(world.split(0, 0).unwrap().num_ranks(), num_ranks - 1);
    world.all_gather(&[]).unwrap();
}

fn a_grid_outlives_a_death(num_ranks: usize) {
    if let Ok(text) = std::env::var(RANK) {
        let (rank, id) = text.split_once(' ').unwrap();
        return run_rank(rank.parse().unwrap(), num_ranks, &UniqueId::from_hex(id).unwrap());
    }
    let id = UniqueId::new().unwrap().to_hex();
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command.env(RANK, format!("{rank} {id}")).stdout(Stdio::null()).spawn().unwrap()
    };
    let ranks = Vec::from_iter((0..num_ranks).map(start));
    let failed = ranks.into_iter().map(|mut rank| rank.wait().unwrap()).filter(|it| !it.success());
    assert_eq!(failed.count(), 0);
}

#[test]
fn a_grid_of_72_ranks_outlives_a_death() {
    a_grid_outlives_a_death(72);
}

#[test]
fn a_grid_of_144_ranks_outlives_a_death() {
    a_grid_outlives_a_death(144);
}
