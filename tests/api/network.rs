//! Ranks that play several hosts, over loopback.

use std::time::Duration;

use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
use elastic_buffer::*;
use half::bf16;

use crate::harness::*;

on_both_back_ends!(
    an_all_reduce_sends_the_fewest_bytes_between_hosts,
    only_fast_sums_round_within_a_host,
    a_hierarchical_average_does_not_overflow,
    a_token_crosses_to_a_host_once_and_comes_back_once,
    what_was_sent_arrives_after_its_sender_has_gone,
);

fn on_hosts<'r, B: Target>(r: &'r Rank<B>, hosts: &str) -> Builder<'r, B> {
    r.builder().host(&hosts[r.rank..=r.rank])
}

/// The bytes that this rank has sent to other hosts.
fn sent<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>) -> u64 {
    buffer.barrier(r.call()).and_then(|()| buffer.synchronize(r.call())).unwrap();
    (0..buffer.num_ranks()).map(|peer| buffer.proxied_bytes(peer)).sum()
}

fn an_all_reduce_sends_the_fewest_bytes_between_hosts<B: Target>() {
    const LEN: usize = 360_000;
    for (hosts, count) in [("aaaabbbb", 2), ("abcabc", 3), ("aabab", 2), ("abbb", 2)] {
        let n = hosts.len();
        let bytes = job::<B, _>(n, |r| {
            let buffer = r.build(on_hosts(r, hosts).collectives(1 << 20));
            for (peer, info) in buffer.ranks() {
                let is_here = hosts[peer..=peer] == hosts[r.rank..=r.rank];
                assert_eq!(
                    (&*info.host, info.route == Route::Mapped),
                    (&hosts[peer..=peer], is_here)
                );
            }
            let tensor = r.tensor(&pattern(LEN, r.rank));
            buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
            assert!(r.read::<i32>(&buffer, tensor, LEN) == sum_of_patterns(LEN, 0..n));
            let bytes = sent(r, &buffer);

            let len = 100_003;
            let (input, output) = (r.tensor(&pattern(len + 1, r.rank)), r.tensor(&vec![0; len]));
            buffer
                .all_reduce(&raw::<B, i32>(input, 1, len), output, ReduceOp::Avg, r.call())
                .unwrap();
            let all = Vec::from_iter((0..n).map(|rank| pattern(len + 1, rank)));
            let sum = |i: usize| all.iter().map(|values| i64::from(values[i])).sum::<i64>();
            let mean = (1..=len).map(|i| (sum(i) / n as i64) as i32);
            assert!(r.read::<i32>(&buffer, output, len).into_iter().eq(mean));
            bytes
        });
        let from_a: u64 =
            hosts.chars().zip(bytes).filter(|(host, _)| *host == 'a').map(|(_, bytes)| bytes).sum();
        let least = (4 * LEN * 2 * (count - 1) / count) as u64;
        // With two hosts the shards balance. With more, the last tile's are uneven.
        assert!(
            from_a.abs_diff(least) <= if count == 2 { 0 } else { least / 50 },
            "{hosts}: {from_a}"
        );
    }
}

fn a_hierarchical_average_does_not_overflow<B: Target>() {
    const LEN: usize = 200_000;
    job::<B, _>(5, |r| {
        let buffer = r.build(on_hosts(r, "aaabb").collectives(1 << 20));
        let large = vec![half::f16::from_f32(49_152.0); LEN];
        let tensor = r.tensor(&large);
        buffer.all_reduce_in_place(tensor, ReduceOp::Avg, r.call()).unwrap();
        assert!(r.read::<half::f16>(&buffer, tensor, LEN) == large);
    });
}

fn only_fast_sums_round_within_a_host<B: Target>() {
    const LEN: usize = 200_000;
    // 256 + 1 is not a bf16, but 258 is.
    for (reduction, expected) in [(Reduction::RankOrder, 258.0), (Reduction::Fast, 256.0)] {
        job::<B, _>(4, |r| {
            let buffer = r.build(on_hosts(r, "aabb").collectives(1 << 20).reduction(reduction));
            let tensor = r.tensor(&vec![bf16::from_f32([256.0, 1.0, 1.0, 0.0][r.rank]); LEN]);
            buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
            assert!(r.read::<bf16>(&buffer, tensor, LEN) == vec![bf16::from_f32(expected); LEN]);
        });
    }
}

fn a_token_crosses_to_a_host_once_and_comes_back_once<B: Target>() {
    const TOKENS: usize = 40;
    const HIDDEN: usize = 4096;
    const ROWS: u64 = (TOKENS * HIDDEN * 4) as u64;
    for (reduction, copies_back) in [(Reduction::Fast, 1), (Reduction::RankOrder, 3)] {
        job::<B, _>(6, |r| {
            let moe = Moe::new(TOKENS, 4 * HIDDEN).batches(1).max_experts(6);
            let buffer = r.build(on_hosts(r, "aaabbb").moe(moe).reduction(reduction));
            // Every token goes to every rank.
            let (routing, ids) =
                (Routing::new(TOKENS, 6, 6), r.tensor(&[0, 1, 2, 3, 4, 5].repeat(TOKENS)));
            let row = |rank: usize| (0..TOKENS * HIDDEN).map(move |i| (i % 1009 + rank) as f32);
            let handle = r.tensor(&vec![0i32; buffer.moe_handle_len(&routing).unwrap()]);
            let (x, rows) = (
                r.tensor(&Vec::from_iter(row(r.rank))),
                r.tensor(&vec![0f32; 6 * TOKENS * HIDDEN]),
            );
            let input = DispatchIn::new(&*x, HIDDEN).ids(&*ids);
            buffer
                .dispatch(&routing, handle, input, DispatchOut::new(rows, HIDDEN), r.call())
                .unwrap();
            assert!(
                r.read::<f32>(&buffer, rows, 6 * TOKENS * HIDDEN)
                    .into_iter()
                    .eq((0..6).flat_map(row))
            );
            let out = sent(r, &buffer);
            assert!((ROWS..ROWS + ROWS / 50).contains(&out), "{out}");

            let (input, output) = (CombineIn::new(&*rows, HIDDEN), CombineOut::new(x, HIDDEN));
            buffer.combine(&routing, &*handle, input, output, r.call()).unwrap();
            assert!(
                r.read::<f32>(&buffer, x, TOKENS * HIDDEN)
                    .into_iter()
                    .eq(row(r.rank).map(|value| 6.0 * value))
            );
            let back = (sent(r, &buffer) - out) / copies_back;
            assert!((ROWS..ROWS + ROWS / 50).contains(&back), "{back}");
        });
    }
}

fn what_was_sent_arrives_after_its_sender_has_gone<B: Target>() {
    const LEN: usize = 8 << 20;
    job::<B, _>(2, |r| {
        let buffer =
            r.build(r.builder().transport(Transport::Tcp).pipeline(Pipeline::new(4 * LEN, 1)));
        assert_eq!(buffer.ranks()[&r.next()].link.as_deref(), Some("127.0.0.1 to 127.0.0.1"));
        let tensor = r.tensor(&pattern(LEN, r.rank));
        if r.rank == 0 {
            buffer.pp_send(tensor, 1, r.call()).unwrap();
            return buffer.destroy().unwrap();
        }
        buffer.pp_recv(tensor, 0, r.call()).unwrap();
        assert!(r.read::<i32>(&buffer, tensor, LEN) == pattern(LEN, 0));
        assert_kind!(
            r.finish(&buffer, buffer.pp_recv(tensor, 0, r.call())),
            PeerLeft { peer: 0, .. }
        );
    });
}

#[test]
fn a_tiny_queue_loses_nothing_with_all_ranks_sending() {
    job::<Host, _>(3, |r| {
        let builder =
            r.builder().transport(Transport::Tcp).queue_depth(2).timeout(Duration::from_secs(60));
        let buffer = r.build(builder.pipeline(Pipeline::new(256, 8)));
        let mut received = [0; 64];
        for step in 0..5000 {
            buffer
                .send_recv(
                    &pattern(64, step)[..],
                    r.next(),
                    &mut received[..],
                    r.previous(),
                    r.call(),
                )
                .unwrap();
            assert_eq!(received[..], pattern(64, step));
        }
    });
}

#[test]
fn verbs_are_never_replaced_in_silence() {
    job::<Host, _>(2, |r| match r.builder().transport(Transport::Verbs).build(Host::new()) {
        Ok(buffer) => assert_eq!(buffer.ranks()[&r.next()].route, Route::Verbs),
        refused => {
            drop(assert_kind!(refused, NoRoute { peer: 1, reason, .. } if !reason.is_empty()))
        }
    });
}
