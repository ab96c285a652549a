//! Small jobs that play large ones: collectives along rails, few links, and a pooled MoE.

use elastic_buffer::moe::*;
use elastic_buffer::*;
use half::f16;

use crate::harness::*;
use crate::moe::{HIDDEN, Layer, ids};
use crate::recovery::drop_and_recover;
use crate::sharded::{DIRECTIONS, gather_and_scatter};

on_both_back_ends!(
    every_collective_is_exact_on_rings_and_trees_of_uneven_hosts,
    floats_are_averaged_and_normalised_along_rails,
    graphs_fit_the_hosts_that_remain,
    a_resize_changes_no_method_since_graphs_keep_theirs,
    a_mismatch_anywhere_fails_every_rank,
    a_call_that_needs_every_link_is_refused_without_all_pairs,
    with_all_pairs_old_headers_never_pass_for_new_ones,
    with_all_pairs_every_algorithm_gathers_and_scatters,
    pooled_batches_overlap_and_outlive_a_loss,
    a_bound_on_arrivals_saves_memory_and_is_enforced,
    long_tensors_take_the_ring_in_a_small_buffer_too,
);

/// Each rank's host: in blocks, in turns, with ranks that are on no rail, and one to a host.
const HOSTS: [&[usize]; 4] = [
    &[0, 0, 1, 1, 2, 2],
    &[0, 1, 2, 3, 0, 1, 2, 3],
    &[0, 1, 1, 1, 0, 1, 1],
    &[0, 1, 2, 3, 4, 5, 6],
];

fn on_hosts<'a, B: Target>(r: &'a Rank<B>, hosts: &[usize]) -> Builder<'a, B> {
    r.builder().host(format!("host{}", hosts[r.rank])).collectives(1 << 20)
}

fn methods<B: Target>(buffer: &ElasticBuffer<B>) -> String {
    let all = buffer.plan().unwrap().all_reduce.into_iter();
    Vec::from_iter(all.map(|(bytes, method)| format!("{bytes}: {method}"))).join("; ")
}

/// Runs each collective with shards of `len`, among the `active` ranks.
fn check_collectives<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    active: &[usize],
    len: usize,
) {
    let (n, call) = (r.group.num_ranks(), || r.call().allow_absent());
    let (own, sum) = (pattern(n * len, r.rank), sum_of_patterns(n * len, active.iter().copied()));
    let fresh = || raw::<B, i32>(r.tensor(&own), 0, own.len());
    let read = |tensor: &RawTensor, len| r.read::<i32>(buffer, tensor, len);

    let (input, mut output) = (fresh(), fresh());
    buffer.all_reduce(&input, &mut output, ReduceOp::Sum, call()).unwrap();
    assert!(read(&output, n * len) == sum);
    for root in [active[0], active[active.len() - 2]] {
        let (mut sent, mut reduced) = (fresh(), fresh());
        buffer.broadcast(&mut sent, root, call()).unwrap();
        buffer.reduce(&mut reduced, ReduceOp::Sum, root, call()).unwrap();
        assert!(read(&sent, n * len) == pattern(n * len, root));
        assert!(read(&reduced, n * len) == *if r.rank == root { &sum } else { &own });
    }
    // Equal shards, then the same in rows, and then uneven ones.
    let uneven = Vec::from_iter((0..n).map(|rank| len * (rank % 3) / 2));
    for (rows, sizes) in [(1, vec![len; n]), (3, vec![len / 3; n]), (1, uneven)] {
        let (pitch, ours) = (sizes.iter().sum::<usize>(), sizes[r.rank]);
        let run = |row: usize, rank: usize| {
            let start = row * pitch + sizes[..rank].iter().sum::<usize>();
            start..start + sizes[rank]
        };
        let ([whole_shape, shard_shape], mut whole) =
            ([[rows, pitch], [rows, ours]], fresh().slice(0..rows * pitch).unwrap());
        let mut shard = fresh().slice(0..rows * ours).unwrap();
        let along = Along::dim(1, &whole_shape).uneven(&sizes);
        buffer.reduce_scatter(&whole, &mut shard, ReduceOp::Sum, along, call()).unwrap();
        assert!(
            read(&shard, rows * ours)
                .into_iter()
                .eq((0..rows).flat_map(|it| sum[run(it, r.rank)].to_vec()))
        );
        buffer
            .all_gather(&shard, &mut whole, Along::dim(1, &shard_shape).uneven(&sizes), call())
            .unwrap();
        let found = read(&whole, rows * pitch);
        for (row, rank) in (0..rows).flat_map(|row| (0..n).map(move |rank| (row, rank))) {
            let expected = if active.contains(&rank) { &sum } else { &own };
            assert!(found[run(row, rank)] == expected[run(row, rank)], "row {row} of rank {rank}");
        }
    }
    buffer.barrier_blocking(call()).unwrap();
}

fn every_collective_is_exact_on_rings_and_trees_of_uneven_hosts<B: Target>() {
    for hosts in HOSTS {
        large_job::<B>(hosts.len(), |r| {
            // The larger workspace has several lanes.
            for (workspace, lens) in [(1 << 16, [0, 1, 5000]), (4 << 20, [7, 900, 50_001])] {
                let buffer = r.build(on_hosts(r, hosts).collectives(workspace));
                let all = Vec::from_iter(0..hosts.len());
                lens.into_iter().for_each(|len| check_collectives(r, &buffer, &all, len));
                let methods = methods(&buffer);
                assert!(
                    methods.ends_with("ring") && (hosts.contains(&2) <= methods.contains("tree")),
                    "{methods}"
                );
                r.host_sync();
            }
        });
    }
}

fn floats_are_averaged_and_normalised_along_rails<B: Target>() {
    large_job::<B>(8, |r| {
        let buffer = r.build(on_hosts(r, HOSTS[1]));
        for len in [4, 100_000] {
            // The sum of these is past the largest f16.
            let values = r.tensor(&vec![f16::from_f32(20_000.0 + 1024.0 * r.rank as f32); len]);
            buffer.all_reduce_in_place(values, ReduceOp::Avg, r.call()).unwrap();
            assert!(
                r.read::<f16>(&buffer, values, len)
                    .iter()
                    .all(|it| (it.to_f32() - 23_584.0).abs() <= 16.0)
            );
            let bits = r.tensor(&vec![1u8 << r.rank; len]);
            buffer.all_reduce_in_place(bits, ReduceOp::BitXor, r.call()).unwrap();
            assert!(r.read::<u8>(&buffer, bits, len) == vec![255; len]);

            let [input, residual, output] =
                [0.25, 1.0, 9.0].map(|it| r.tensor(&vec![it as f32; len]));
            let norm = RmsNorm::new(residual, r.tensor(&[4f32; 4]), 7.0);
            buffer.all_reduce_rms_norm(input, output, norm, r.call()).unwrap();
            assert!(
                [residual, output]
                    .iter()
                    .all(|it| r.read::<f32>(&buffer, &**it, len) == vec![3.0; len])
            );
        }
    });
}

fn graphs_fit_the_hosts_that_remain<B: Target>() {
    // The losses leave a smaller host, one host less, and only one.
    for victims in [&[3][..], &[0, 1], &[0, 1, 4, 5]] {
        large_job::<B>(6, |r| {
            let buffer = r.build_for_graphs(on_hosts(r, HOSTS[0]));
            let tensors = [5, 90_000].map(|len| {
                let [input, mut output] =
                    [r.rank, 9].map(|it| raw::<B, i32>(r.tensor(&pattern(len, it)), 0, len));
                let sum =
                    || buffer.all_reduce(&input, &mut output, ReduceOp::Sum, r.call()).unwrap();
                (B::capture(&r.stream, sum), output, len)
            });
            r.host_sync();
            let Some((buffer, epoch)) = drop_and_recover(r, buffer, victims) else { return };
            for (graph, output, len) in tensors {
                graph();
                assert!(
                    r.read::<i32>(&buffer, &output, len)
                        == sum_of_patterns(len, epoch.active.clone())
                );
            }
            [3, 20_000]
                .into_iter()
                .for_each(|len| check_collectives(r, &buffer, &epoch.active, len));
        });
    }
}

fn a_resize_changes_no_method_since_graphs_keep_theirs<B: Target>() {
    large_job::<B>(7, |r| {
        let buffer = r.build_for_graphs(on_hosts(r, HOSTS[3]));
        let before = methods(&buffer);
        for bytes in [1 << 14, 16 << 20] {
            buffer.change(&Change::new().collectives(bytes)).unwrap();
            assert_eq!(methods(&buffer), before);
            check_collectives(r, &buffer, &Vec::from_iter(0..7), 3000);
        }
    });
}

/// The survivors' new neighbours may have left before there was a link to them.
#[test]
fn ranks_that_drop_the_buffer_together_are_not_waited_for() {
    const RANKS: usize = 20;
    large_job::<Host>(RANKS, |r| {
        let buffer = r.build(on_hosts(r, &Vec::from_iter(0..RANKS)).collectives(1 << 16));
        r.host_sync();
        let stays = |rank: &usize| rank.is_multiple_of(7);
        if stays(&r.rank) {
            assert!(buffer.barrier_blocking(r.call()).is_err());
            let active = buffer.recover().unwrap().active;
            assert_eq!(active, Vec::from_iter((0..RANKS).filter(stays)));
            check_collectives(r, &buffer, &active, 3);
        } else {
            drop(buffer);
        }
        r.host_sync();
    });
}

fn a_mismatch_anywhere_fails_every_rank<B: Target>() {
    large_job::<B>(7, |r| {
        let buffer = r.build(on_hosts(r, HOSTS[3]));
        let mut tensor = raw::<B, i32>(r.tensor(&[1; 64]), 0, 64);
        for odd_one in [0, 3, 6] {
            let differs = usize::from(r.rank == odd_one);
            // A broadcast's root needs nothing of the others, and an empty call nothing of any rank.
            let broadcast =
                buffer.broadcast(&mut tensor.slice(0..8 + differs).unwrap(), 1, r.call());
            assert_kind!(r.finish(&buffer, broadcast), CallMismatch { .. });
            buffer.recover().unwrap();
            let mut empty = tensor.slice(0..0).unwrap();
            let reduced = buffer.all_reduce_in_place(
                &mut empty,
                [ReduceOp::Sum, ReduceOp::Max][differs],
                r.call(),
            );
            assert_kind!(r.finish(&buffer, reduced), CallMismatch { .. });
            buffer.recover().unwrap();
        }
        let mut sizes = [2, 9, 9, 9, 9, 9, 17];
        sizes.swap(0, if r.rank == 3 { 6 } else { 0 });
        let shard = raw::<B, i32>(r.tensor(&[0; 17]), 0, sizes[r.rank]);
        let gathered =
            buffer.all_gather(&shard, &mut tensor, Along::flat().uneven(&sizes), r.call());
        assert!(
            assert_kind!(r.finish(&buffer, gathered), CallMismatch { .. })
                .to_string()
                .contains("digest")
        );
    });
}

fn a_call_that_needs_every_link_is_refused_without_all_pairs<B: Target>() {
    large_job::<B>(6, |r| {
        let buffer = r.build(on_hosts(r, HOSTS[0]).pipeline(Pipeline::new(64, 2)));
        let is_linked = |peer| buffer.ranks()[&peer].route != Route::Unlinked;
        let is_needed =
            |peer: usize| peer % 2 == r.rank % 2 || [r.next(), r.previous()].contains(&peer);
        assert!((0..6).all(|peer| is_linked(peer) == is_needed(peer)));
        let (input, output) = (r.tensor(&[r.rank as i32; 6]), r.tensor(&[0; 6]));
        buffer.pp_send(input, r.next(), r.call()).unwrap();
        buffer.pp_recv(output, r.previous(), r.call()).unwrap();
        assert_eq!(r.read::<i32>(&buffer, output, 6), [r.previous() as i32; 6]);
        r.host_sync();
        let error = assert_kind!(buffer.all_to_all(input, output, r.call()), Unsupported { .. });
        assert!(error.to_string().contains("all_pairs()"));
        buffer.recover().unwrap();
        r.host_sync();
        assert_kind!(buffer.all_reduce(input, output, ReduceOp::Avg, r.call()), Unsupported { .. });
    });
}

fn with_all_pairs_old_headers_never_pass_for_new_ones<B: Target>() {
    large_job::<B>(6, |r| {
        let buffer = r.build(on_hosts(r, HOSTS[0]).all_pairs());
        // The second all-to-all has the tag of the first, and other sizes.
        for unit in [1, 2] {
            let sent = Vec::from_iter((0..6).map(|to| unit * ((r.rank + 2 * to) % 3)));
            let received = Vec::from_iter((0..6).map(|from| unit * ((from + 2 * r.rank) % 3)));
            let expected =
                Vec::from_iter((0..6).flat_map(|from| vec![from as i64; received[from]]));
            let (input, output) =
                (r.tensor(&vec![r.rank as i64; 6 * unit]), r.tensor(&vec![-1i64; 6 * unit]));
            pause(20 * r.rank as u64);
            let call = r.call().shape(if unit == 1 { &[1] } else { &[2] });
            buffer.all_to_all_uneven(input, &sent, output, &received, call).unwrap();
            assert_eq!(r.read::<i64>(&buffer, output, 6 * unit), expected);
            (0..255).for_each(|_| buffer.barrier(r.call()).unwrap());
        }
        buffer.synchronize(r.call()).unwrap();
    });
}

fn with_all_pairs_every_algorithm_gathers_and_scatters<B: Target>() {
    large_job::<B>(3, |r| {
        let buffer = r.build(r.builder().collectives(1 << 17).heap(2 << 20).all_pairs());
        for shape in [(1, &[9001; 3][..], 1), (3, &[70; 3], 128), (2, &[700, 0, 3001], 2)] {
            gather_and_scatter(r, &buffer, shape, &DIRECTIONS);
        }
    });
}

fn pooled_batches_overlap_and_outlive_a_loss<B: Target>() {
    for (hosts, bound) in [(HOSTS[0], None), (HOSTS[0], Some(150)), (&[0; 6], None)] {
        large_job::<B>(6, |r| {
            let moe = Moe::new(40, 4 * HIDDEN).max_top_k(3);
            let buffer =
                r.build(on_hosts(r, hosts).moe(bound.map_or(moe, |it| moe.max_arrivals(it))));
            // Two dispatches on one batch come before their combines, with rows of two sizes.
            let mut layers =
                [(40, HIDDEN), (3 * r.rank, 8), (17, HIDDEN)].map(|(tokens, hidden)| {
                    Layer::new(r, &buffer, &ids(tokens, 3, 12, r.rank + tokens), (12, 3, hidden))
                });
            layers[2].routing = layers[2].routing.batch(1);
            for round in 0..6 {
                pause(if r.rank == round { 20 } else { 0 });
                layers[2].dispatch_send(r, &buffer).unwrap();
                layers[..2].iter_mut().for_each(|layer| layer.dispatch(r, &buffer).unwrap());
                layers[2].dispatch_recv(r, &buffer).unwrap();
                for layer in &mut layers {
                    layer
                        .combine_send(r, &buffer)
                        .and_then(|()| layer.combine_recv(r, &buffer))
                        .unwrap();
                    assert!(layer.result(r, &buffer) == layer.expected);
                }
            }
            let Some((buffer, _)) = drop_and_recover(r, buffer, &[5]) else { return };
            Layer::new(r, &buffer, &ids(30, 3, 10, r.rank), (12, 3, HIDDEN)).check(r, &buffer);
        });
    }
}

fn a_bound_on_arrivals_saves_memory_and_is_enforced<B: Target>() {
    for transport in [Transport::Tcp, Transport::Auto] {
        job::<B, _>(4, |r| {
            let moe = Moe::new(100, 1 << 16).max_top_k(1);
            let on = |moe| r.builder().transport(transport).moe(moe);
            let pinned =
                [moe, moe.max_arrivals(120)].map(|it| on(it).size_hint().unwrap().pinned_bytes);
            assert!(transport == Transport::Auto || 3 * pinned[1] < pinned[0], "{pinned:?}");
            let buffer = r.build(on(Moe::new(100, 4 * HIDDEN).max_arrivals(120)));
            assert_eq!(buffer.moe_max_rows(&Routing::new(1, 4, 1)).unwrap(), 120);
            Layer::new(r, &buffer, &[2; 30], (4, 1, HIDDEN)).check(r, &buffer);
            r.host_sync();
            let mut layer = Layer::new(r, &buffer, &vec![2; 30 + r.rank / 3], (4, 1, HIDDEN));
            let error = r.finish(&buffer, layer.run(r, &buffer)).unwrap_err().to_string();
            assert!(
                error.contains("brings 121 tokens, but the MoE's max_arrivals is 120"),
                "{error}"
            );
        });
    }
}

fn long_tensors_take_the_ring_in_a_small_buffer_too<B: Target>() {
    job::<B, _>(9, |r| {
        let buffer = r.build(on_hosts(r, &[0, 0, 0, 1, 1, 1, 2, 2, 2]).collectives(4 << 20));
        assert!(methods(&buffer).ends_with("ring"), "{}", methods(&buffer));
        [5, 60_000]
            .into_iter()
            .for_each(|len| check_collectives(r, &buffer, &Vec::from_iter(0..9), len));
    });
}
