//! Rows by index from the ranks' tables, and the host heap.

use elastic_buffer::*;

use crate::harness::*;
use crate::recovery::drop_and_recover;
use crate::workload::{TOPOLOGIES, Topology};

on_both_back_ends!(
    rows_come_from_any_rank_and_either_memory,
    among_mapped_peers_a_rank_fetches_alone,
    a_bad_index_is_named_and_poisons_the_output,
    a_graph_fetches_from_the_ranks_that_remain,
    the_host_heap_is_a_part_of_its_own,
);

const HOST_HEAP: usize = 1 << 20;

fn build<B: Target>(r: &Rank<B>, topology: Topology) -> ElasticBuffer<B> {
    r.build_for_graphs(topology.configure(r.builder(), r.rank).host_heap(HOST_HEAP))
}

/// A table in which each element is its own number among all ranks' elements.
fn table<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    len: usize,
    on_host: bool,
) -> Symmetric<i32, B> {
    let mut table = if on_host { buffer.alloc_on_host(len) } else { buffer.alloc(len) }.unwrap();
    let values = Vec::from_iter((r.rank * len..(r.rank + 1) * len).map(|it| it as i32));
    buffer.copy_from_host(&values, &mut table, r.call()).unwrap();
    buffer.barrier_blocking(r.call()).unwrap();
    table
}

fn rows(indices: &[i32], row_len: usize) -> Vec<i32> {
    let len = row_len as i32;
    indices.iter().flat_map(|index| index * len..(index + 1) * len).collect()
}

fn rows_come_from_any_rank_and_either_memory<B: Target>() {
    for topology in TOPOLOGIES {
        job::<B, _>(4, |r| {
            let buffer = build(r, topology);
            // The last rows are longer than a cell of the workspace.
            for (row_len, count, on_host) in
                [(1, 900, false), (12, 70, true), (67, 40, false), (9001, 3, true)]
            {
                let table = table(r, &buffer, 7 * row_len, on_host);
                let indices = Vec::from_iter((0..count * r.rank as i32).map(|i| (i * 11 + 3) % 28));
                let (len, wide) =
                    (indices.len() * row_len, indices.iter().map(|&it| i64::from(it)));
                let [narrow_rows, wide_rows] = [(); 2].map(|()| r.tensor(&vec![0; len]));
                buffer.fetch(&table, row_len, r.tensor(&indices), narrow_rows, r.call()).unwrap();
                let wide = r.tensor(&Vec::from_iter(wide));
                let fetched =
                    buffer.fetch_begin(&table, row_len, wide, wide_rows, r.call()).unwrap();
                buffer.fetch_wait(&fetched, r.call()).unwrap();
                for output in [narrow_rows, wide_rows] {
                    assert!(
                        r.read::<i32>(&buffer, output, len) == rows(&indices, row_len),
                        "{topology:?}"
                    );
                }
                buffer.barrier_blocking(r.call()).unwrap();
            }
        });
    }
}

fn among_mapped_peers_a_rank_fetches_alone<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, folder) = (build(r, Topology::Mapped), tempfile::tempdir().unwrap());
        let (table, output) = (table(r, &buffer, 8, false), r.tensor(&[0; 4]));
        let (indices, plain) = (r.tensor(&[3, 1]), r.tensor(&[0; 8]));
        if r.rank == 0 {
            assert_kind!(buffer.fetch(plain, 2, indices, output, r.call()), InvalidArgument { .. });
            for row_len in [0, 3, 4] {
                let refused = buffer.fetch(&table, row_len, indices, output, r.call());
                assert_kind!(refused, InvalidArgument { .. });
            }
            let path = folder.path().join("trace.json");
            let recording = Profiler::new().cupti(false).record(&buffer, &path).unwrap();
            buffer.fetch(&table, 2, indices, output, r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, output, 4), [6, 7, 2, 3]);
            recording.finish().unwrap();
            assert!(std::fs::read_to_string(path).unwrap().contains("ebuf_fetch_direct"));
        }
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn a_bad_index_is_named_and_poisons_the_output<B: Target>() {
    for topology in [Topology::Mapped, Topology::Tcp] {
        job::<B, _>(2, |r| {
            let buffer = build(r, topology);
            for (row_len, bad) in [(1, -1), (1, 6), (100, 1 << 32), (100, i64::MIN)] {
                let table = table(r, &buffer, 3 * row_len, false);
                let indices = r.tensor(&[5, if r.rank == 0 { bad } else { 0 }]);
                let output = r.tensor(&vec![0; 2 * row_len]);
                r.host_sync();
                let outcome =
                    r.finish(&buffer, buffer.fetch(&table, row_len, indices, output, r.call()));
                if r.rank == 0 {
                    assert_kind!(outcome, BadIndex { position: 1, index, num_rows: 6, .. } if *index == bad);
                    assert!(r.peek::<i32>(&buffer, output, 2 * row_len) == vec![-1; 2 * row_len]);
                }
                r.host_sync();
                buffer.recover().unwrap();
            }
        });
    }
}

fn a_graph_fetches_from_the_ranks_that_remain<B: Target>() {
    for topology in [Topology::Mapped, Topology::Proxy] {
        job::<B, _>(3, |r| {
            let buffer = build(r, topology);
            let table = table(r, &buffer, 4, true);
            let (indices, output) = (r.tensor(&[5, 0]), r.tensor(&[0; 4]));
            let graph = B::capture(&r.stream, || {
                buffer.fetch(&table, 2, indices, output, r.call()).unwrap()
            });
            r.host_sync();
            let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
            graph();
            assert_eq!(r.read::<i32>(&buffer, output, 4), rows(&[5, 0], 2));
            buffer.copy_from_host(&[5, 2], indices, r.call()).unwrap();
            // Its status may be that of the other rank's replay below.
            drop(buffer.barrier_blocking(r.call()));
            graph();
            assert_kind!(buffer.synchronize(r.call()), Inactive { peer: 1, .. });
        });
    }
}

fn the_host_heap_is_a_part_of_its_own<B: Target>() {
    job::<B, _>(2, |r| {
        let without = Topology::Mapped.init(r);
        assert_kind!(without.alloc_on_host::<u8>(1), OutOfMemory { .. });
        let buffer = build(r, Topology::Mapped);
        let [before, after] = [&without, &buffer].map(ElasticBuffer::footprint);
        assert_eq!(after.device_bytes, before.device_bytes);
        assert!(after.pinned_bytes >= before.pinned_bytes + HOST_HEAP);

        let mut whole = table(r, &buffer, HOST_HEAP / 4, true);
        assert_kind!(buffer.alloc_on_host::<u8>(1), OutOfMemory { .. });
        let one = if r.rank == 0 { buffer.alloc::<u8>(1) } else { buffer.alloc_on_host(1) };
        assert_kind!(one, CallMismatch { .. });
        buffer.suspend(r.call()).unwrap();
        buffer.resume().unwrap();
        buffer.all_reduce_in_place(&mut whole, ReduceOp::Min, r.call()).unwrap();
        assert!(
            r.read::<i32>(&buffer, &whole, HOST_HEAP / 4).into_iter().eq(0..HOST_HEAP as i32 / 4)
        );
    });
}
