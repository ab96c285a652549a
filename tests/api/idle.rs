//! Ranks that wait in a collective call for longer than the timeout.

use std::time::Duration;

use elastic_buffer::moe::*;
use elastic_buffer::*;

use crate::harness::*;
use crate::moe::{HIDDEN, Layer, MAX_TOKENS, build, ids};

on_both_back_ends!(
    collectives_without_a_deadline_outwait_the_timeout,
    dispatch_and_combine_without_a_deadline_outwait_the_timeout,
    an_abort_ends_an_idle_wait,
);

const TIMEOUT: Duration = Duration::from_millis(100);

/// Makes a call to which rank 0 comes later than the others' timeout.
fn when_idle<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    call: &mut dyn FnMut(Call<'_, B>) -> Result<()>,
) {
    r.host_sync();
    buffer.set_timeout(if r.rank == 0 { Duration::from_secs(20) } else { TIMEOUT });
    if r.rank == 0 {
        std::thread::sleep(3 * TIMEOUT);
    }
    r.finish(buffer, call(r.call().no_deadline())).unwrap();
}

fn collectives_without_a_deadline_outwait_the_timeout<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().collectives(1 << 20).transport(transport));
            let [small, large] = [8, 1 << 20].map(|len| r.tensor(&pattern(len, r.rank)));
            let word = r.tensor(&[r.rank as i32]);
            let when_idle =
                |call: &mut dyn FnMut(Call<'_, B>) -> Result<()>| when_idle(r, &buffer, call);
            when_idle(&mut |call| buffer.barrier(call));
            when_idle(&mut |call| buffer.broadcast(word, 0, call));
            when_idle(&mut |call| buffer.all_reduce_in_place(small, ReduceOp::Sum, call));
            when_idle(&mut |call| buffer.all_reduce_in_place(large, ReduceOp::Sum, call));
            when_idle(&mut |call| {
                buffer.broadcast_object(Some(&7), 0, call).map(|it| assert_eq!(it, 7))
            });
            assert_eq!(r.read::<i32>(&buffer, word, 1), [0]);
            assert!(r.read::<i32>(&buffer, small, 8) == sum_of_patterns(8, 0..3));
            assert!(r.read::<i32>(&buffer, large, 1 << 20) == sum_of_patterns(1 << 20, 0..3));
            r.host_sync();
        });
    }
}

fn dispatch_and_combine_without_a_deadline_outwait_the_timeout<B: Target>() {
    // A small batch has kernels of its own.
    for (transport, tokens) in TRANSPORTS.into_iter().flat_map(|it| [(it, 4), (it, MAX_TOKENS)]) {
        job::<B, _>(2, |r| {
            let buffer = build(r, transport);
            let layer = Layer::new(r, &buffer, &ids(tokens, 8, 8, r.rank), (8, 8, HIDDEN));
            when_idle(r, &buffer, &mut |call| {
                let input = DispatchIn::new(layer.x, HIDDEN).ids(layer.ids).weights(layer.weights);
                let output = DispatchOut::new(layer.rows, HIDDEN).weights(layer.row_weights);
                buffer.dispatch(&layer.routing, layer.handle, input, output, call)
            });
            when_idle(r, &buffer, &mut |call| {
                let input = CombineIn::new(layer.rows, HIDDEN).weights(layer.row_weights);
                let output = CombineOut::new(layer.y, HIDDEN);
                buffer.combine(&layer.routing, layer.handle, input, output, call)
            });
            assert!(layer.result(r, &buffer) == layer.expected);
            r.host_sync();
        });
    }
}

fn an_abort_ends_an_idle_wait<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 16).timeout(TIMEOUT));
        if r.rank == 0 {
            std::thread::sleep(3 * TIMEOUT);
            buffer.abort();
        } else {
            assert_kind!(buffer.broadcast_object::<i32>(None, 0, r.call().no_deadline()), Aborted);
        }
        r.host_sync();
    });
}
