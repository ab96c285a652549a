//! Receives that wait in their stream, with no kernel running.

use std::time::Duration;

use elastic_buffer::*;

use crate::harness::*;

const ROUTES: [Transport; 3] = [Transport::Auto, Transport::Proxy, Transport::Tcp];

fn build(r: &Rank<Cuda>, transport: Transport) -> ElasticBuffer<Cuda> {
    let pipeline = Pipeline::new(1 << 20, 16).named_slots(2);
    r.build_for_graphs(r.builder().pipeline(pipeline).transport(transport))
}

fn await_parking(buffer: &ElasticBuffer<Cuda>) {
    eventually(|| (buffer.parked_receives().unwrap().0 == 1).then_some(()));
}

/// Makes rank 1 wait long for one message, after which its receives park.
fn wait_long(r: &Rank<Cuda>, buffer: &ElasticBuffer<Cuda>) {
    let word = r.tensor(&[0i32]);
    if r.rank == 1 {
        buffer.pp_recv(word, 0, r.call()).unwrap();
        eventually(|| (buffer.counters().wait_seconds[0] > 0.0).then_some(()));
    }
    r.host_sync();
    if r.rank == 0 {
        buffer.pp_send(word, 1, r.call()).unwrap();
    }
    buffer.synchronize(r.call()).unwrap();
    assert_eq!(buffer.parked_receives().unwrap(), (0, r.rank));
}

#[test]
#[ignore = "needs a GPU"]
fn a_message_wakes_a_parked_receive_eagerly_and_in_a_graph() {
    for (transport, len) in ROUTES.into_iter().flat_map(|it| [(it, 3), (it, 200_000)]) {
        job::<Cuda, _>(2, |r| {
            let (buffer, into) = (build(r, transport), r.tensor(&vec![0i32; len]));
            let messages = [0, 1, 2, 3].map(|salt| r.tensor(&pattern(len, salt)));
            wait_long(r, &buffer);
            let mut receive = || buffer.pp_recv(into, 1 - r.rank, r.call()).unwrap();
            let (graph, into) = (Cuda::capture(&r.stream, &mut receive), into);
            for (salt, message) in messages.into_iter().enumerate() {
                r.host_sync();
                if r.rank == 1 {
                    if salt % 2 == 0 {
                        graph()
                    } else {
                        buffer.pp_recv(into, 0, r.call()).unwrap()
                    }
                    await_parking(&buffer);
                }
                r.host_sync();
                match r.rank {
                    0 => r.finish(&buffer, buffer.pp_send(message, 1, r.call())).unwrap(),
                    _ => assert!(r.read::<i32>(&buffer, into, len) == pattern(len, salt)),
                }
            }
            r.host_sync();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn no_wake_is_lost_whenever_the_message_comes() {
    for transport in ROUTES {
        job::<Cuda, _>(2, |r| {
            let (buffer, word) = (build(r, transport), r.tensor(&[r.rank as i32 + 7]));
            for round in 0..600 {
                if round % 2 == r.rank {
                    let start = std::time::Instant::now();
                    while start.elapsed() < Duration::from_nanos(100 * round as u64) {}
                    buffer.pp_send(word, 1 - r.rank, r.call()).unwrap();
                } else {
                    buffer.pp_recv(word, 1 - r.rank, r.call().no_deadline()).unwrap();
                    buffer.synchronize(r.call()).unwrap();
                }
            }
            assert_eq!(r.read::<i32>(&buffer, word, 1), [7]);
            r.host_sync();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_commit_wakes_the_wait_for_a_named_slot() {
    for transport in ROUTES {
        job::<Cuda, _>(2, |r| {
            let buffer = build(r, transport);
            if r.rank == 1 {
                let slot = buffer.pp_wait::<i32>(1, 5, 0, r.call().no_deadline()).unwrap();
                await_parking(&buffer);
                r.host_sync();
                assert_eq!(r.read::<i32>(&buffer, &slot, 5), pattern(5, 0));
            } else {
                r.host_sync();
                let mut slot = buffer.pp_acquire::<i32>(1, 5, 1, r.call()).unwrap();
                buffer.copy_from_host(&pattern(5, 0), &mut slot, r.call()).unwrap();
                r.finish(&buffer, slot.commit(r.call())).unwrap();
            }
            r.host_sync();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn receives_stop_parking_once_their_messages_are_ready() {
    job::<Cuda, _>(2, |r| {
        let (buffer, word) = (build(r, Transport::Auto), r.tensor(&[0i32]));
        wait_long(r, &buffer);
        if r.rank == 0 {
            (0..16).for_each(|_| r.finish(&buffer, buffer.pp_send(word, 1, r.call())).unwrap());
        }
        r.host_sync();
        if r.rank == 1 {
            (0..16).for_each(|_| r.finish(&buffer, buffer.pp_recv(word, 0, r.call())).unwrap());
            assert_eq!(buffer.parked_receives().unwrap(), (0, 0));
        }
        r.host_sync();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_timeout_an_abort_and_a_goodbye_end_a_parked_receive() {
    for end in ["timeout", "abort", "goodbye"] {
        job::<Cuda, _>(2, |r| {
            let (buffer, into) = (build(r, Transport::Auto), r.tensor(&[0i32; 4]));
            wait_long(r, &buffer);
            if r.rank == 0 {
                r.host_sync();
                match end {
                    "abort" => buffer.abort(),
                    "goodbye" => drop(buffer),
                    _ => {}
                }
                return r.host_sync();
            }
            buffer.pp_recv(into, 0, r.call()).unwrap();
            await_parking(&buffer);
            if end == "timeout" {
                // The wait shows although no kernel reports it.
                let before = buffer.counters().wait_seconds[0];
                eventually(|| (buffer.counters().wait_seconds[0] > before + 0.1).then_some(()));
                buffer.set_timeout(Duration::from_millis(100));
            }
            r.host_sync();
            let outcome = buffer.synchronize(r.call());
            match end {
                "abort" => assert_kind!(outcome, Aborted),
                "goodbye" => assert_kind!(outcome, PeerLeft { peer: 0, .. }),
                _ => assert_kind!(outcome, Timeout { peer: 0, sequence: 1, .. }),
            };
            assert_eq!(r.peek::<i32>(&buffer, into, 4), [-1; 4]);
            r.host_sync();
        });
    }
}
