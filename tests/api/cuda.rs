//! What only a GPU has: graphs, streams and kinds of memory.

use std::io::Write;
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};
use elastic_buffer::*;

use crate::harness::*;
use crate::moe::{Layer, ids};
use crate::profiler::{record, slices};

fn build(r: &Rank<Cuda>, transport: Transport) -> ElasticBuffer<Cuda> {
    let builder = r
        .builder()
        .collectives(1 << 20)
        .heap(1 << 20)
        .moe(Moe::new(8, 4 * 7168))
        .pipeline(Pipeline::new(1 << 18, 3).named_slots(1));
    r.build_for_graphs(builder.transport(transport))
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_with_new_input_a_late_rank_and_eager_calls_between() {
    for (transport, len) in TRANSPORTS.into_iter().flat_map(|t| [(t, 100), (t, 60_000)]) {
        job::<Cuda, _>(3, |r| {
            let buffer = build(r, transport);
            let [input, sum, received] = [(); 3].map(|()| r.tensor(&vec![0i32; len]));
            let reduce = capture(&r.stream, || {
                buffer.all_reduce(input, sum, ReduceOp::Sum, r.call()).unwrap()
            });
            let shift = capture(&r.stream, || {
                buffer.send_recv(input, r.next(), received, r.previous(), r.call()).unwrap()
            });
            r.host_sync();
            for replay in 0..100 {
                buffer.copy_from_host(&pattern(len, 3 * replay + r.rank), input, r.call()).unwrap();
                pause(u64::from(replay % 10 == r.rank));
                reduce.launch().unwrap();
                shift.launch().unwrap();
                assert!(
                    r.read::<i32>(&buffer, sum, len)
                        == sum_of_patterns(len, 3 * replay..3 * replay + 3)
                );
                assert!(
                    r.read::<i32>(&buffer, received, len)
                        == pattern(len, 3 * replay + r.previous())
                );
                if replay % 3 == 0 {
                    buffer.all_reduce_in_place(input, ReduceOp::Max, r.call()).unwrap();
                    buffer.send_recv(input, r.next(), received, r.previous(), r.call()).unwrap();
                }
            }
            buffer.barrier_blocking(r.call()).unwrap();
            r.host_sync();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_any_allocator_works_under_capture() {
    const LEN: usize = 70_000;
    job::<Cuda, _>(2, |r| {
        let (buffer, other) = (build(r, Transport::Auto), build(r, Transport::Auto));
        // From cuMemAlloc, from virtual memory management, and from the stream-ordered pool.
        let plain = r.tensor(&pattern(LEN, r.rank));
        let mut mapped = other.alloc::<i32>(LEN).unwrap();
        let mut pooled = r.stream.alloc_zeros::<i32>(LEN).unwrap();
        let graph = capture(&r.stream, || {
            buffer.all_reduce(plain, &mut mapped, ReduceOp::Sum, r.call()).unwrap();
            buffer.all_reduce(&mapped, &mut pooled, ReduceOp::Min, r.call()).unwrap();
            buffer.all_reduce(&pooled, plain, ReduceOp::Max, r.call()).unwrap();
        });
        r.host_sync();
        graph.launch().unwrap();
        assert!(r.read::<i32>(&buffer, plain, LEN) == sum_of_patterns(LEN, 0..2));
        // The raw layer recognises the pool's memory too.
        buffer
            .all_reduce_in_place(&mut raw::<Cuda, i32>(&pooled, 0, LEN), ReduceOp::Max, r.call())
            .unwrap();
        assert!(r.read::<i32>(&buffer, &pooled, LEN) == sum_of_patterns(LEN, 0..2));
        r.host_sync();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn capture_needs_the_opt_in() {
    job::<Cuda, _>(1, |r| {
        let allowed = build(r, Transport::Auto);
        let buffer = r.build(r.builder().pipeline(Pipeline::new(64, 1)));
        let tensor = r.tensor(&[0u8; 4]);
        capture(&r.stream, || {
            assert_kind!(buffer.pp_send(tensor, 0, r.call()), CaptureNotAllowed);
            assert_kind!(allowed.synchronize(r.call()), InvalidArgument { .. });
            allowed.barrier(r.call()).unwrap();
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn replays_that_overlap_on_a_channel_are_refused() {
    for collective in [true, false] {
        job::<Cuda, _>(2, |r| {
            let (buffer, tensor) = (build(r, Transport::Auto), r.tensor(&[0i32; 4]));
            // Rank 1 never calls, so the first replay is still there when the second comes.
            if r.rank == 0 {
                let graphs = [&r.stream, &r.other_stream].map(|stream| {
                    capture(stream, || match collective {
                        true => buffer.all_reduce_in_place(tensor, ReduceOp::Sum, stream).unwrap(),
                        false => buffer.pp_recv(tensor, 1, stream).unwrap(),
                    })
                });
                graphs.iter().for_each(|graph| graph.launch().unwrap());
                assert_kind!(buffer.synchronize(&r.other_stream), ConcurrentUse { .. });
                assert_kind!(buffer.synchronize(&r.stream), ConcurrentUse { .. });
            }
            r.host_sync();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_timeout_and_the_slots_can_change_after_capture() {
    job::<Cuda, _>(2, |r| {
        let (buffer, peer) = (build(r, Transport::Auto), r.next());
        let (sent, received) = (r.tensor(&pattern(5000, r.rank)), r.tensor(&[0i32; 5000]));
        let graph =
            capture(&r.stream, || buffer.send_recv(sent, peer, received, peer, r.call()).unwrap());
        buffer.pp_set_config(20_000, 7).unwrap();
        (0..10).for_each(|_| graph.launch().unwrap());
        assert_eq!(r.read::<i32>(&buffer, received, 5000), pattern(5000, peer));
        buffer.pp_set_config(19_999, 7).unwrap();
        r.host_sync();
        graph.launch().unwrap();
        assert_kind!(buffer.synchronize(r.call()), TooLarge { bytes: 20_000, limit: 19_999, .. });
        r.host_sync();
    });
    job::<Cuda, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        if r.rank == 0 {
            buffer.set_timeout(Duration::MAX);
            let graph = capture(&r.stream, || buffer.barrier(r.call()).unwrap());
            buffer.set_timeout(Duration::from_millis(200));
            graph.launch().unwrap();
            assert_kind!(buffer.synchronize(r.call()), Timeout { peer: 1, .. });
        }
        r.host_sync();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_default_streams_work() {
    for handle in [0usize, 2] {
        job::<Cuda, _>(2, |r| {
            let (buffer, tensor) = (build(r, Transport::Auto), r.tensor(&[3i32]));
            // SAFETY: both are streams of every context, and the tensor is used on no other.
            let default = unsafe { Call::on_raw(handle as *mut _) };
            let call = if r.rank == 0 { default } else { r.call() };
            buffer.all_reduce_in_place(tensor, ReduceOp::Sum, call).unwrap();
            buffer.synchronize(call).unwrap();
            assert_eq!(r.read::<i32>(&buffer, tensor, 1), [6]);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn host_memory_is_the_wrong_device() {
    job::<Cuda, _>(1, |r| {
        let (buffer, mut values) = (build(r, Transport::Auto), [0u8; 16]);
        // SAFETY: the call refuses the address before it uses it.
        let tensor = unsafe { RawTensor::new(values.as_mut_ptr().cast(), 16, DType::U8) };
        assert_eq!(
            assert_kind!(buffer.pp_send(&tensor, 0, r.call()), WrongDevice { .. }).rank(),
            Some(0)
        );
        assert_eq!(buffer.barrier_blocking(r.call()), Ok(()));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memset_and_memcpy_reach_a_peers_copy() {
    job::<Cuda, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let tensor = buffer.alloc::<u8>(64).unwrap();
        let (theirs, mut read) = (tensor.peer_ptr(r.next()).unwrap() as u64, [0u8; 64]);
        // SAFETY: in bounds, and the ranks take turns.
        unsafe { result::memset_d8_sync(theirs, 10 + r.rank as u8, 64) }.unwrap();
        r.backend.context().synchronize().unwrap();
        r.host_sync();
        // SAFETY: as above.
        unsafe { result::memcpy_dtoh_sync(&mut read, theirs) }.unwrap();
        assert_eq!(read, [10 + r.rank as u8; 64]);
        assert_eq!(r.read::<u8>(&buffer, &tensor, 64), [10 + r.next() as u8; 64]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_drop_ends_its_own_waits_and_does_not_wait_for_another_buffers() {
    job::<Cuda, _>(2, |r| {
        let [a, b] = [(); 2].map(|()| build(r, Transport::Auto));
        if r.rank == 0 {
            let tensors = [(); 2].map(|()| r.tensor(&[0u8; 4]));
            for ((buffer, stream), tensor) in
                [(&a, &r.stream), (&b, &r.other_stream)].into_iter().zip(tensors)
            {
                buffer.pp_recv(tensor, 1, Call::on(stream).no_deadline()).unwrap();
            }
            let start = Instant::now();
            drop(a);
            assert_eq!(b.status(), Ok(()));
            drop(b);
            // Far above the true time, and far below a hang.
            assert!(start.elapsed() < Duration::from_secs(10));
            r.backend.context().synchronize().unwrap();
        }
        r.host_sync();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn destroy_gives_the_memory_back() {
    job::<Cuda, _>(2, |r| {
        let free = || {
            r.host_sync();
            let (free, _) = result::mem_get_info().unwrap();
            r.host_sync();
            free
        };
        build(r, Transport::Auto).destroy().unwrap();
        // What the driver takes for itself, above all for the kernels, is the same at any size.
        let [small, large] = [0, 1 << 30].map(|heap| {
            let before = free();
            let buffer = r.build(r.builder().heap(heap));
            let (taken, hinted) = (before - free(), 2 * buffer.footprint().device_bytes);
            buffer.destroy().unwrap();
            assert!(free() + (16 << 20) >= before);
            taken.checked_sub(hinted).expect("the hint is too high")
        });
        assert!(small.abs_diff(large) <= 4 << 20 && large <= 16 << 20, "{small} and {large} more");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_trace_shows_the_replays_of_a_graph_that_was_captured_before_it() {
    job::<Cuda, _>(2, |r| {
        let (buffer, peer) = (build(r, Transport::Auto), r.next());
        let (sent, received) = (r.tensor(&[1i32; 50_000]), r.tensor(&[0i32; 50_000]));
        let graph = capture(&r.stream, || {
            buffer.all_reduce_in_place(sent, ReduceOp::Max, r.call()).unwrap();
            buffer.send_recv(sent, peer, received, peer, r.call()).unwrap();
        });
        let profiler = Profiler::new().cupti(false);
        let trace = record(r, &buffer, &profiler, || (0..5).for_each(|_| graph.launch().unwrap()));
        let ops = slices(&trace, "ebuf_op");
        assert_eq!(
            (slices(&trace, "cpu_op").len(), slices(&trace, "kernel").len(), ops.len()),
            (0, 10, 15)
        );
        assert!(
            ops.iter().all(|op| op["args"]["In graph"] == true && op["args"]["Finished"] == true)
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn with_cupti_a_trace_shows_the_embedders_kernels_on_our_clock() {
    const PTX: &std::ffi::CStr =
        c".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry _Z5layerv() { ret; }";
    job::<Cuda, _>(1, |r| {
        let buffer = build(r, Transport::Auto);
        // SAFETY: the text is a module with this kernel.
        let kernel = unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast()).unwrap();
            result::module::get_function(module, c"_Z5layerv".into()).unwrap()
        };
        let trace = record(r, &buffer, &Profiler::new(), || {
            buffer.barrier_blocking(r.call()).unwrap();
            pause(1);
            // SAFETY: the kernel takes no arguments.
            unsafe {
                result::launch_kernel(
                    kernel,
                    (3, 1, 1),
                    (32, 1, 1),
                    0,
                    r.stream.cu_stream(),
                    &mut [],
                )
            }
            .unwrap();
            r.stream.synchronize().unwrap();
            pause(1);
            buffer.barrier(r.call()).unwrap();
        });
        if let Some(why) =
            trace["elasticBuffer"]["notes"][0].as_str().filter(|why| why.contains("library path"))
        {
            // Bypasses the test runner's capture, so that the line is seen.
            return writeln!(std::io::stderr(), "SKIPPED: {why}").unwrap();
        }
        let kernels = slices(&trace, "kernel");
        assert!(
            kernels.iter().map(|kernel| &kernel["name"]).eq([
                "ebuf_barrier",
                "layer()",
                "ebuf_barrier"
            ]
            .iter()),
            "{kernels:?}"
        );
        assert_eq!(
            (&kernels[1]["args"]["grid"][0], &kernels[1]["tid"]),
            (&3.into(), &kernels[0]["tid"])
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn collectives_that_await_their_turn_leave_the_sms_to_the_one_ahead() {
    const LEN: usize = 4 << 20;
    job::<Cuda, _>(1, |r| {
        let buffer = build(r, Transport::Auto);
        let streams = [(); 3].map(|()| r.backend.context().new_stream().unwrap());
        let [first, token] = [LEN, 1].map(|len| r.tensor(&pattern(len, 0)));
        let later = [1, 2].map(|salt| r.tensor(&pattern(LEN, salt)));
        // The first collective is stuck behind a receive while two that could fill the GPU are
        // launched.
        buffer.pp_recv(token, 0, r.call()).unwrap();
        buffer.all_reduce_in_place(first, ReduceOp::Sum, r.call()).unwrap();
        for (tensor, stream) in later.into_iter().zip(&streams) {
            buffer
                .all_reduce_in_place(tensor, ReduceOp::Sum, Call::on(stream).num_sms(10_000))
                .unwrap();
        }
        pause(20);
        buffer.pp_send(&first.slice(0..1), 0, &streams[2]).unwrap();
        let deadline = Instant::now() + Duration::from_secs(10);
        while buffer.completed(Channel::Collectives) != Ok(3) && Instant::now() < deadline {
            pause(1);
        }
        assert_eq!((buffer.completed(Channel::Collectives), buffer.status()), (Ok(3), Ok(())));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn two_instances_of_a_large_fused_call_are_exact_or_refused() {
    const LEN: usize = 60_000;
    for _ in 0..10 {
        job::<Cuda, _>(1, |r| {
            let buffer = build(r, Transport::Auto);
            let (sent, received) = (r.tensor(&pattern(LEN, 1)), r.tensor(&vec![0i32; LEN]));
            let graph =
                capture(&r.stream, || buffer.send_recv(sent, 0, received, 0, r.call()).unwrap());
            // One message ahead, so that both directions are ready in the first round.
            buffer.pp_send(sent, 0, r.call()).unwrap();
            buffer.synchronize(r.call()).unwrap();
            let mut second_instance = std::ptr::null_mut();
            // SAFETY: the graph outlives its second instance, and both write the same values.
            unsafe {
                sys::cuGraphInstantiateWithFlags(&mut second_instance, graph.cu_graph(), 0)
                    .result()
                    .unwrap();
                graph.launch().unwrap();
                sys::cuGraphLaunch(second_instance, r.other_stream.cu_stream()).result().unwrap();
                r.backend.context().synchronize().unwrap();
                sys::cuGraphExecDestroy(second_instance).result().unwrap();
            }
            match buffer.status() {
                Ok(()) => assert!(
                    r.read::<i32>(&buffer, received, LEN) == pattern(LEN, 1)
                        && buffer.completed(Channel::SendTo(0)) == Ok(3)
                ),
                failed => drop(assert_kind!(failed, ConcurrentUse { .. })),
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn moe_graphs_of_several_shapes_replay_in_any_order() {
    job::<Cuda, _>(3, |r| {
        let buffer = build(r, Transport::Auto);
        let shapes = [1, 2, 8].into_iter().flat_map(|tokens| [(tokens, 512), (tokens, 7168)]);
        let layers = shapes.map(|(tokens, hidden)| {
            let mut layer = Layer::new(r, &buffer, &ids(tokens, 4, 16, r.rank), (16, 4, hidden));
            (capture(&r.stream, || layer.run(r, &buffer).unwrap()), layer)
        });
        let mut layers: Vec<_> = layers.collect();
        r.host_sync();
        // Ranks must agree on the hidden size, but not on the tokens.
        for (hidden, tokens) in ids(60, 1, 2, 7).into_iter().zip(ids(60, 1, 3, r.rank)) {
            let (graph, layer) = &mut layers[(2 * tokens + hidden) as usize];
            buffer.copy_from_host(&vec![-1f32; layer.expected.len()], layer.y, r.call()).unwrap();
            graph.launch().unwrap();
            assert!(layer.result(r, &buffer) == layer.expected);
        }
        r.host_sync();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_placement_can_be_replaced_between_replays() {
    use elastic_buffer::moe::{DispatchIn, DispatchOut};
    job::<Cuda, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let layer = Layer::new(r, &buffer, &[0, 0, 1], (4, 1, 8));
        let (physical_experts, counts) = (r.tensor(&[0i32; 4]), r.tensor(&[0i32; 2]));
        let graph = capture(&r.stream, || {
            let input = DispatchIn::new(layer.x, 8).ids(layer.ids).placement(physical_experts);
            buffer
                .dispatch(
                    &layer.routing,
                    layer.handle,
                    input,
                    DispatchOut::new(layer.rows, 8).counts(counts),
                    r.call(),
                )
                .unwrap();
        });
        r.host_sync();
        for (placement, expected) in
            [([0, 1, 2, 3], [[4, 2], [0, 0]]), ([3, 0, 1, 2], [[2, 0], [0, 4]])]
        {
            buffer.copy_from_host(&placement, physical_experts, r.call()).unwrap();
            graph.launch().unwrap();
            assert_eq!(r.read::<i32>(&buffer, counts, 2), expected[r.rank]);
        }
        r.host_sync();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_other_collectives_replay_across_a_suspension() {
    for (transport, len) in
        [(Transport::Auto, 64), (Transport::Auto, 1 << 16), (Transport::Proxy, 4096)]
    {
        job::<Cuda, _>(2, |r| {
            let buffer = build(r, transport);
            let mut whole = buffer.alloc::<i32>(2 * len).unwrap();
            let [input, shard, swapped, received] =
                [len, len, 2 * len, len].map(|len| r.tensor(&vec![0i32; len]));
            let [ones, residual, normed] = [(); 3].map(|()| r.tensor(&[1f32; 64]));
            let graph = capture(&r.stream, || {
                buffer.all_gather(input, &mut whole, Along::flat(), r.call()).unwrap();
                buffer
                    .reduce_scatter(&whole, shard, ReduceOp::Sum, Along::flat(), r.call())
                    .unwrap();
                buffer.all_to_all_uneven(&whole, &[len; 2], swapped, &[len; 2], r.call()).unwrap();
                buffer.broadcast(shard, 1, r.call()).unwrap();
                buffer.send_recv(input, r.next(), received, r.next(), r.call()).unwrap();
                buffer
                    .all_reduce_rms_norm(ones, normed, RmsNorm::new(residual, ones, 0.0), r.call())
                    .unwrap();
            });
            r.host_sync();
            for replay in 0..4 {
                let ours = pattern(len, 2 * replay + r.rank);
                buffer.copy_from_host(&ours, input, r.call()).unwrap();
                graph.launch().unwrap();
                assert!(
                    r.read::<i32>(&buffer, shard, len) == sum_of_patterns(len, [2 * replay + 1; 2])
                );
                assert!(r.read::<i32>(&buffer, swapped, 2 * len) == ours.repeat(2));
                assert!(
                    r.read::<i32>(&buffer, received, len) == pattern(len, 2 * replay + r.next())
                );
                assert_eq!(r.read::<f32>(&buffer, residual, 64), [3.0 + 2.0 * replay as f32; 64]);
                assert!(r.read::<f32>(&buffer, normed, 64).iter().all(|x| (x - 1.0).abs() < 1e-6));
                buffer.suspend(r.call()).and_then(|()| buffer.resume()).unwrap();
            }
            // A replay on a suspended buffer touches nothing, and is reported.
            buffer.suspend(r.call()).unwrap();
            graph.launch().unwrap();
            assert_kind!(buffer.synchronize(r.call()), Suspended);
            assert_kind!(buffer.resume(), InvalidArgument { .. });
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn suspend_gives_the_memory_to_the_driver() {
    job::<Cuda, _>(2, |r| {
        let builder = r.builder().pipeline(Pipeline::new(64 << 20, 2)).collectives(16 << 20);
        let buffer = r.build(builder.heap(128 << 20));
        let _tensor = buffer.alloc::<u8>(1).unwrap();
        let free = || {
            r.host_sync();
            (result::mem_get_info().unwrap().0, r.host_sync()).0
        };
        let (before, whole) = (free(), buffer.footprint().device_bytes);
        buffer.suspend(r.call()).unwrap();
        let (gained, kept) = (free() - before, buffer.footprint().device_bytes);
        let ranks_on_device = buffer
            .ranks()
            .into_values()
            .filter(|rank| rank.device_uuid == buffer.ranks()[&r.rank].device_uuid);
        // The state and the signal pads, and a 32nd of the heap.
        assert!(
            kept == (2 + 2 + 4) << 20 && gained >= ranks_on_device.count() * (whole - kept),
            "{gained} of {whole}"
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_dictionary_takes_and_gives_cudarc_slices() {
    job::<Cuda, _>(1, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(1024, 4)));
        let slice = r.stream.clone_htod(&[1f32, 2.0, 3.0]).unwrap();
        let sent = dict::Dict::from_iter([("x", dict::Array::device(slice, &[3]).unwrap())]);
        let sending = buffer.isend_dict(sent, 0, &r.stream).unwrap();
        for mut dict in [buffer.recv_dict(0, &r.stream).unwrap(), sending.into_dict().unwrap()] {
            let Some(dict::Value::Array(array)) = dict.remove("x") else { panic!() };
            let array = array
                .clone()
                .into_cuda_slice::<f32>()
                .map(drop)
                .map_or(array, |()| panic!("it is shared"));
            let array = array.into_cuda_slice::<i32>().unwrap_err();
            let slice = array.into_cuda_slice::<f32>().unwrap();
            assert_eq!(r.other_stream.clone_dtoh(&slice).unwrap(), [1.0, 2.0, 3.0]);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_slice_and_its_stream_must_be_of_one_context_object() {
    job::<Cuda, _>(1, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(1024, 4)));
        let theirs = Cuda::new(0).unwrap().context().new_stream().unwrap();
        let mut slice = theirs.clone_htod(&[1f32, 2.0]).unwrap();
        assert_kind!(buffer.pp_send(&slice, 0, &r.stream), InvalidArgument { .. });
        assert_kind!(buffer.pp_recv(&mut slice, 0, &r.stream), InvalidArgument { .. });
        // The buffer's own object plays no part.
        buffer.pp_send(&slice, 0, &theirs).unwrap();
        buffer.synchronize(&theirs).unwrap();
        let got = r.tensor(&[0f32; 2]);
        buffer.pp_recv(got, 0, &r.stream).unwrap();
        assert_eq!(r.read::<f32>(&buffer, got, 2), [1.0, 2.0]);
    });
}
