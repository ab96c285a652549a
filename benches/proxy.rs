//! Measures the proxy's throughput and idle CPU time, and the time of set-up, on the host back end.
//! Run it with `cargo bench --bench proxy`.

use std::time::{Duration, Instant};

use elastic_buffer::{
    ElasticBuffer, Host, Pipeline, Rendezvous, Result, Transport, UniqueId, time_null_transport,
};

const COMMANDS: u64 = 20_000_000;
const IDLE: Duration = Duration::from_secs(10);

/// Builds a buffer for each rank, on threads that are spread over `hosts` simulated hosts.
fn build(num_ranks: usize, hosts: usize, transport: Transport) -> Result<Vec<ElasticBuffer<Host>>> {
    let (id, host) = (UniqueId::new()?, &Host::new());
    let run = move |rank: usize| {
        let group = Rendezvous::unique_id(rank, num_ranks, &id).join()?;
        let builder =
            ElasticBuffer::builder(&group).pipeline(Pipeline::new(1 << 20, 2)).collectives(4 << 20);
        builder
            .transport(transport)
            .host((rank * hosts / num_ranks).to_string())
            .build(host.clone())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..num_ranks).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a rank panicked")).collect()
    })
}

/// The CPU time of this process's threads with these names, in nanoseconds.
fn cpu_time(names: &[&str]) -> u64 {
    let of = |task: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(task.path().join(file)).ok();
        names.contains(&read("comm")?.trim()).then_some(())?;
        read("schedstat")?.split(' ').next()?.parse::<u64>().ok()
    };
    std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter_map(of).sum()
}

fn main() -> Result<()> {
    let mut times = (0..5).map(|_| time_null_transport(COMMANDS)).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!(
        "null transport: {:.1} million commands a second",
        COMMANDS as f64 / times[2].as_secs_f64() / 1e6
    );

    let buffers = build(2, 2, Transport::Tcp)?;
    std::thread::sleep(Duration::from_millis(500));
    let proxies = || cpu_time(&["ebuf-sender", "ebuf-receiver"]);
    let before = proxies();
    std::thread::sleep(IDLE);
    let share = (proxies() - before) as f64 / IDLE.as_nanos() as f64 / buffers.len() as f64;
    println!("idle: {:.2}% of a core for a rank's proxy", 100.0 * share);
    drop(buffers);

    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let _ = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    );
    for hosts in [1, 8] {
        let start = Instant::now();
        let _buffers = build(64, hosts, Transport::Auto)?;
        println!("set-up of 64 ranks on {hosts} hosts: {:.2} s", start.elapsed().as_secs_f64());
    }
    Ok(())
}
