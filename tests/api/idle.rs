//! Ranks that wait in a collective call for longer than the timeout.

use std::time::Duration;

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(collectives_without_a_deadline_outwait_the_timeout, an_abort_ends_an_idle_wait);

const TIMEOUT: Duration = Duration::from_millis(100);

fn collectives_without_a_deadline_outwait_the_timeout<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().collectives(1 << 20).transport(transport));
            let [small, large] = [8, 1 << 20].map(|len| r.tensor(&pattern(len, r.rank)));
            let word = r.tensor(&[r.rank as i32]);
            // Rank 0 is the one that comes late.
            let when_idle = |call: &mut dyn FnMut(Call<'_, B>) -> Result<()>| {
                r.host_sync();
                buffer.set_timeout(if r.rank == 0 { Duration::from_secs(20) } else { TIMEOUT });
                if r.rank == 0 {
                    std::thread::sleep(3 * TIMEOUT);
                }
                r.finish(&buffer, call(r.call().no_deadline())).unwrap();
            };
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
