//! On a GPU, no memory is freed under a kernel, and no graph outlives its tensors.

use cudarc::driver::sys::{self, CUstreamCaptureMode::*};
use elastic_buffer::dict::Dict;
use elastic_buffer::*;

use crate::harness::*;

const LEN: usize = 4096;

fn builder(r: &Rank<Cuda>) -> Builder<'_, Cuda> {
    r.builder().pipeline(Pipeline::new(4 * LEN, 4)).collectives(1 << 16).heap(1 << 20)
}

/// Ends the capture on the rank's stream, and gives the graph if it is valid.
fn end_capture(r: &Rank<Cuda>) -> Option<cudarc::driver::CudaGraph> {
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    r.stream.end_capture(flags).ok().flatten()
}

#[test]
#[ignore = "needs a GPU"]
fn a_slice_read_on_two_streams_is_freed_after_both() {
    for as_view in [false, true] {
        job::<Cuda, _>(1, |r| {
            let [buffer, blocker] = [(); 2].map(|()| r.build(builder(r)));
            let [alloc_stream, third] = [(); 2].map(|()| r.backend.context().new_stream().unwrap());
            let [token, release, into] = [1, 1, LEN].map(|len| r.tensor(&vec![0; len]));
            let (token, release) =
                (&mut raw::<Cuda, i32>(token, 0, 1), raw::<Cuda, i32>(release, 0, 1));
            let slice = alloc_stream.clone_htod(&pattern(LEN, 1)).unwrap();
            alloc_stream.synchronize().unwrap();

            // The first reader is held up, and the second is not.
            blocker.pp_recv(token, 0, r.call()).unwrap();
            match as_view {
                true => buffer.pp_send(&slice.as_view(), 0, r.call()).unwrap(),
                false => buffer.pp_send(&slice, 0, r.call()).unwrap(),
            }
            drop(r.other_stream.clone_dtod(&slice).unwrap());
            drop(slice);
            let _reused = alloc_stream.alloc_zeros::<i32>(LEN).unwrap();
            pause(50);
            blocker.pp_send(&release, 0, &third).unwrap();
            buffer.pp_recv(into, 0, r.call()).unwrap();
            assert!(r.read::<i32>(&buffer, into, LEN) == pattern(LEN, 1));
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_begun_during_a_call_gives_no_graph() {
    job::<Cuda, _>(1, |r| {
        let buffer = r.build(builder(r));
        let mut tensor = raw::<Cuda, i32>(r.tensor(&[0]), 0, 1);
        // A later receive is checked, and then waits on the host for this one.
        let mut earlier = buffer.irecv_dict(0, &r.other_stream).unwrap();
        std::thread::scope(|scope| {
            let (buffer, stream) = (&buffer, &r.stream);
            let later = scope.spawn(move || buffer.pp_recv(&mut tensor, 0, stream));
            pause(200);
            stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
            buffer.send_dict(&Dict::new(), 0, &r.other_stream).unwrap();
            earlier.wait().unwrap();
            assert_kind!(
                later.join().unwrap(),
                InvalidArgument { .. } | ErrorKind::CaptureNotAllowed
            );
        });
        assert!(end_capture(r).is_none());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_dropped_during_a_capture_does_not_spoil_it() {
    for transport in TRANSPORTS {
        job::<Cuda, _>(2, |r| {
            let old = r.build(builder(r).transport(transport));
            let buffer = r.build_for_graphs(builder(r));
            let mut symmetric = old.alloc::<i32>(LEN).unwrap();
            let tensor = r.tensor(&pattern(LEN, r.rank));
            old.all_reduce_in_place(&mut symmetric, ReduceOp::Max, r.call()).unwrap();
            old.broadcast_object(Some(&1), 0, r.call()).unwrap();
            old.synchronize(r.call()).unwrap();
            r.host_sync();
            // Rank 0's mode restricts every thread, so rank 1 can make its graph only after it.
            let mode = [CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED][r.rank];
            r.stream.begin_capture(mode).unwrap();
            r.host_sync();
            drop((old, symmetric));
            buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
            r.host_sync();
            let first = (r.rank == 0).then(|| end_capture(r));
            r.host_sync();
            let graph = first.unwrap_or_else(|| end_capture(r)).expect("the capture is spoilt");
            r.host_sync();
            graph.launch().unwrap();
            assert!(r.read::<i32>(&buffer, tensor, LEN) == sum_of_patterns(LEN, 0..2));
            r.host_sync();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_buffers_memory_stays_for_another_buffers_kernel() {
    job::<Cuda, _>(1, |r| {
        let [owner, buffer] = [(); 2].map(|()| r.build(builder(r)));
        let (mut borrowed, sent) = (owner.alloc::<i32>(LEN).unwrap(), r.tensor(&pattern(LEN, 1)));
        let sent = raw::<Cuda, i32>(sent, 0, LEN);
        buffer.pp_recv(&mut borrowed, 0, r.call()).unwrap();
        drop((borrowed, owner));
        buffer.pp_send(&sent, 0, &r.other_stream).unwrap();
        // A write to memory that is gone would end the context.
        assert_eq!(buffer.synchronize(r.call()), Ok(()));
    });
}
