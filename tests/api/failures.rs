//! What a rank is told when a call fails, and how soon.

use std::time::{Duration, Instant};

use elastic_buffer::*;

use crate::harness::*;
use crate::recovery::drop_and_recover;
use crate::workload::Topology;

on_both_back_ends!(
    a_peer_that_never_calls_is_named,
    a_late_peer_is_waited_for_once_the_limit_is_raised,
    an_idle_receive_outlasts_the_timeout,
    abort_ends_the_waits_of_two_buffers,
    host_calls_time_out_too,
    a_callers_refusal_ends_the_epoch_once,
    a_timeout_follows_the_chain_of_waits,
    the_history_tells_which_calls_finished,
);

const LIMIT: Duration = Duration::from_millis(200);

fn build<B: Target>(r: &Rank<B>, transport: Transport, timeout: Duration) -> ElasticBuffer<B> {
    let builder =
        r.builder().pipeline(Pipeline::new(1 << 16, 1)).collectives(1 << 16).heap(1 << 20);
    r.build(builder.transport(transport).timeout(timeout))
}

fn a_peer_that_never_calls_is_named<B: Target>() {
    type Attempt<B> = fn(&Rank<B>, &ElasticBuffer<B>) -> Result<()>;
    // After one barrier, so the next collective is number 1.
    let cases: [(Operation, u64, Attempt<B>); 5] = [
        (Operation::Barrier, 1, |r, b| b.barrier(r.call())),
        (Operation::AllReduce, 1, |r, b| {
            b.all_reduce_in_place(r.tensor(&[0f32; 4]), ReduceOp::Sum, r.call())
        }),
        (Operation::AllReduce, 1, |r, b| {
            b.all_reduce_in_place(r.tensor(&[0f32; 99_999]), ReduceOp::Sum, r.call())
        }),
        (Operation::Recv, 0, |r, b| b.pp_recv(r.tensor(&[0f32; 9999]), 1, r.call())),
        (Operation::Send, 1, |r, b| {
            (0..2).try_for_each(|_| b.pp_send(r.tensor(&[0f32; 4]), 1, r.call()))
        }),
    ];
    for (transport, (op, number, attempt)) in
        TRANSPORTS.into_iter().flat_map(|t| cases.map(|case| (t, case)))
    {
        job::<B, _>(3, |r| {
            let buffer = build(r, transport, Duration::from_secs(20));
            buffer.barrier_blocking(r.call()).unwrap();
            r.host_sync();
            buffer.set_timeout(LIMIT);
            if r.rank != 1 {
                assert_kind!(
                    r.finish(&buffer, attempt(r, &buffer)),
                    Timeout { operation, sequence, peer: 1, .. } if (*operation, *sequence) == (op, number)
                );
            }
            while buffer.status().is_ok() {
                pause(1); // the absent rank hears of it too
            }
            assert_kind!(buffer.status(), Timeout { peer: 1, .. });
            r.host_sync();
            drop(buffer);
            r.host_sync();
            // The device is still good.
            build(r, transport, Duration::from_secs(20)).barrier_blocking(r.call()).unwrap();
        });
    }
}

fn a_late_peer_is_waited_for_once_the_limit_is_raised<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto, LIMIT);
        buffer.set_timeout(Duration::from_secs(60));
        pause(500 * r.rank as u64);
        assert_eq!(buffer.barrier_blocking(r.call()), Ok(()));
    });
}

fn an_idle_receive_outlasts_the_timeout<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto, LIMIT);
        let tensor = r.tensor(&[r.rank as i32]);
        if r.rank == 1 {
            pause(500);
            buffer.pp_send(tensor, 0, r.call()).unwrap();
        } else {
            buffer.pp_recv(tensor, 1, r.call().no_deadline()).unwrap();
        }
        assert_eq!(r.read::<i32>(&buffer, tensor, 1), [1]);
    });
}

fn abort_ends_the_waits_of_two_buffers<B: Target>() {
    for first in [0, 1] {
        job::<B, _>(2, |r| {
            let mut buffers = Vec::from([(); 2].map(|()| build(r, Transport::Auto, Duration::MAX)));
            if r.rank == 0 {
                let (tensor, start) = (r.tensor(&[0u8; 4]), Instant::now());
                std::thread::scope(|scope| {
                    let (a, b, one, other) =
                        (&buffers[0], &buffers[1], r.call(), B::call(&r.other_stream));
                    let waits = [
                        scope.spawn(move || a.barrier_blocking(one)),
                        scope.spawn(move || {
                            b.pp_recv(tensor, 1, other.no_deadline())
                                .and_then(|()| b.synchronize(other))
                        }),
                    ];
                    pause(50);
                    [a, b, a, b].into_iter().for_each(ElasticBuffer::abort);
                    waits.into_iter().for_each(|wait| {
                        assert_eq!(assert_kind!(wait.join().unwrap(), Aborted).rank(), Some(0))
                    });
                });
                drop(buffers.remove(first));
                assert_kind!(buffers.remove(0).destroy(), Aborted);
                // Far above the true time, and far below a hang.
                assert!(start.elapsed() < Duration::from_secs(10));
            }
            r.host_sync();
            for buffer in &buffers {
                assert_eq!(
                    assert_kind!(buffer.barrier_blocking(r.call()), Aborted).rank(),
                    Some(0)
                );
            }
        });
    }
}

fn host_calls_time_out_too<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto, LIMIT);
        if r.rank == 0 {
            assert_kind!(buffer.alloc::<u8>(1), Unresponsive { peer: 1, .. });
        }
        r.host_sync();
    });
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto, Duration::from_secs(20));
        let call = if r.rank == 0 {
            buffer.alloc::<u8>(1).map(drop)
        } else {
            buffer.pp_set_config(128, 1)
        };
        let message = assert_kind!(call, CallMismatch { .. }).to_string();
        assert!(message.contains("alloc") && message.contains("pp_set_config"), "{message}");
    });
}

fn a_callers_refusal_ends_the_epoch_once<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto, Duration::from_secs(20));
        if r.rank == 1 {
            buffer.refuse("not contiguous");
        }
        let error = assert_kind!(buffer.barrier_blocking(r.call()), InvalidArgument { .. });
        buffer.refuse("too late");
        assert_eq!(error.to_string(), "rank 1: not contiguous");
        assert_eq!(buffer.status(), Err(error));
        buffer.recover().unwrap();
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn a_timeout_follows_the_chain_of_waits<B: Target>() {
    job::<B, _>(4, |r| {
        let buffer = Topology::Mapped.init(r);
        buffer.barrier_blocking(r.call()).unwrap();
        let tensor = r.tensor(&[0]);
        r.host_sync();
        buffer.set_timeout(Duration::from_millis(if r.rank == 0 { 1500 } else { 3000 }));
        if r.rank < 3 {
            let error = r.finish(&buffer, buffer.pp_recv(tensor, r.next(), r.call()));
            let error = assert_kind!(error, Timeout { peer: 1, root: 3, .. }).to_string();
            let end = "rank 2 is waiting for rank 3 in pp_recv number 0; rank 3 is in no wait, after 1 collectives";
            assert!(error.ends_with(end), "{error}");
        }
        r.host_sync();
    });
}

fn the_history_tells_which_calls_finished<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        (0..300).try_for_each(|_| buffer.barrier(r.call())).unwrap();
        let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
        let history = buffer.history();
        let last =
            Vec::from_iter(history[253..].iter().map(|call| (call.name, call.epoch, call.state)));
        // The last barrier is the one that starts the new epoch.
        let states =
            [(0, CallState::Finished), (0, CallState::Unfinished), (1, CallState::Finished)];
        assert_eq!(last, states.map(|(epoch, state)| ("barrier", epoch, state)));
        assert!(
            history[254].to_string().ends_with("in epoch 0: barrier (collectives): Unfinished")
        );
    });
}
