//! Messages of any size to any rank, alone and in batches.

use std::time::Duration;

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    messages_of_any_size_and_alignment_reach_any_rank,
    no_order_within_a_batch_deadlocks,
    a_batch_matches_calls_that_are_made_one_by_one,
    a_batch_may_have_more_messages_than_one_launch,
    a_send_that_fits_the_window_needs_no_receiver,
    channels_on_two_streams_progress_apart,
    graphs_mix_with_eager_calls,
    chunk_numbers_wrap_and_packets_are_scrubbed,
    a_refused_call_changes_nothing,
    a_receive_of_the_wrong_size_fails_and_is_poisoned,
    a_timeout_names_the_peer_and_poisons_every_receive,
    a_sender_hears_of_the_messages_that_a_recovery_dropped,
    a_graph_that_names_a_lost_rank_fails,
    undelivered_messages_make_suspend_and_change_refuse,
);

const MIB: usize = 1 << 20;

fn build<B: Target>(r: &Rank<B>, window: usize, transport: Transport) -> ElasticBuffer<B> {
    r.build(r.builder().messages(window * r.group.num_ranks()).transport(transport))
}

/// Every rank sends every rank, itself too, a message of each length, all in one batch. The receives
/// come first on even ranks, and last on odd ones.
pub fn exchange_with_all<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>, lens: &[usize]) {
    let n = r.group.num_ranks();
    let pairs =
        || (0..n).flat_map(|peer| lens.iter().enumerate().map(move |(i, &len)| (peer, i, len)));
    let values = |from: usize, to: usize, i: usize, len| pattern(len, (i * n + from) * n + to);
    let sent: Vec<_> = pairs().map(|(to, i, len)| r.tensor(&values(r.rank, to, i, len))).collect();
    let mut received: Vec<_> = pairs().map(|(_, _, len)| r.tensor(&vec![0; len])).collect();
    let mut batch = Batch::new();
    let mut receives = pairs().zip(&mut received);
    for ((from, ..), tensor) in
        receives.by_ref().take(if r.rank.is_multiple_of(2) { usize::MAX } else { 0 })
    {
        batch.recv(&mut **tensor, from);
    }
    for ((to, ..), tensor) in pairs().zip(&sent) {
        batch.send(&**tensor, to);
    }
    for ((from, ..), tensor) in receives {
        batch.recv(&mut **tensor, from);
    }
    buffer.send_recv_batch(batch, r.call()).unwrap();
    for ((from, i, len), tensor) in pairs().zip(&received) {
        assert!(
            r.read::<i32>(buffer, &**tensor, len) == values(from, r.rank, i, len),
            "{from} {i}"
        );
    }
}

fn messages_of_any_size_and_alignment_reach_any_rank<B: Target>() {
    for (transport, window) in TRANSPORTS.into_iter().flat_map(|it| [(it, 2048), (it, 4 * MIB)]) {
        job::<B, _>(3, |r| {
            let buffer = build(r, window, transport);
            let lens = [0, 1, 7, 64, 65, 1025, 16 << 10, (16 << 10) + 1, 300_001, 3 * window + 5];
            for (step, len) in lens.into_iter().enumerate() {
                let bytes =
                    Vec::from_iter(pattern(len, step).into_iter().map(|it| (it >> 8) as u8));
                let (skip, from, to) = (step % 3, step % 3, (step + 2) % 3);
                let padded = |bytes: &[u8], skip| [&vec![9; skip][..], bytes, &[9]].concat();
                if r.rank == from {
                    let tensor = r.tensor(&padded(&bytes, skip));
                    buffer.send(&raw::<B, u8>(tensor, skip, len), to, r.call()).unwrap();
                } else if r.rank == to {
                    let tensor = r.tensor(&padded(&vec![0; len], 2 * skip));
                    buffer.recv(&mut raw::<B, u8>(tensor, 2 * skip, len), from, r.call()).unwrap();
                    let expected = padded(&bytes, 2 * skip);
                    assert!(r.read::<u8>(&buffer, tensor, expected.len()) == expected, "{len}");
                }
            }
            buffer.synchronize(r.call()).unwrap();
            r.host_sync(); // freeing a buffer would wait for the other threads' kernels
        });
    }
}

fn no_order_within_a_batch_deadlocks<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(4, |r| {
            let buffer = build(r, MIB / 4, transport);
            for lens in [&[5][..], &[300_000, 0, 12, 70_000], &[1000; 3]] {
                exchange_with_all(r, &buffer, lens);
            }
            assert_eq!(buffer.completed(Channel::WindowTo(r.next())).unwrap(), 8);
            assert_eq!(buffer.completed(Channel::WindowFrom(r.rank)).unwrap(), 8);
        });
    }
}

fn a_batch_matches_calls_that_are_made_one_by_one<B: Target>() {
    const LEN: usize = 200_000;
    job::<B, _>(2, |r| {
        let buffer = build(r, 64 << 10, Transport::Auto);
        let [first, second] = [0, 1].map(|i| r.tensor(&pattern(LEN, i)));
        let [a, b] = [(); 2].map(|()| r.tensor(&[0i32; LEN]));
        if r.rank == 0 {
            let mut batch = Batch::new();
            batch.recv(&mut *a, 1).send(&*first, 1).send(&*second, 1);
            buffer.send_recv_batch(batch, r.call()).unwrap();
        } else {
            buffer.recv(b, 0, r.call()).unwrap();
            buffer.recv(a, 0, r.call()).unwrap();
            buffer.send(a, 0, r.call()).unwrap();
        }
        assert!(r.read::<i32>(&buffer, a, LEN) == pattern(LEN, 1));
    });
}

fn a_batch_may_have_more_messages_than_one_launch<B: Target>() {
    job::<B, _>(3, |r| {
        let lens = Vec::from_iter((0..70).map(|i| i * i));
        exchange_with_all(r, &build(r, 4096, Transport::Auto), &lens);
    });
}

fn a_send_that_fits_the_window_needs_no_receiver<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(2, |r| {
            let buffer = build(r, MIB, transport);
            for len in [1, 4096, 40_000, MIB / 4 * 3 / 4] {
                let tensor = r.tensor(&pattern(len, r.rank));
                buffer.send(tensor, r.next(), r.call()).unwrap();
                buffer.recv(tensor, r.next(), r.call()).unwrap();
                assert!(r.read::<i32>(&buffer, tensor, len) == pattern(len, r.next()));
            }
        });
    }
}

fn channels_on_two_streams_progress_apart<B: Target>() {
    const LEN: usize = MIB;
    job::<B, _>(2, |r| {
        let buffer = build(r, MIB / 2, Transport::Auto);
        let (sent, received) = (r.tensor(&pattern(LEN, r.rank)), r.tensor(&vec![0i32; LEN]));
        let (sent, peer, stream) = (raw::<B, i32>(sent, 0, LEN), r.next(), &r.other_stream);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                buffer.send(&sent, peer, B::call(stream)).unwrap();
                buffer.synchronize(B::call(stream)).unwrap();
            });
            buffer.recv(received, peer, r.call()).unwrap();
            assert!(r.read::<i32>(&buffer, received, LEN) == pattern(LEN, peer));
        });
    });
}

fn graphs_mix_with_eager_calls<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build_for_graphs(r.builder().messages(3 * MIB));
        for len in [100, 400_000] {
            let (a, b) = (r.tensor(&pattern(len, r.rank)), r.tensor(&vec![0i32; len]));
            let pass = |from: &B::Tensor<i32>, into: &mut B::Tensor<i32>| {
                let mut batch = Batch::new();
                batch.send(from, r.next()).recv(into, r.previous());
                buffer.send_recv_batch(batch, r.call()).unwrap();
            };
            let graph = B::capture(&r.stream, || pass(a, b));
            r.host_sync();
            for round in 1..=4 {
                graph();
                pass(b, a);
                assert!(r.read::<i32>(&buffer, a, len) == pattern(len, (r.rank + round) % 3));
            }
            r.host_sync();
        }
    });
}

fn chunk_numbers_wrap_and_packets_are_scrubbed<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().messages(16 << 10).first_count((1 << 32) - 1));
        (0..12).for_each(|_| exchange_with_all(r, &buffer, &[3; 40]));
        let buffer = r.build(r.builder().messages(MIB).first_count((1 << 32) - 1));
        (0..20).for_each(|_| exchange_with_all(r, &buffer, &[&[50_000][..], &[9; 30]].concat()));
    });
}

fn a_refused_call_changes_nothing<B: Target>() {
    job::<B, _>(2, |r| {
        let tensor = r.tensor(&pattern(100, 0));
        let without = r.build(r.builder());
        let error = assert_kind!(without.send(tensor, r.next(), r.call()), InvalidArgument { .. });
        assert!(error.to_string().contains("messages(bytes)"), "{error}");
        let too_small = r.builder().messages(100).build(r.backend.clone());
        assert_kind!(too_small, InvalidArgument { .. });

        let buffer = build(r, MIB, Transport::Auto);
        assert_kind!(buffer.recv(tensor, 2, r.call()), RankOutOfRange { .. });
        let (whole, mut part) = (raw::<B, i32>(tensor, 0, 100), raw::<B, i32>(tensor, 99, 1));
        let mut batch = Batch::new();
        batch.send(&whole, r.next()).recv(&mut part, r.next());
        assert_kind!(buffer.send_recv_batch(batch, r.call()), InvalidArgument { .. });
        buffer.send_recv_batch(Batch::new(), r.call()).unwrap();
        // Two receives may share a tensor.
        let (sent, mut same, mut batch) = (r.tensor(&[r.rank as i32]), part, Batch::new());
        batch.send(&*sent, 0).send(&*sent, 1).recv(&mut part, 0).recv(&mut same, 1);
        buffer.send_recv_batch(batch, r.call()).unwrap();
        assert!(matches!(r.read::<i32>(&buffer, &part, 1)[..], [0 | 1]));
        exchange_with_all(r, &buffer, &[10]);
    });
}

fn a_receive_of_the_wrong_size_fails_and_is_poisoned<B: Target>() {
    for (sent, asked) in [(10, 11), (200_000, 3), (0, 200_000), (200_001, 200_000)] {
        job::<B, _>(2, |r| {
            let buffer = build(r, 2 * MIB, Transport::Auto);
            if r.rank == 0 {
                let sending = buffer.send(r.tensor(&pattern(sent, 0)), 1, r.call());
                let _ = r.finish(&buffer, sending); // it may end before the receive fails
            } else {
                let tensor = r.tensor(&vec![0i32; asked]);
                let outcome = r.finish(&buffer, buffer.recv(tensor, 0, r.call()));
                let text = assert_kind!(outcome, CallMismatch { peer: 0, .. }).to_string();
                for call in
                    [format!("recv({} bytes)", 4 * asked), format!("send({} bytes)", 4 * sent)]
                {
                    assert!(text.contains(&call), "{text}");
                }
                assert!(r.peek::<i32>(&buffer, tensor, asked) == vec![-1; asked]);
            }
            r.host_sync();
        });
    }
}

fn a_timeout_names_the_peer_and_poisons_every_receive<B: Target>() {
    const LEN: usize = 100_000;
    job::<B, _>(3, |r| {
        let buffer = build(r, MIB, Transport::Auto);
        if r.rank == 1 {
            buffer.send(r.tensor(&pattern(LEN, 1)), 0, r.call()).unwrap();
            buffer.synchronize(r.call()).unwrap();
        }
        r.host_sync();
        if r.rank == 0 {
            buffer.set_timeout(Duration::from_millis(200));
            let [a, b, skipped] = [(); 3].map(|()| r.tensor(&[0i32; LEN]));
            let mut batch = Batch::new();
            batch.recv(&mut *a, 1).recv(&mut *b, 2);
            let outcome = r.finish(&buffer, buffer.send_recv_batch(batch, r.call()));
            assert_kind!(outcome, Timeout { operation: Operation::WindowRecv, peer: 2, .. });
            assert_kind!(r.finish(&buffer, buffer.recv(skipped, 1, r.call())), Timeout { .. });
            for tensor in [a, b, skipped] {
                assert!(r.peek::<i32>(&buffer, tensor, LEN) == [-1; LEN]);
            }
            assert_eq!(buffer.completed(Channel::WindowFrom(1)).unwrap(), 0);
        }
        r.host_sync();
    });
}

fn a_sender_hears_of_the_messages_that_a_recovery_dropped<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, MIB, Transport::Auto);
        let tensor = r.tensor(&[0i32; 5]);
        // Three messages are sent, and one is received. A second recovery forgets nothing.
        let lose_two = |recover: &dyn Fn()| {
            for _ in 0..if r.rank == 0 { 3 } else { 0 } {
                buffer.send(&*tensor, 1, r.call()).unwrap();
            }
            if r.rank == 1 {
                buffer.recv(r.tensor(&[0i32; 5]), 0, r.call()).unwrap();
            }
            buffer.synchronize(r.call()).unwrap();
            for _ in 0..2 {
                r.host_sync();
                buffer.abort();
                recover();
            }
        };
        lose_two(&|| drop(buffer.recover().unwrap()));
        if r.rank == 0 {
            let refused = buffer.send(&*tensor, 1, r.call());
            assert_kind!(refused, MessagesOutOfStep { peer: 1, sent: 3, received: 1, .. });
        }
        exchange_with_all(r, &buffer, &[7]);

        lose_two(&|| drop(buffer.recover().unwrap()));
        let channel = if r.rank == 0 { Channel::WindowTo(1) } else { Channel::WindowFrom(0) };
        assert_eq!(buffer.completed(channel).unwrap(), 3);
        exchange_with_all(r, &buffer, &[8]);

        lose_two(&|| drop(r.group.job().recover(&Recovery::new().discard_messages()).unwrap()));
        exchange_with_all(r, &buffer, &[9]);
    });
}

fn a_graph_that_names_a_lost_rank_fails<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build_for_graphs(r.builder().messages(MIB));
        let tensor = r.tensor(&[0i32; 9000]);
        let graph = B::capture(&r.stream, || buffer.recv(tensor, 2, r.call()).unwrap());
        r.host_sync();
        if r.rank == 2 {
            return r.group.job().crash();
        }
        eventually(|| buffer.status().err());
        assert_eq!(buffer.recover().unwrap().lost, [2]);
        assert_kind!(buffer.send(tensor, 2, r.call()), Inactive { peer: 2, .. });
        if r.rank == 0 {
            graph();
            assert_kind!(buffer.synchronize(r.call()), Inactive { peer: 2, .. });
            assert!(r.peek::<i32>(&buffer, tensor, 9000) == [-1; 9000]);
        } else {
            eventually(|| buffer.status().err());
        }
    });
}

fn undelivered_messages_make_suspend_and_change_refuse<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().messages(MIB).collectives(MIB));
        let tensor = r.tensor(&pattern(12, r.rank));
        buffer.send(tensor, r.next(), r.call()).unwrap();
        assert_kind!(buffer.suspend(r.call()), Undelivered { .. });
        assert_kind!(buffer.change(&Change::new().collectives(2 * MIB)), Undelivered { .. });
        buffer.recv(tensor, r.next(), r.call()).unwrap();
        assert!(r.read::<i32>(&buffer, tensor, 12) == pattern(12, r.next()));

        buffer.suspend(r.call()).unwrap();
        assert_kind!(buffer.send(tensor, r.next(), r.call()), Suspended);
        buffer.resume().unwrap();
        exchange_with_all(r, &buffer, &[12, 200_000]);
        buffer.change(&Change::new().collectives(2 * MIB)).unwrap();
        exchange_with_all(r, &buffer, &[12, 200_000]);
        assert_eq!(buffer.completed(Channel::WindowTo(r.next())).unwrap(), 5);
    });
}
