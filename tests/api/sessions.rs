//! All-gathers by the copy engines.

use std::ops::Range;

use elastic_buffer::*;

use crate::harness::*;
use crate::poison::fail_alone;
use crate::recovery::drop_and_recover;
use crate::workload::Topology;

on_both_back_ends!(
    several_gathers_are_awaited_in_any_order,
    a_misused_session_fails_on_all_ranks,
    a_failed_wait_poisons_its_gathers,
    a_graph_of_a_session_needs_every_rank,
);

type Area<B> = GatherArea<Symmetric<i32, B>>;

/// Fills this rank's shard of a range, so that the whole becomes `pattern(range.len(), salt)`.
fn fill<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    area: &mut Area<B>,
    range: &Range<usize>,
    salt: usize,
) {
    let shard = range.len() / buffer.num_ranks();
    let start = range.start + r.rank * shard;
    let values = &pattern(range.len(), salt)[r.rank * shard..][..shard];
    let mut ours = area.tensor_mut().slice_mut(start..start + shard).unwrap();
    buffer.copy_from_host(values, &mut ours, r.call()).unwrap();
}

fn result<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    area: &Area<B>,
    range: &Range<usize>,
) -> Vec<i32> {
    r.peek(buffer, &area.tensor().slice(range.clone()).unwrap(), range.len())
}

fn several_gathers_are_awaited_in_any_order<B: Target>() {
    for topology in [Topology::Mapped, Topology::Hosts] {
        job::<B, _>(3, |r| {
            let buffer = topology.init(r);
            let mut area = GatherArea::new(buffer.alloc(100_000).unwrap());
            let ranges = [0..3, 3..3, 5..90_005, 90_100..90_400];
            for salt in 0..3 {
                buffer.begin_session(&mut area, r.call()).unwrap();
                for range in &ranges {
                    fill(r, &buffer, &mut area, range, salt);
                    buffer.all_gather_begin(&mut area, range.clone(), r.call()).unwrap();
                }
                // Rank 0 leaves the last to the next session's beginning.
                for range in ranges.iter().cycle().skip(r.rank).take(3) {
                    buffer.all_gather_wait(&mut area, range.clone(), r.call()).unwrap();
                    assert!(result(r, &buffer, &area, range) == pattern(range.len(), salt));
                }
            }
            buffer.begin_session(&mut area, r.call()).unwrap();
            buffer.barrier_blocking(r.call()).unwrap();
        });
    }
}

fn a_misused_session_fails_on_all_ranks<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let mut area = GatherArea::new(buffer.alloc::<i32>(100).unwrap());
        let mut gather = |has_session: bool, second: Range<usize>| {
            if has_session {
                buffer.begin_session(&mut area, r.call())?;
            }
            buffer.all_gather_begin(&mut area, 0..10, r.call())?;
            buffer.all_gather_begin(&mut area, second.clone(), r.call())?;
            r.finish(&buffer, buffer.all_gather_wait(&mut area, second, r.call()))
        };
        for wrong in [8..20, 10..13, 10..102] {
            assert_kind!(
                gather(true, if r.rank == 0 { wrong } else { 10..20 }),
                InvalidArgument { .. }
            );
            buffer.recover().unwrap();
        }
        // The session has ended with its epoch.
        assert_kind!(gather(false, 10..20), InvalidArgument { .. });
        buffer.recover().unwrap();
        assert_kind!(gather(true, 10..20 + 2 * r.rank), CallMismatch { .. });
        buffer.recover().unwrap();

        let mut plain = GatherArea::new(raw::<B, i32>(r.tensor(&[0; 8]), 0, 8));
        assert_kind!(buffer.begin_session(&mut plain, r.call()), InvalidArgument { .. });
    });
}

fn a_failed_wait_poisons_its_gathers<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let mut area = GatherArea::new(buffer.alloc(40).unwrap());
        buffer.begin_session(&mut area, r.call()).unwrap();
        buffer.synchronize(r.call()).unwrap();
        fail_alone(r, &buffer, || {
            for range in [0..20, 20..40] {
                fill(r, &buffer, &mut area, &range, 1);
                buffer.all_gather_begin(&mut area, range, r.call()).unwrap();
            }
            drop(buffer.all_gather_wait(&mut area, 20..40, r.call()));
            assert_eq!(result(r, &buffer, &area, &(0..40)), [-1; 40]);
        });
    });
}

fn a_graph_of_a_session_needs_every_rank<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let mut area = GatherArea::new(buffer.alloc(64).unwrap());
        let graph = B::capture(&r.stream, || {
            buffer.begin_session(&mut area, r.call()).unwrap();
            buffer.all_gather_begin(&mut area, 0..64, r.call()).unwrap();
            buffer.all_gather_wait(&mut area, 0..64, r.call()).unwrap();
        });
        r.host_sync();
        for salt in 0..2 {
            fill(r, &buffer, &mut area, &(0..64), salt);
            graph();
            assert_eq!(result(r, &buffer, &area, &(0..64)), pattern(64, salt));
        }
        let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
        graph();
        assert_kind!(buffer.synchronize(r.call()), Inactive { peer: 1, .. });
        assert_eq!(result(r, &buffer, &area, &(0..64)), [-1; 64]);
        buffer.recover().unwrap();
        assert_kind!(buffer.begin_session(&mut area, r.call()), Inactive { peer: 1, .. });
    });
}
