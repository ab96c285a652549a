//! Step 3: an all-reduce that is captured once and replayed on new inputs.

use elastic_buffer::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use elastic_buffer::{
    Backend, Call, Cuda, ElasticBuffer, Group, Host, HostGraph, HostStream, ReduceOp, Symmetric,
};

use crate::Outcome;

/// Captures with `HostGraph`, which stands in for a CUDA graph in this project's tests. It needs
/// the feature `unstable`, and is not a supported interface.
pub fn run(group: &Group) -> Outcome {
    let stream = HostStream::new();
    let (buffer, mut x) = build(group, Host::new())?;

    let mut captured = Ok(());
    let graph = HostGraph::capture(|| {
        captured = buffer.all_reduce_in_place(&mut x, ReduceOp::Sum, &stream);
    });
    captured?;

    replay(&buffer, &mut x, Call::on(&stream), || {
        graph.launch();
        Ok(())
    })
}

pub fn run_on_gpu(group: &Group) -> Outcome {
    let cuda = Cuda::new(group.local_rank())?;
    // SAFETY: all work is on one stream, so none needs cudarc's events to order it.
    unsafe { cuda.context().disable_event_tracking() };
    let stream = cuda.context().new_stream()?;
    let (buffer, mut x) = build(group, cuda)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    buffer.all_reduce_in_place(&mut x, ReduceOp::Sum, &stream)?;
    // cudarc requires a flag, and this one does nothing to a graph without allocations.
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    replay(&buffer, &mut x, Call::on(&stream), || Ok(graph.launch()?))
}

/// Builds a buffer whose calls can be captured, and the tensor that the graph works on.
fn build<B: Backend>(group: &Group, backend: B) -> Outcome<(ElasticBuffer<B>, Symmetric<f32, B>)> {
    let builder = ElasticBuffer::builder(group).collectives(1 << 20).heap(1 << 20);
    // SAFETY: the buffer and `x` outlive the graph, and nothing else uses `x` during a replay.
    let buffer = unsafe { builder.allow_capture() }.build(backend)?;
    let x = buffer.alloc::<f32>(1)?;
    Ok((buffer, x))
}

/// Launches the graph on three inputs, and checks each sum.
fn replay<B: Backend>(
    buffer: &ElasticBuffer<B>,
    x: &mut Symmetric<f32, B>,
    stream: Call<'_, B>,
    launch_graph: impl Fn() -> Outcome,
) -> Outcome {
    let mut sum = [0f32];
    for input in [1f32, 2.0, 3.0] {
        buffer.copy_from_host(&[input], x, stream)?;
        launch_graph()?;
        buffer.copy_to_host(x, &mut sum, stream)?;
        buffer.status()?;
        assert_eq!(sum, [2.0 * input]);
        if buffer.rank() == 0 {
            println!("the replay on {input} gave {sum:?}");
        }
    }
    Ok(())
}
