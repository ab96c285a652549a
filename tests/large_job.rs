//! Jobs of more than 64 ranks, on played hosts of eight. The ranks are processes, and each test starts
//! itself again for them.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use elastic_buffer::moe::*;
use elastic_buffer::*;

const RANK: &str = "EBUF_TEST_RANK";
const FOLDER: &str = "EBUF_TEST_FOLDER";
const HOST: usize = 8;
/// Two cores may be all that these ranks have.
const PATIENCE: Duration = Duration::from_secs(200);

fn on_host(group: &Group) -> Builder<'_, Host> {
    let host = format!("host{}", group.job().rank() / HOST);
    let builder = ElasticBuffer::builder(group).host(host).collectives(1 << 16);
    builder.trace(0).timeout(PATIENCE).silence_limit(PATIENCE)
}

/// Runs each collective that goes along rails. A rank's value is its number in the job.
fn check_collectives(group: &Group, buffer: &ElasticBuffer<Host>, vacant: &[usize]) {
    let stream = HostStream::new();
    let call = Call::from(&stream).allow_absent();
    let (ours, all) = (group.job().rank() as u64, group.global_ranks());
    let expected = |rank: &usize| if vacant.contains(rank) { 0 } else { *rank as u64 };
    let (values, root) = (Vec::from_iter(all.iter().map(expected)), all.len() - 1);
    let (mut sum, mut gathered, mut shard) = ([ours], vec![0; all.len()], [0]);
    let mut sent = [ours];
    buffer.all_reduce_in_place(&mut sum, ReduceOp::Sum, call).unwrap();
    buffer.all_gather(&[ours], &mut gathered, Along::flat(), call).unwrap();
    buffer.reduce_scatter(&values, &mut shard, ReduceOp::Sum, Along::flat(), call).unwrap();
    buffer.broadcast(&mut sent, root, call).unwrap();
    buffer.barrier(call).and_then(|()| buffer.synchronize(&stream)).unwrap();
    let num_active = all.iter().filter(|rank| !vacant.contains(rank)).count() as u64;
    assert_eq!([sum, shard, sent], [[values.iter().sum()], [ours * num_active], [values[root]]]);
    assert_eq!(gathered, values);
}

/// One batch with a message to and from every rank, which is more channels than one kernel takes.
fn check_batch(buffer: &ElasticBuffer<Host>) {
    let (rank, num_ranks, stream) = (buffer.rank(), buffer.num_ranks(), HostStream::new());
    let sent = Vec::from_iter((0..num_ranks).map(|peer| [rank as u32, peer as u32]));
    let (mut received, mut batch) = (vec![[0u32; 2]; num_ranks], Batch::new());
    for (peer, (sent, received)) in sent.iter().zip(&mut received).enumerate() {
        batch.send(sent, peer).recv(received, peer);
    }
    buffer.send_recv_batch(batch, &stream).and_then(|()| buffer.synchronize(&stream)).unwrap();
    assert!(received.into_iter().eq((0..num_ranks as u32).map(|peer| [peer, rank as u32])));
}

/// Each of two tokens goes to eight experts, one to a rank, which multiply it by their number.
fn check_moe(world: &Group) {
    const HIDDEN: usize = 16;
    let (rank, num_ranks, stream) = (world.rank(), world.num_ranks(), &HostStream::new());
    let builder = on_host(world).name("experts").moe(Moe::new(2, 4 * HIDDEN).max_arrivals(32));
    let buffer = builder.messages(1 << 20).build(Host::new()).unwrap();
    check_batch(&buffer);
    let routing = Routing::new(2, num_ranks, 8);
    let ids = Vec::from_iter((0..16).map(|index| ((rank + 7 * index) % num_ranks) as i32));
    let mut tokens = [rank as f32; 2 * HIDDEN];
    let mut rows = vec![0f32; buffer.moe_max_rows(&routing).unwrap() * HIDDEN];
    let mut handle = vec![0; buffer.moe_handle_len(&routing).unwrap()];
    let (input, output) = (DispatchIn::new(&tokens, HIDDEN), DispatchOut::new(&mut rows, HIDDEN));
    buffer.dispatch(&routing, &mut handle, input.ids(&ids), output, stream).unwrap();
    rows.iter_mut().for_each(|value| *value *= rank as f32);
    let (input, output) = (CombineIn::new(&rows, HIDDEN), CombineOut::new(&mut tokens, HIDDEN));
    buffer.combine(&routing, &handle, input, output, stream).unwrap();
    buffer.synchronize(stream).unwrap();
    for (token, ids) in tokens.chunks(HIDDEN).zip(ids.chunks(8)) {
        assert_eq!(token, [(rank as i32 * ids.iter().sum::<i32>()) as f32; HIDDEN]);
    }
    world.all_gather(&[]).unwrap();
}

/// The two ranks that die. A spare takes the place of the first.
fn victims(num_ranks: usize) -> [usize; 2] {
    [20, num_ranks - 11]
}

fn check_all(world: &Group, grid: &GridGroups, buffers: &[ElasticBuffer<Host>], vacant: &[usize]) {
    for (group, buffer) in [world, &grid.tensor, &grid.pipeline].into_iter().zip(buffers) {
        check_collectives(group, buffer, vacant);
    }
    assert_eq!(world.split(0, 0).unwrap().num_ranks(), world.num_ranks() - vacant.len());
    world.all_gather(&[]).unwrap();
}

/// One buffer of all ranks, and one death.
fn run_whole(rank: usize, num_ranks: usize, [id, _]: &[UniqueId; 2]) {
    let world = Rendezvous::unique_id(rank, num_ranks, id).timeout(PATIENCE).join().unwrap();
    let (buffer, job) = (on_host(&world).build(Host::new()).unwrap(), world.job());
    let num_descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    assert!(num_descriptors < 64, "rank {rank} has {num_descriptors} descriptors");
    check_collectives(&world, &buffer, &[]);
    world.all_gather(&[]).unwrap();
    die_or_await_failure(&job, num_ranks, 0);
    assert_eq!(job.recover(&Recovery::new()).unwrap().lost, [0]);
    check_collectives(&world, &buffer, &[0]);
    world.all_gather(&[]).unwrap();
}

/// The victim waits until every rank has come here. It learns that from files, since its death could
/// fail any call of the job on a rank that has yet to return from it.
fn die_or_await_failure(job: &Job, num_ranks: usize, victim: usize) {
    let folder = std::env::var(FOLDER).unwrap();
    let file = |rank: usize| Path::new(&folder).join(format!("{rank}-before-{victim}"));
    std::fs::write(file(job.rank()), []).unwrap();
    if job.rank() == victim {
        while job.status().is_ok() && !(0..num_ranks).all(|rank| file(rank).exists()) {
            std::thread::sleep(Duration::from_millis(20));
        }
        job.crash();
        std::process::exit(0);
    }
    while job.status().is_ok() {
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// An MoE layer, a grid's buffers beside one of all ranks, two deaths, and a spare.
fn run_grid(rank: usize, num_ranks: usize, [id, spare_id]: &[UniqueId; 2]) {
    if rank == num_ranks {
        return run_spare(num_ranks, spare_id);
    }
    let world = Rendezvous::unique_id(rank, num_ranks, id).timeout(PATIENCE).join().unwrap();
    let job = world.job();
    job.accept_spares(spare_id).unwrap();
    let whole = on_host(&world).name("whole").build(Host::new()).unwrap();
    check_moe(&world);

    let grid = world.grid(Grid::new().tensor(HOST).pipeline(num_ranks / HOST)).unwrap();
    let [tensor, pipeline] =
        [&grid.tensor, &grid.pipeline].map(|group| on_host(group).build(Host::new()).unwrap());
    let buffers = [whole, tensor, pipeline];
    check_all(&world, &grid, &buffers, &[]);
    let victims = victims(num_ranks);
    for (index, victim) in victims.into_iter().enumerate() {
        die_or_await_failure(&job, num_ranks, victim);
        let wait = [PATIENCE, Duration::ZERO][index];
        let recovered = job.recover(&Recovery::new().wait_for_spares(wait)).unwrap();
        assert_eq!((recovered.lost, &recovered.vacant[..]), (vec![victim], &victims[1..=index]));
        check_all(&world, &grid, &buffers, &recovered.vacant);
    }
}

fn run_spare(num_ranks: usize, spare_id: &UniqueId) {
    let mut place = Spare::new(spare_id).timeout(PATIENCE).join(Host::new()).unwrap();
    let buffers = ["whole", "tensor", "pipeline"].map(|name| place.take_buffer(name).unwrap());
    let (grid, job) = (place.take_grid().unwrap(), place.group.job());
    assert_eq!(job.rank(), victims(num_ranks)[0]);
    check_all(&place.group, &grid, &buffers, &[]);
    die_or_await_failure(&job, num_ranks, victims(num_ranks)[1]);
    let vacant = job.recover(&Recovery::new()).unwrap().vacant;
    check_all(&place.group, &grid, &buffers, &vacant);
}

fn launch(num_ranks: usize, num_spares: usize, run: fn(usize, usize, &[UniqueId; 2])) {
    if let Ok(text) = std::env::var(RANK) {
        let words = Vec::from_iter(text.split(' '));
        let ids = [1, 2].map(|index| UniqueId::from_hex(words[index]).unwrap());
        return run(words[0].parse().unwrap(), num_ranks, &ids);
    }
    let ids = [(); 2].map(|()| UniqueId::new().unwrap().to_hex()).join(" ");
    let folder = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command.env(FOLDER, folder.path());
        command.env(RANK, format!("{rank} {ids}")).stdout(Stdio::null()).spawn().unwrap()
    };
    let ranks = Vec::from_iter((0..num_ranks + num_spares).map(start));
    let failed = ranks.into_iter().map(|mut rank| rank.wait().unwrap()).filter(|it| !it.success());
    assert_eq!(failed.count(), 0);
}

#[test]
fn a_grid_of_72_ranks_outlives_two_deaths_and_takes_a_spare() {
    launch(72, 1, run_grid);
}

#[test]
fn a_buffer_of_144_ranks_outlives_a_death() {
    launch(144, 0, run_whole);
}

#[test]
fn too_many_ranks_are_refused_at_once() {
    let id = UniqueId::new().unwrap();
    let error = Rendezvous::unique_id(0, 2049, &id).join().unwrap_err().to_string();
    assert!(error.contains("2048"), "{error}");
    let group = Rendezvous::unique_id(0, 1, &id).join().unwrap();
    let error = on_host(&group).capacity(1025).build(Host::new()).unwrap_err().to_string();
    assert!(error.contains("a buffer has 1 to 1024 ranks, not 1025"), "{error}");
}
