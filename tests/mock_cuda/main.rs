//! The `Cuda` back end's set-up on machines with several GPUs, which a mock of the driver plays.

mod harness;
mod rails;

use elastic_buffer::*;
use harness::{Rank, job, mapped_bytes};

const HEAP: usize = 256 << 20;

fn call() -> Call<'static, Cuda> {
    // SAFETY: the default stream is always alive.
    unsafe { Call::on_raw(std::ptr::null_mut()) }
}

fn builder(rank: &Rank) -> Builder<'_, Cuda> {
    ElasticBuffer::builder(&rank.group)
        .collectives(4 << 20)
        .pipeline(Pipeline::new(1 << 16, 2))
        .heap(4 << 20)
}

fn sum(buffer: &ElasticBuffer<Cuda>, tensor: &mut Symmetric<i32, Cuda>) -> Result<()> {
    let input = |rank: usize| Vec::from_iter((0..tensor.len()).map(|index| (index + rank) as i32));
    let mut values = input(buffer.rank());
    let inputs = Vec::from_iter(buffer.ranks().into_keys().map(input));
    buffer.copy_from_host(&values, tensor, call())?;
    buffer.all_reduce_in_place(tensor, ReduceOp::Sum, call())?;
    buffer.copy_to_host(tensor, &mut values, call())?;
    buffer.status()?;
    assert!(
        values
            .iter()
            .enumerate()
            .all(|(at, &sum)| sum == inputs.iter().map(|it| it[at]).sum::<i32>())
    );
    Ok(())
}

/// Builds a buffer, checks its routes and its link, and uses it before and after a recovery.
fn exercise(rank: &Rank, route: Route, link: LinkKind) -> ElasticBuffer<Cuda> {
    let buffer = builder(rank).build(rank.cuda.clone()).unwrap();
    let mut tensors = [3, 5_000, 600_000].map(|len| buffer.alloc(len).unwrap());
    for epoch in 0..2 {
        if epoch > 0 {
            rank.group.all_gather(&[]).unwrap();
            buffer.abort();
            buffer.recover().unwrap();
        }
        let mut peers = buffer.ranks().into_iter().filter(|&(peer, _)| peer != buffer.rank());
        assert!(peers.all(|(_, info)| info.route == route), "{:?}", buffer.ranks());
        assert_eq!(buffer.plan().unwrap().link, link);
        tensors.iter_mut().for_each(|tensor| sum(&buffer, tensor).unwrap());
    }
    rank.group.all_gather(&[]).unwrap();
    buffer
}

#[test]
fn nvlink_is_measured_and_gets_the_whole_budget() {
    job("", 3, |rank| {
        let buffer = exercise(rank, Route::Mapped, LinkKind::NvLink);
        let speed = buffer.plan().unwrap().speed.unwrap();
        assert_eq!((speed.latency_ns, speed.write_mb_per_s, buffer.num_sms()), (800, 256_000, 32));
    });
}

#[test]
fn pcie_is_never_pulled_from_and_gets_few_sms() {
    job("pcie", 3, |rank| {
        let buffer = exercise(rank, Route::Mapped, LinkKind::Pcie);
        let plan = buffer.plan().unwrap();
        assert_eq!((plan.speed.unwrap().read_mb_per_s, buffer.num_sms()), (8_000, 8));
        assert!(
            plan.all_reduce.len() > 1 && plan.all_reduce.iter().all(|it| it.1.contains("push"))
        );
    });
}

fn falls_back(machine: &str, (route, link): (Route, LinkKind), cause: &str) {
    let logs = job(machine, 2, |rank| {
        let buffer = exercise(rank, route, link);
        assert!(!buffer.is_all_mapped().unwrap());
        assert_eq!(buffer.alloc::<u8>(1).unwrap().peer_ptr(1 - buffer.rank()), None);
    });
    assert!(logs.as_ref().is_none_or(|logs| logs.contains(cause)), "{logs:?}");
}

const PINNED: (Route, LinkKind) = (Route::Pinned, LinkKind::Pinned);

#[test]
fn without_peer_access_kernels_write_pinned_memory() {
    falls_back("pcie no-peer-access", PINNED, "so the buffer is in pinned host memory");
}

#[test]
fn writes_that_vanish_are_found() {
    falls_back("pcie lost-writes", PINNED, "turn off the IOMMU");
}

#[test]
fn a_copy_that_never_ends_is_given_up() {
    falls_back("pcie stuck-copies", PINNED, "never ended");
}

#[test]
fn a_failed_import_is_named() {
    falls_back("failing-imports", PINNED, "import a peer's GPU memory");
}

#[test]
fn slurms_binding_is_named() {
    falls_back("bound", PINNED, "srun --gpu-bind=none");
}

#[test]
fn without_host_pages_a_thread_copies() {
    falls_back(
        "no-peer-access no-host-pages",
        (Route::Proxy, LinkKind::Proxy),
        "so they are proxied",
    );
}

#[test]
fn instances_of_one_gpu_are_told_apart() {
    let logs = job("mig bound", 2, |rank| {
        let ranks = exercise(rank, Route::Pinned, LinkKind::Pinned).ranks();
        assert_ne!(ranks[&0].device_uuid, ranks[&1].device_uuid);
    });
    assert!(logs.is_none_or(|logs| !logs.contains("share one")));
}

#[test]
fn an_integrated_gpu_has_the_hosts_memory() {
    job("integrated", 1, |rank| drop(exercise(rank, Route::Mapped, LinkKind::OneGpu)));
}

fn is_refused(machine: &str, cause: &str) {
    job(machine, 1, |rank| {
        let error = builder(rank).build(rank.cuda.clone()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    });
}

#[test]
fn larger_pages_are_refused() {
    is_refused("large-pages", "units of 16777216 bytes");
}

#[test]
fn a_gpu_without_virtual_memory_management_is_refused() {
    is_refused("no-vmm", "turn on unified memory");
}

#[test]
fn a_departed_ranks_memory_is_let_go_and_its_addresses_stay_valid() {
    job("", 2, |rank| {
        let buffer = builder(rank).heap(HEAP).build(rank.cuda.clone()).unwrap();
        let (mut tensor, rest) =
            (buffer.alloc(100).unwrap(), buffer.alloc::<u8>(HEAP - 4096).unwrap());
        let last = rest.peer_ptr(1).unwrap().wrapping_add(rest.len() - 1);
        assert!(mapped_bytes(1) > HEAP);
        rank.group.all_gather(&[]).unwrap();
        if buffer.rank() == 1 {
            std::process::exit(0);
        }
        sum(&buffer, &mut tensor).unwrap_err();
        buffer.recover().unwrap();
        sum(&buffer, &mut tensor).unwrap();
        assert_eq!(mapped_bytes(1), 0);
        // SAFETY: it stays mapped, as a caller's kernel in a graph needs.
        unsafe { last.write_volatile(1) };
    });
}
