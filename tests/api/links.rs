//! The plans of each kind of link, and ranks without peer access.

use elastic_buffer::*;

use crate::collectives::sum_repeatedly;
use crate::coops::run_every_operation;
use crate::harness::*;
use crate::recovery::drop_and_recover;

on_both_back_ends!(
    every_operation_runs_as_planned_for_each_link,
    every_operation_runs_in_pinned_memory,
    large_tiles_are_shared_by_a_blocks_coops,
    pinned_memory_outlives_a_suspension_and_a_death,
);

fn every_operation_runs_as_planned_for_each_link<B: Target>() {
    for kind in [LinkKind::NvLink, LinkKind::Pcie] {
        let plans = job::<B, _>(3, |r| {
            let builder = if r.rank == 1 { r.builder().link(kind) } else { r.builder() };
            run_every_operation(r, builder, Transport::Auto).plan().unwrap()
        });
        assert!(plans.iter().all(|plan| plan.link == kind && *plan == plans[0]), "{plans:?}");
    }
}

fn every_operation_runs_in_pinned_memory<B: Target>() {
    job::<B, _>(3, |r| {
        let builder = if r.rank == 2 { r.builder().without_peer_access() } else { r.builder() };
        let buffer = run_every_operation(r, builder, Transport::Auto);
        assert_eq!(buffer.ranks()[&r.next()].route, Route::Pinned);
        assert!(buffer.plan().unwrap().speed.is_some() && !buffer.is_all_mapped().unwrap());
    });
}

fn large_tiles_are_shared_by_a_blocks_coops<B: Target>() {
    for (transport, hosts) in [(Transport::Auto, 1), (Transport::Proxy, 1), (Transport::Auto, 2)] {
        job::<B, _>(5, |r| {
            let builder = r.builder().collectives(16 << 20).host(format!("host{}", r.rank % hosts));
            let buffer = r.build(builder.transport(transport).without_peer_access());
            sum_repeatedly(r, &buffer, &[70_001, 3_000_003], &PUSH_ALGORITHMS, 1);
        });
    }
}

fn pinned_memory_outlives_a_suspension_and_a_death<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build(r.builder().collectives(3 << 20).heap(1 << 20).without_peer_access());
        let mut kept = buffer.alloc::<i32>(100).unwrap();
        buffer.copy_from_host(&pattern(100, r.rank), &mut kept, r.call()).unwrap();
        assert_eq!(kept.peer_ptr(r.next()), None);
        buffer.suspend(r.call()).unwrap();
        buffer.resume().unwrap();
        sum_repeatedly(r, &buffer, &[5, 100_000], &ALGORITHMS, 1);
        let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
        buffer.all_reduce_in_place(&mut kept, ReduceOp::Sum, r.call()).unwrap();
        assert_eq!(r.read::<i32>(&buffer, &kept, 100), sum_of_patterns(100, [0, 2]));
        assert_eq!(buffer.ranks()[&(2 - r.rank)].route, Route::Pinned);
    });
}
