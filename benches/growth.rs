//! Measures how a rank's cost grows with the job, on the host back end. The ranks are threads, and
//! each eight play a host. Run it with `cargo bench --bench growth [-- RANKS...]`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use elastic_buffer::{
    ElasticBuffer, Host, HostStream, Recovery, ReduceOp, Rendezvous, Result, UniqueId,
    num_control_messages,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const HOST: usize = 8;
/// Two cores may be all that the ranks have.
const PATIENCE: Duration = Duration::from_secs(600);

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The whole process's use of resources.
struct Sample {
    time: Instant,
    descriptors: usize,
    heap_bytes: usize,
    messages: usize,
}

impl Sample {
    fn now() -> Self {
        Self {
            time: Instant::now(),
            descriptors: std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count),
            heap_bytes: HEAP.0.load(Relaxed),
            messages: num_control_messages(),
        }
    }
}

/// Calls `pause` after the set-up, after an all-reduce, and after the loss of a rank.
fn run_rank(rank: usize, num_ranks: usize, id: &UniqueId, pause: &dyn Fn()) -> Result<()> {
    let group = Rendezvous::unique_id(rank, num_ranks, id).timeout(PATIENCE).join()?;
    let builder = ElasticBuffer::builder(&group).host((rank / HOST).to_string());
    let builder = builder.collectives(4 << 20).trace(0).timeout(PATIENCE).silence_limit(PATIENCE);
    let (buffer, stream) = (builder.build(Host::new())?, HostStream::new());
    let count = || {
        let mut count = [1];
        buffer.all_reduce_in_place(&mut count, ReduceOp::Sum, &stream)?;
        buffer.synchronize(&stream).map(|()| count[0] as usize)
    };
    if rank == 0 {
        let footprint = buffer.footprint();
        let mib = (footprint.device_bytes + footprint.pinned_bytes) as f64 / f64::from(1 << 20);
        println!("{num_ranks} ranks, with a buffer of {mib:.1} MiB each");
    }
    pause();
    assert_eq!(count()?, num_ranks);
    pause();
    let job = group.job();
    if rank == num_ranks / 3 {
        job.crash();
    } else {
        while job.status().is_ok() {
            std::thread::sleep(Duration::from_millis(100));
        }
        job.recover(&Recovery::new())?;
        assert_eq!(count()?, num_ranks - 1);
    }
    pause();
    Ok(())
}

fn measure(num_ranks: usize) -> Result<()> {
    let (id, barrier) = (&UniqueId::new()?, Barrier::new(num_ranks + 1));
    let pause = &|| (0..2).for_each(|_| _ = barrier.wait());
    let (first, mean) = (Sample::now(), |total: usize| total as f64 / num_ranks as f64);
    let recovered = std::thread::scope(|scope| {
        for rank in 0..num_ranks {
            scope.spawn(move || run_rank(rank, num_ranks, id, pause).expect("a rank has failed"));
        }
        let mut last = (first.time, first.messages);
        for step in ["set-up", "all-reduce", "recovery"] {
            barrier.wait();
            let now = Sample::now();
            println!(
                "  {step:10} {:7.3} s; a rank sent {:.0} control messages, and has {:.1} descriptors and {:.0} KiB of heap",
                (now.time - last.0).as_secs_f64(),
                mean(now.messages - last.1),
                mean(now.descriptors - first.descriptors),
                mean(now.heap_bytes.saturating_sub(first.heap_bytes)) / 1024.0,
            );
            last = (Instant::now(), now.messages);
            barrier.wait();
        }
        last.0
    });
    println!("  {:10} {:7.3} s", "leaving", recovered.elapsed().as_secs_f64());
    Ok(())
}

fn main() -> Result<()> {
    // The other ranks would wait for one that has panicked.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1)
    }));
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let given = Vec::from_iter(std::env::args().filter_map(|word| word.parse().ok()));
    let sizes = if given.is_empty() { vec![64, 72, 144, 256, 512] } else { given };
    sizes.into_iter().try_for_each(measure)
}
