//! Pipeline messages, through FIFOs and named slots.

use std::time::Duration;

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    rings_of_any_size_keep_their_order,
    a_send_does_not_wait_and_frees_its_source,
    a_sender_waits_at_max_inflight,
    send_recv_takes_whichever_half_is_ready,
    a_wrong_size_names_both_and_loses_nothing,
    a_receive_can_ask_for_the_true_length,
    declared_peers_each_have_their_own_queue,
    a_refused_call_changes_nothing,
    set_config_divides_the_same_bytes_anew,
    set_config_refuses_and_changes_nothing,
    named_slots_stay_in_place_and_are_independent,
    a_pending_receive_does_not_hold_up_other_channels,
    messages_outlive_their_sender,
    small_messages_of_any_length_and_alignment_are_exact,
    a_fused_call_mixes_a_small_and_a_large_message,
);

/// A message that one coop moves, and one that takes the whole budget.
const LENS: [usize; 2] = [100, 30_001];

fn ring<B: Target>(r: &Rank<B>, transport: Transport, max_inflight: usize) -> ElasticBuffer<B> {
    r.build(r.builder().pipeline(Pipeline::new(4 * LENS[1], max_inflight)).transport(transport))
}

fn each_route_and_size<B: Target>(
    num_ranks: usize,
    body: impl Fn(&Rank<B>, Transport, usize) + Sync,
) {
    for transport in TRANSPORTS {
        job::<B, _>(num_ranks, |r| {
            LENS.into_iter().for_each(|len| {
                body(r, transport, len);
                r.host_sync();
            })
        });
    }
}

fn send<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>, len: usize, salt: usize, to: usize) {
    buffer.pp_send(r.tensor(&pattern(len, salt)), to, r.call()).unwrap();
}

#[track_caller]
fn expect<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>, len: usize, salt: usize, from: usize) {
    let tensor = r.tensor(&vec![0i32; len]);
    buffer.pp_recv(tensor, from, r.call()).unwrap();
    assert!(
        r.read::<i32>(buffer, tensor, len) == pattern(len, salt),
        "message {salt} from rank {from}"
    );
}

/// Sends `max_inflight` messages to the next rank and receives as many from the previous, `laps`
/// times.
pub fn pass_round_the_ring<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    len: usize,
    max_inflight: usize,
    laps: usize,
) {
    for first in (0..laps).map(|lap| lap * max_inflight) {
        (first..first + max_inflight).for_each(|i| send(r, buffer, len, 64 * i + r.rank, r.next()));
        (first..first + max_inflight)
            .for_each(|i| expect(r, buffer, len, 64 * i + r.previous(), r.previous()));
    }
}

fn rings_of_any_size_keep_their_order<B: Target>() {
    for num_ranks in [1, 2, 5] {
        each_route_and_size::<B>(num_ranks, |r, transport, len| {
            pass_round_the_ring(r, &ring(r, transport, 3), len, 3, 4)
        });
    }
}

fn a_send_does_not_wait_and_frees_its_source<B: Target>() {
    each_route_and_size::<B>(2, |r, transport, len| {
        let buffer = ring(r, transport, 2);
        if r.rank == 0 {
            let source = r.tensor(&pattern(len, 1));
            buffer.pp_send(source, 1, r.call()).unwrap();
            buffer.copy_from_host(&pattern(len, 2), source, r.call()).unwrap();
            buffer.pp_send(source, 1, r.call()).unwrap();
            buffer.copy_from_host(&pattern(len, 3), source, r.call()).unwrap();
        }
        r.host_sync();
        if r.rank == 1 {
            [1, 2].into_iter().for_each(|salt| expect(r, &buffer, len, salt, 0));
        }
    });
}

fn a_sender_waits_at_max_inflight<B: Target>() {
    each_route_and_size::<B>(2, |r, transport, len| {
        let (buffer, peer) = (ring(r, transport, 2), r.next());
        let extra = r.tensor(&pattern(len, 4));
        (0..2).for_each(|i| send(r, &buffer, len, 2 * i + r.rank, peer));
        buffer.synchronize(r.call()).unwrap();
        std::thread::scope(|scope| {
            if r.rank == 0 {
                let (buffer, call) = (&buffer, B::call(&r.other_stream));
                scope.spawn(move || {
                    buffer.pp_send(extra, 1, call).and_then(|()| buffer.synchronize(call)).unwrap()
                });
                pause(50);
                assert_eq!(buffer.completed(Channel::SendTo(1)), Ok(2));
            }
            r.host_sync();
            (0..2).for_each(|i| expect(r, &buffer, len, 2 * i + peer, peer));
            if r.rank == 1 {
                expect(r, &buffer, len, 4, 0);
            }
        });
    });
}

fn send_recv_takes_whichever_half_is_ready<B: Target>() {
    each_route_and_size::<B>(2, |r, transport, len| {
        let (buffer, peer) = (ring(r, transport, 1), r.next());
        let exchange = |sent, received| {
            let into = r.tensor(&vec![0i32; len]);
            buffer
                .send_recv(r.tensor(&pattern(len, sent + r.rank)), peer, into, peer, r.call())
                .unwrap();
            assert!(r.read::<i32>(&buffer, into, len) == pattern(len, received + peer));
        };
        exchange(10, 10); // both must send first
        send(r, &buffer, len, 20 + r.rank, peer);
        exchange(30, 20); // both must receive first
        expect(r, &buffer, len, 30 + peer, peer);
    });
}

fn a_wrong_size_names_both_and_loses_nothing<B: Target>() {
    for (sent, asked) in [(3, 4), (4, 3), (0, 1), (1, 0), (30_000, 30_001), (30_001, 2)] {
        job::<B, _>(2, |r| {
            let buffer = ring(r, Transport::Auto, 2);
            if r.rank == 0 {
                send(r, &buffer, sent, 1, 1);
                send(r, &buffer, asked, 2, 1);
            } else {
                let (first, second) = (r.tensor(&vec![7i32; asked]), r.tensor(&vec![7i32; asked]));
                let calls =
                    buffer.pp_recv(first, 0, r.call()).and(buffer.pp_recv(second, 0, r.call()));
                assert_kind!(
                    r.finish(&buffer, calls),
                    SizeMismatch { peer: 0, sequence: 0, sent_bytes, asked_bytes, .. } if (*sent_bytes, *asked_bytes) == (4 * sent, 4 * asked)
                );
                assert!(
                    [first, second]
                        .iter()
                        .all(|tensor| r.peek::<i32>(&buffer, *tensor, asked) == vec![-1; asked])
                );
                buffer.pp_clear_error(0, r.call()).unwrap();
                expect(r, &buffer, sent, 1, 0);
                expect(r, &buffer, asked, 2, 0);
            }
            buffer.barrier_blocking(r.call()).unwrap();
        });
    }
}

fn a_receive_can_ask_for_the_true_length<B: Target>() {
    each_route_and_size::<B>(2, |r, transport, len| {
        let buffer = ring(r, transport, 4);
        [0, 3, len].into_iter().for_each(|sent| send(r, &buffer, sent, sent, r.next()));
        let bytes = r.tensor(&[99u64]);
        for sent in [0, 3] {
            let into = r.tensor(&vec![0i32; len - 1]);
            buffer.pp_recv_up_to(into, bytes, r.next(), r.call()).unwrap();
            assert_eq!(r.read::<u64>(&buffer, bytes, 1), [4 * sent as u64]);
            assert!(
                r.read::<i32>(&buffer, into, len - 1)
                    == [pattern(sent, sent), vec![0; len - 1 - sent]].concat()
            );
        }
        let call = buffer.pp_recv_up_to(r.tensor(&vec![0i32; len - 1]), bytes, r.next(), r.call());
        assert_kind!(r.finish(&buffer, call), SizeMismatch { sequence: 2, .. });
        assert_eq!(r.peek::<u64>(&buffer, bytes, 1), [0]);
        buffer.pp_clear_error(r.next(), r.call()).unwrap();
        // More room than a slot has is fine.
        buffer
            .pp_recv_up_to(r.tensor(&vec![0i32; 2 * LENS[1]]), bytes, r.next(), r.call())
            .unwrap();
        assert_eq!(r.read::<u64>(&buffer, bytes, 1), [4 * len as u64]);
    });
}

fn declared_peers_each_have_their_own_queue<B: Target>() {
    // Two stages of two tensor-parallel ranks, and a link across.
    let peers: [&[usize]; 4] = [&[2, 3], &[3], &[0], &[0, 1]];
    each_route_and_size::<B>(4, |r, transport, len| {
        let pipeline = Pipeline::new(4 * len, 1).peers(peers[r.rank].iter().copied());
        let buffer = r.build(r.builder().pipeline(pipeline).transport(transport));
        peers[r.rank].iter().for_each(|&to| send(r, &buffer, len, 4 * r.rank + to, to));
        peers[r.rank]
            .iter()
            .rev()
            .for_each(|&from| expect(r, &buffer, len, 4 * from + r.rank, from));
    });
}

fn a_refused_call_changes_nothing<B: Target>() {
    job::<B, _>(4, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(400, 2)));
        let (fits, large, across) =
            (r.tensor(&[0i32; 100]), r.tensor(&[0i32; 101]), (r.rank + 2) % 4);
        let errors = [
            assert_kind!(
                buffer.pp_send(fits, 4, r.call()),
                RankOutOfRange { given: 4, num_ranks: 4, .. }
            ),
            assert_kind!(buffer.pp_recv(fits, usize::MAX, r.call()), RankOutOfRange { .. }),
            assert_kind!(buffer.pp_send(fits, across, r.call()), UndeclaredPeer { peer, .. } if *peer == across),
            assert_kind!(buffer.pp_recv(fits, r.rank, r.call()), UndeclaredPeer { .. }),
            assert_kind!(
                buffer.pp_send(large, r.next(), r.call()),
                TooLarge { bytes: 404, limit: 400, .. }
            ),
            assert_kind!(
                buffer.send_recv(fits, r.next(), large, r.previous(), r.call()),
                TooLarge { .. }
            ),
            assert_kind!(
                buffer.pp_recv_up_to(fits, large, r.previous(), r.call()),
                InvalidArgument { .. }
            ),
            assert_kind!(
                buffer.pp_send(fits, r.next(), r.call().num_sms(0)),
                InvalidArgument { .. }
            ),
            assert_kind!(buffer.pp_acquire::<u8>(0, 1, r.next(), r.call()), InvalidArgument { .. }),
        ];
        assert!(errors.iter().all(|error| error.rank() == Some(r.rank)));
        pass_round_the_ring(r, &buffer, 100, 2, 2);
    });
}

fn set_config_divides_the_same_bytes_anew<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer =
                r.build(r.builder().pipeline(Pipeline::new(1 << 16, 3)).transport(transport));
            for (bytes, max_inflight) in [(1 << 16, 3), (3 << 16, 1), (1 << 12, 48), (1 << 15, 5)] {
                buffer.pp_set_config(bytes, max_inflight).unwrap();
                pass_round_the_ring(r, &buffer, bytes / 4, max_inflight, 2);
                assert_kind!(
                    buffer.pp_send(r.tensor(&vec![0u8; bytes + 1]), r.next(), r.call()),
                    TooLarge { .. }
                );
            }
        });
    }
}

fn set_config_refuses_and_changes_nothing<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(1024, 2).named_slots(1)));
        assert_kind!(buffer.pp_set_config(1025, 2), OutOfMemory { .. });
        assert_kind!(buffer.pp_set_config(usize::MAX, 2), InvalidArgument { .. });
        assert_kind!(buffer.pp_set_config(128, 1 + r.rank / 2), ConfigMismatch { peer: 2, .. });
        assert_eq!(
            assert_kind!(buffer.pp_set_config(128, 1 - r.rank % 2), InvalidArgument { .. }).rank(),
            Some(1)
        );

        let held = (r.rank == 2).then(|| buffer.pp_acquire::<u8>(0, 1, 0, r.call()).unwrap());
        assert_eq!(
            assert_kind!(buffer.pp_set_config(128, 1), InvalidArgument { .. }).rank(),
            Some(2)
        );
        drop(held);

        if r.rank == 1 {
            send(r, &buffer, 256, 5, 2);
        }
        assert_kind!(
            buffer.pp_set_config(128, 1),
            Undelivered { from: 1, to: 2, sent: 1, received: 0, .. }
        );
        if r.rank == 2 {
            expect(r, &buffer, 256, 5, 1);
        }
        pass_round_the_ring(r, &buffer, 256, 2, 2);
    });
}

fn named_slots_stay_in_place_and_are_independent<B: Target>() {
    each_route_and_size::<B>(2, |r, transport, len| {
        let pipeline = Pipeline::new(4 * len, 1).named_slots(2);
        let (buffer, peer) =
            (r.build(r.builder().pipeline(pipeline).transport(transport)), r.next());
        let mut addresses = std::collections::HashSet::new();
        for lap in 0..3 {
            send(r, &buffer, len, lap, peer);
            for slot in [0, 1] {
                let mut out = buffer.pp_acquire::<i32>(slot, len, peer, r.call()).unwrap();
                assert_kind!(
                    buffer.pp_acquire::<i32>(slot, len, peer, r.call()),
                    InvalidArgument { .. }
                );
                buffer
                    .copy_from_host(&pattern(len, 10 * lap + 2 * slot + r.rank), &mut out, r.call())
                    .unwrap();
                addresses.insert(out.as_ptr().cast_const());
                out.commit(r.call()).unwrap();
            }
            for slot in [1, 0] {
                // A slot that is dropped keeps its message.
                drop(buffer.pp_wait::<i32>(slot, len, peer, r.call()).unwrap());
                let message = buffer.pp_wait::<i32>(slot, len, peer, r.call()).unwrap();
                assert!(
                    r.read::<i32>(&buffer, &message, len)
                        == pattern(len, 10 * lap + 2 * slot + peer)
                );
                addresses.insert(message.as_ptr());
                message.release(r.call()).unwrap();
            }
            expect(r, &buffer, len, lap, peer);
        }
        assert_eq!(addresses.len(), 4);
    });
}

fn a_pending_receive_does_not_hold_up_other_channels<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer =
            r.build(r.builder().pipeline(Pipeline::new(4 * LENS[1], 1)).collectives(1 << 16));
        let (incoming, sum) = (r.tensor(&vec![0i32; LENS[1]]), r.tensor(&[1i32]));
        std::thread::scope(|scope| {
            let (buffer, call, from, incoming) =
                (&buffer, B::call(&r.other_stream), r.next(), &mut *incoming);
            scope.spawn(move || {
                buffer
                    .pp_recv(incoming, from, call)
                    .and_then(|()| buffer.synchronize(call))
                    .unwrap()
            });
            pause(20);
            buffer.all_reduce_in_place(sum, ReduceOp::Sum, r.call()).unwrap();
            assert_eq!(r.read::<i32>(buffer, sum, 1), [2]);
            send(r, buffer, LENS[1], r.rank, r.next());
        });
        assert!(r.read::<i32>(&buffer, incoming, LENS[1]) == pattern(LENS[1], r.next()));
    });
}

fn messages_outlive_their_sender<B: Target>() {
    each_route_and_size::<B>(2, |r, transport, len| {
        let buffer = ring(r, transport, 2);
        if r.rank == 0 {
            send(r, &buffer, len, 1, 1);
            buffer.destroy().unwrap();
            return r.host_sync();
        }
        r.host_sync();
        buffer.set_timeout(Duration::MAX);
        expect(r, &buffer, len, 1, 0);
        let call = buffer.pp_recv(r.tensor(&vec![0i32; len]), 0, r.call());
        assert_kind!(r.finish(&buffer, call), PeerLeft { peer: 0, .. });
    });
}

fn small_messages_of_any_length_and_alignment_are_exact<B: Target>() {
    // Lengths near each limit of packets, on the host and on a GPU, and near a thread's batch
    // sizes.
    let lens = [0, 1, 7, 8, 9, 63, 64, 65, 255, 264, 2048, 2055, 4104, 16_383, 16_384, 16_385];
    // With the large `max_inflight`, few of the lengths fit in a slot of packets.
    for max_inflight in [2, 1000] {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().pipeline(Pipeline::new(16_385, max_inflight)));
            for (len, skews) in
                lens.into_iter().flat_map(|len| [[8, 8], [3, 8], [8, 5]].map(|skews| (len, skews)))
            {
                let framed = |rank: usize, skew: usize| {
                    let mut bytes = vec![0xa5u8; len + 24];
                    (0..len).for_each(|i| bytes[skew + i] = (i * 7 + i / 256 + len + rank) as u8);
                    bytes
                };
                let (from, into) =
                    (r.tensor(&framed(r.rank, skews[0])), r.tensor(&vec![0xa5u8; len + 24]));
                let (send, recv) =
                    (&raw::<B, u8>(from, skews[0], len), &mut raw::<B, u8>(into, skews[1], len));
                buffer.send_recv(send, r.next(), recv, r.previous(), r.call()).unwrap();
                assert!(
                    r.read::<u8>(&buffer, into, len + 24) == framed(r.previous(), skews[1]),
                    "{len} bytes at {skews:?}"
                );
            }
        });
    }
}

fn a_fused_call_mixes_a_small_and_a_large_message<B: Target>() {
    job::<B, _>(2, |r| exchange_small_for_large(r, &ring(r, Transport::Auto, 1)));
}

/// Even ranks send few bytes and odd ranks many.
pub fn exchange_small_for_large<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>) {
    let message = |rank: usize, lap: usize| pattern([5, 9000][rank % 2], 10 * lap + rank);
    for lap in 0..3 {
        let expected = message(r.previous(), lap);
        let into = r.tensor(&vec![0i32; expected.len()]);
        buffer
            .send_recv(r.tensor(&message(r.rank, lap)), r.next(), into, r.previous(), r.call())
            .unwrap();
        assert!(r.read::<i32>(buffer, into, expected.len()) == expected);
    }
}
