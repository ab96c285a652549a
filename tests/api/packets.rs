//! Small tensors, which travel as packets.

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    packets_are_exact_for_any_number_of_ranks,
    data_that_equals_the_sentinel_arrives,
    sums_of_floats_do_not_depend_on_a_ranks_alignment,
);

/// The kernels' `kSentinel`, which marks a packet that has not arrived.
const SENTINEL: u64 = 0xfff5_0000_7fc3_0000;
const PUSHES: [Algorithm; 2] = [Algorithm::OneShotPush, Algorithm::TwoShotPush];

fn packets_are_exact_for_any_number_of_ranks<B: Target>() {
    for num_ranks in [2, 3, 4, 8, 9] {
        job::<B, _>(num_ranks, |r| {
            let buffer = r.build(r.builder().collectives(1 << 20));
            // Whole tiles and ragged ones, at the sizes that each back end sends as packets.
            for len in [1, 16, 33, 64, 128, 131, 1024, 16_384, 16_451] {
                for algorithm in PUSHES {
                    let tensor = r.tensor(&pattern(len, r.rank));
                    buffer
                        .all_reduce_in_place(tensor, ReduceOp::Sum, r.call().algorithm(algorithm))
                        .unwrap();
                    assert!(
                        r.read::<i32>(&buffer, tensor, len) == sum_of_patterns(len, 0..num_ranks),
                        "{len} by {algorithm}"
                    );
                }
            }
        });
    }
}

/// A packet's flag is the low 31 bits of its message's number.
#[test]
fn old_packets_are_cleared_long_before_their_flag_wraps() {
    // Enough messages for the writer to clear the one line of each slot, on the host back end and
    // with this `max_inflight`.
    const QUIET: u64 = 65_536;
    job::<Host, _>(2, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(64, 64)));
        let (peer, none) = (r.next(), r.tensor(&[0i32; 0]));
        let first_packets = || {
            r.host_sync();
            let count = buffer.count_packets(0).unwrap().0;
            r.host_sync();
            count
        };
        buffer.send_recv(&[1i32; 8], peer, &mut [0i32; 8], peer, r.call()).unwrap();
        assert_eq!(first_packets(), 8);
        (0..QUIET).for_each(|_| buffer.send_recv(&[0i32; 0], peer, none, peer, r.call()).unwrap());
        assert_eq!(first_packets(), 0);
    });
}

fn assert_banks_are_clear<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>) {
    buffer.synchronize(r.call()).unwrap();
    r.host_sync();
    assert_eq!(buffer.count_packets(0).unwrap().1, 0);
    r.host_sync();
}

fn data_that_equals_the_sentinel_arrives<B: Target>() {
    for num_ranks in [2, 3, 4, 8] {
        job::<B, _>(num_ranks, |r| {
            let buffer = r.build(r.builder().collectives(1 << 20));
            for len in [1, 2, 64, 130, 20_480] {
                // One rank has the sentinel and the others 0, so the sum is the sentinel too.
                let words = |rank| {
                    let word = |i: usize| match i % 3 {
                        0 => SENTINEL * u64::from(i / 3 % num_ranks == rank),
                        _ => (i + rank) as u64,
                    };
                    Vec::from_iter((0..len).map(|i| word(i) as i64))
                };
                let all = Vec::from_iter((0..num_ranks).flat_map(words));
                let sum =
                    Vec::from_iter((0..len).map(|i| all[i..].iter().step_by(len).sum::<i64>()));
                let (ours, whole) = (r.tensor(&words(r.rank)), r.tensor(&vec![0i64; all.len()]));
                buffer.all_gather(ours, whole, Along::dim(0, &[len]), r.call()).unwrap();
                assert!(r.read::<i64>(&buffer, whole, all.len()) == all, "{len}");
                for algorithm in PUSHES {
                    let (output, call) =
                        (r.tensor(&vec![0i64; len]), r.call().algorithm(algorithm));
                    buffer.all_reduce(ours, output, ReduceOp::Sum, call).unwrap();
                    assert!(r.read::<i64>(&buffer, output, len) == sum, "{len} by {algorithm}");

                    // As floats the sentinel is two NaNs.
                    let floats = words(r.rank).into_iter().flat_map(|word| [word, word >> 32]);
                    let floats =
                        r.tensor(&Vec::from_iter(floats.map(|bits| f32::from_bits(bits as u32))));
                    buffer.all_reduce_in_place(floats, ReduceOp::Sum, call).unwrap();
                    let sums = r.read::<f32>(&buffer, floats, 2 * len);
                    assert!(
                        sums.iter().enumerate().all(|(i, sum)| sum.is_nan() == (i / 2 % 3 == 0))
                    );
                }
            }
            assert_banks_are_clear(r, &buffer);
        });
    }
}

/// On a GPU the aligned ranks run specialised code, and the others the general code.
fn sums_of_floats_do_not_depend_on_a_ranks_alignment<B: Target>() {
    for num_ranks in [2, 4, 8] {
        job::<B, _>(num_ranks, |r| {
            let buffer = r.build(r.builder().collectives(1 << 20));
            for (turn, len) in [4, 60, 1028, 33_796, 70_004, 140_008].into_iter().enumerate() {
                let values = |rank| Vec::from_iter(pattern(len, rank).iter().map(|&x| x as f32));
                let add = |sum: Vec<f32>, rank| {
                    sum.iter().zip(values(rank)).map(|(a, b)| a + b).collect()
                };
                let sum = (1..num_ranks).fold(values(0), add);
                for (algorithm, is_mixed) in
                    PUSHES.into_iter().flat_map(|it| [(it, false), (it, true)])
                {
                    let shift = usize::from(is_mixed && r.rank == turn % num_ranks);
                    let framed = r.tensor(&[vec![7.0; shift], values(r.rank), vec![7.0]].concat());
                    let call = r.call().algorithm(algorithm).num_sms(1 + (r.rank + turn) % 3);
                    let tensor = &mut raw::<B, f32>(framed, shift, len);
                    buffer.all_reduce_in_place(tensor, ReduceOp::Sum, call).unwrap();
                    let expected = [vec![7.0; shift], sum.clone(), vec![7.0]].concat();
                    let actual = r.read::<f32>(&buffer, framed, expected.len());
                    assert!(actual == expected, "{len} by {algorithm}");
                }
            }
            assert_banks_are_clear(r, &buffer);
        });
    }
}
