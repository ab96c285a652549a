//! Collectives on the caller's own registered memory.

use elastic_buffer::*;

use crate::harness::*;
use crate::poison::fail_alone;
use crate::profiler::{record, slices};

on_both_back_ends!(
    registered_tensors_skip_the_workspace_once_all_have_committed,
    each_call_finds_its_own_tensors_and_not_an_earlier_calls,
    a_graph_follows_registrations_through_epochs,
    the_heap_needs_no_registration_and_no_common_offset,
    shards_skip_the_workspace_if_every_whole_is_registered,
);

/// Too long for packets, and no whole number of tiles.
const LEN: usize = 700_001;

fn values(rank: usize) -> Vec<f32> {
    pattern(LEN, rank).into_iter().map(|value| value as f32).collect()
}

fn sum(num_ranks: usize) -> Vec<f32> {
    let add = |sum: Vec<f32>, rank| sum.iter().zip(values(rank)).map(|(a, b)| a + b).collect();
    (1..num_ranks).fold(values(0), add)
}

/// An input and an output in one allocation, at a different offset on each rank.
fn tensors<B: Target>(r: &Rank<B>) -> [RawTensor; 3] {
    let (first, stride) = (4 * r.rank, LEN.next_multiple_of(4));
    let len = first + 2 * stride + 4;
    let memory = r.tensor(&vec![0f32; len]);
    let start = first + B::address(memory).align_offset(16);
    [(0, len), (start, LEN), (start + stride, LEN)].map(|(at, len)| raw::<B, f32>(memory, at, len))
}

fn register<B: Target>(buffer: &ElasticBuffer<B>, tensor: RawTensor) {
    // SAFETY: the tests free nothing, and evict nobody.
    assert!(unsafe { buffer.register(tensor) }.unwrap());
}

/// Checks the sum that `run` leaves in `output`, and gives what the trace says it went through.
fn medium_of<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    [mut input, mut output]: [RawTensor; 2],
    run: impl FnOnce(),
) -> String {
    buffer.copy_from_host(&vec![0f32; LEN], &mut output, r.call()).unwrap();
    buffer.copy_from_host(&values(r.rank), &mut input, r.call()).unwrap();
    r.host_sync();
    let trace = record(r, buffer, &Profiler::new().cupti(false), run);
    assert!(r.read::<f32>(buffer, &output, LEN) == sum(r.group.num_ranks()));
    slices(&trace, "ebuf_op")[0]["args"]["Through"].as_str().unwrap().into()
}

fn registered_tensors_skip_the_workspace_once_all_have_committed<B: Target>() {
    for num_ranks in [2, 3, 8] {
        job::<B, _>(num_ranks, |r| {
            let buffer = &r.build(r.builder().collectives(4 << 20));
            let [whole, input, output] = tensors(r);
            let medium = |output: RawTensor| {
                let call = r.call().num_sms(1 + r.rank % 3);
                medium_of(r, buffer, [input, output], || {
                    buffer.all_reduce(&input, &mut { output }, ReduceOp::Sum, call).unwrap()
                })
            };
            let commit = || assert!(buffer.commit_registrations(r.call()).unwrap());
            if r.rank != 1 {
                register(buffer, whole);
            }
            assert_eq!(medium(output), "workspace");
            commit();
            assert_eq!(medium(output), "workspace");
            register(buffer, whole);
            assert_eq!(medium(output), "workspace");
            commit();
            assert_eq!(medium(output), "tensors");
            assert_eq!(medium(if r.rank == 0 { input } else { output }), "tensors");
            // The peers' signals from the earlier calls are still in the signal pads.
            if r.rank == 0 {
                buffer.unregister(input).unwrap();
            }
            (0..2).for_each(|_| assert_eq!(medium(output), "workspace"));
        });
    }
}

fn the_heap_needs_no_registration_and_no_common_offset<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = &r.build(r.builder().collectives(4 << 20).heap(8 << 20));
        let memory = buffer.alloc::<f32>(2 << 20).unwrap();
        // SAFETY: both are within `memory`, and apart.
        let [input, output] = [64 * r.rank, 1 << 20].map(|start| unsafe {
            RawTensor::new(memory.as_ptr().add(start).cast(), LEN, DType::F32)
        });
        let medium = |output: RawTensor| {
            medium_of(r, buffer, [input, output], || {
                buffer.all_reduce(&input, &mut { output }, ReduceOp::Sum, r.call()).unwrap()
            })
        };
        assert_eq!(medium(output), "tensors");
        assert_eq!(medium(if r.rank == 2 { tensors(r)[2] } else { output }), "workspace");
        assert!(buffer.commit_registrations(r.call()).unwrap());
        assert_eq!(medium(output), "tensors");
    });
}

/// Calls take two banks of signals in turn, so with three places each finds other locations there.
fn each_call_finds_its_own_tensors_and_not_an_earlier_calls<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = &r.build(r.builder().collectives(4 << 20));
        let mut places = [(); 3].map(|()| tensors(r));
        places.iter().for_each(|&[whole, ..]| register(buffer, whole));
        assert!(buffer.commit_registrations(r.call()).unwrap());
        for (place, [_, tensor, _]) in places.iter_mut().enumerate() {
            buffer.copy_from_host(&vec![(place + r.rank) as f32; LEN], tensor, r.call()).unwrap();
        }
        // Each sum after a tensor's first doubles it, so no wrong one is written over.
        for _ in 0..20 {
            for [_, tensor, _] in &mut places {
                buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
            }
        }
        for (place, [_, tensor, _]) in places.iter().enumerate() {
            let expected = ((2 * place + 1) << 19) as f32;
            assert!(r.read::<f32>(buffer, tensor, LEN).iter().all(|&it| it == expected));
        }
    });
}

fn a_graph_follows_registrations_through_epochs<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = &r.build_for_graphs(r.builder().collectives(4 << 20));
        let [whole, input, output] = tensors(r);
        let graph = B::capture(&r.stream, || {
            register(buffer, whole);
            buffer.all_reduce(&input, &mut { output }, ReduceOp::Sum, r.call()).unwrap();
        });
        let medium = || medium_of(r, buffer, [input, output], &graph);
        for _ in 0..2 {
            assert_eq!(medium(), "workspace");
            assert!(buffer.commit_registrations(r.call()).unwrap());
            assert_eq!(medium(), "tensors");
            fail_alone(r, buffer, || {
                graph();
                assert!(r.peek::<f32>(buffer, &output, LEN).iter().all(|value| value.is_nan()));
            });
        }
        buffer.unregister(whole).unwrap();
        assert!(buffer.commit_registrations(r.call()).unwrap());
        assert_eq!(medium(), "workspace");
    });
}

fn shards_skip_the_workspace_if_every_whole_is_registered<B: Target>() {
    const SHARD: usize = 600_001;
    job::<B, _>(3, |r| {
        let buffer = &r.build(r.builder().collectives(4 << 20));
        let memory = r.tensor(&vec![0f32; 3 * SHARD + 16]);
        let start = 4 * r.rank + B::address(memory).align_offset(16);
        let (whole, shard) =
            (raw::<B, f32>(memory, start, 3 * SHARD), r.tensor(&vec![0f32; SHARD]));
        let of_rank = |rank| values(rank)[..SHARD].to_vec();
        // Every rank gathers the same tensor, so its shard of the sum is three times its input.
        let mut media = || {
            buffer.copy_from_host(&vec![0f32; 3 * SHARD], &mut { whole }, r.call()).unwrap();
            buffer.copy_from_host(&of_rank(r.rank), shard, r.call()).unwrap();
            r.host_sync();
            let trace = record(r, buffer, &Profiler::new().cupti(false), || {
                let call = r.call().num_sms(1 + r.rank);
                buffer.all_gather(shard, &mut { whole }, Along::flat(), call).unwrap();
                buffer.reduce_scatter(&whole, shard, ReduceOp::Sum, Along::flat(), call).unwrap();
            });
            assert!(r.read::<f32>(buffer, &whole, 3 * SHARD) == [0, 1, 2].map(of_rank).concat());
            let sums = Vec::from_iter(of_rank(r.rank).into_iter().map(|it| it + it + it));
            assert!(r.read::<f32>(buffer, shard, SHARD) == sums);
            Vec::from_iter(slices(&trace, "ebuf_op").iter().map(|op| op["args"]["Through"].clone()))
        };
        for (unregistered, medium) in [(1, "workspace"), (3, "tensors")] {
            if r.rank != unregistered {
                register(buffer, whole);
            }
            assert!(buffer.commit_registrations(r.call()).unwrap());
            assert_eq!(media(), [medium; 2]);
        }
    });
}
