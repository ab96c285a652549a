//! All-reduce and the barrier: their results, their errors, and their order on streams.

use elastic_buffer::*;
use half::{bf16, f16};

use crate::harness::*;

on_both_back_ends!(
    no_value_is_mistaken_for_an_empty_packet,
    sums_are_in_rank_order_for_every_algorithm,
    f16_and_bf16_round_once_to_nearest_even,
    nan_and_negative_zero_survive,
    an_average_is_right_where_the_sum_overflows,
    shapes_that_differ_are_refused,
    odd_lengths_and_alignments_are_exact_and_keep_their_guards,
    one_element_more_than_the_workspace,
    sizes_and_algorithms_alternate_without_a_sync,
    counters_cross_powers_of_two,
    mapped_and_proxied_peers_mix_over_a_tiny_queue,
    more_than_eight_ranks,
    disagreements_name_both_sides,
    symmetric_tensors_must_be_at_the_same_offset,
    a_refusal_reaches_the_other_ranks,
    pulling_from_a_proxied_peer_is_refused,
    two_streams_on_one_buffer_are_ordered,
    two_buffers_run_side_by_side,
    a_blocking_barrier_waits_for_the_last_rank,
);

/// Checks an all-reduce of `input(rank)` by every algorithm, through the workspace and zero-copy.
fn check<B: Target, T: Element + Default>(
    num_ranks: usize,
    op: ReduceOp,
    input: impl Fn(usize) -> Vec<T> + Sync,
    expected: &[T],
    same: impl Fn(T, T) -> bool + Sync,
) {
    job::<B, _>(num_ranks, |r| {
        let buffer =
            r.build(r.builder().collectives(1 << 20).heap(4 << 20).reduction(Reduction::RankOrder));
        let (values, len) = (input(r.rank), expected.len());
        let (mut a, mut b) = (buffer.alloc::<T>(len).unwrap(), buffer.alloc::<T>(len).unwrap());
        buffer.copy_from_host(&values, &mut a, r.call()).unwrap();
        for algorithm in ALGORITHMS {
            let plain = r.tensor(&values);
            buffer.copy_from_host(&vec![T::default(); len], &mut b, r.call()).unwrap();
            buffer.all_reduce_in_place(plain, op, r.call().algorithm(algorithm)).unwrap();
            buffer.all_reduce(&a, &mut b, op, r.call().algorithm(algorithm)).unwrap();
            for result in [r.read::<T>(&buffer, plain, len), r.read(&buffer, &b, len)] {
                let wrong = result.iter().zip(expected).position(|(&x, &y)| !same(x, y));
                assert_eq!(wrong, None, "{op} by {algorithm}");
            }
        }
    });
}

fn same_f32(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

fn no_value_is_mistaken_for_an_empty_packet<B: Target>() {
    let words = [0x8000_0000u32, 0x8000_0001, 0, 0xffff_ffff];
    for len in [16, 40_000] {
        // All 16 pairs of words meet.
        let word = |rank: usize, i: usize| words[i >> (2 * rank) & 3];
        let floats = |rank| (0..len).map(|i| f32::from_bits(word(rank, i))).collect::<Vec<_>>();
        let sums: Vec<_> = floats(0).iter().zip(floats(1)).map(|(a, b)| a + b).collect();
        check::<B, _>(2, ReduceOp::Sum, floats, &sums, same_f32);

        let halves = |rank| {
            (0..2 * len)
                .map(|i| bf16::from_bits((word(rank, i / 2) >> (i % 2 * 16)) as u16))
                .collect::<Vec<_>>()
        };
        let sums: Vec<_> = halves(0).iter().zip(halves(1)).map(|(&a, b)| a + b).collect();
        check::<B, _>(2, ReduceOp::Sum, halves, &sums, |a, b| same_f32(a.into(), b.into()));
    }
}

fn sums_are_in_rank_order_for_every_algorithm<B: Target>() {
    // The first 1 is lost in 1e8. Other orders give 0 or 2.
    for len in [5, 300_001] {
        check::<B, _>(
            4,
            ReduceOp::Sum,
            |rank| vec![[1e8, 1.0, -1e8, 1.0][rank]; len],
            &vec![1.0; len],
            same_f32,
        );
    }
}

fn f16_and_bf16_round_once_to_nearest_even<B: Target>() {
    // Every value meets its neighbour and a distant value, which covers ties, subnormals, overflow
    // and NaN.
    let bits = |rank: usize| {
        (0..=u16::MAX).map(move |i| [i, i.wrapping_add(1), i.wrapping_mul(40_503)][rank])
    };
    macro_rules! check_type {
        ($type:ty) => {
            let input = |rank| bits(rank).map(<$type>::from_bits).collect::<Vec<_>>();
            let [a, b, c] = [0, 1, 2].map(input);
            for (op, divisor) in [(ReduceOp::Sum, 1.0), (ReduceOp::Avg, 3.0)] {
                let result = |i: usize| {
                    let of = |scale| [a[i], b[i], c[i]].map(|x| x.to_f32() / scale);
                    let divided = |[x, y, z]: [f32; 3]| (x + y + z) / divisor;
                    <$type>::from_f32(match divided(of(1.0)) {
                        large if op == ReduceOp::Avg && !large.is_finite() => {
                            divided(of(4.0)) * 4.0
                        }
                        result => result,
                    })
                };
                let expected: Vec<_> = (0..a.len()).map(result).collect();
                check::<B, _>(3, op, input, &expected, |x, y| same_f32(x.into(), y.into()));
            }
        };
    }
    check_type!(f16);
    check_type!(bf16);
}

fn an_average_is_right_where_the_sum_overflows<B: Target>() {
    fn repeated<B: Target, T: Element + Default + PartialEq>(columns: &[[T; 5]], len: usize) {
        let row = |row: usize| Vec::from_iter((0..len).map(|i| columns[i % columns.len()][row]));
        check::<B, _>(4, ReduceOp::Avg, row, &row(4), |a, b| a == b);
    }
    // Four inputs, and their average.
    macro_rules! floats {
        ($type:ty) => {{
            let (big, tiny) = (<$type>::MAX, <$type>::from_bits(1));
            let (zero, infinity) = (<$type>::from_bits(0), <$type>::INFINITY);
            [
                [big; 5],
                [tiny; 5],
                [big, big, -big, -big, zero],
                [-big, -big, infinity, big, infinity],
            ]
        }};
    }
    macro_rules! integers {
        ($type:ty) => {{
            let (most, least) = (<$type>::MAX, <$type>::MIN);
            [[most; 5], [least; 5], [most, most, most, 0, most / 4 * 3 + 2], [-3, -3, -1, 0, -1]]
        }};
    }
    for len in [4, 40_001] {
        repeated::<B, _>(&floats!(bf16), len);
        repeated::<B, _>(&floats!(f32), len);
        repeated::<B, _>(&floats!(f64), len);
        repeated::<B, _>(&integers!(i32), len);
        repeated::<B, _>(&integers!(i64), len);
    }
}

fn shapes_that_differ_are_refused<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 16).heap(1 << 20));
        let [x, y] = [(); 2].map(|()| raw::<B, f32>(r.tensor(&[1f32; 24]), 0, 24));
        let (weight, heap) =
            (r.tensor(&[1f32; 4]), std::cell::RefCell::new(buffer.alloc::<f32>(24).unwrap()));
        let pull = Algorithm::TwoShotPull;
        type Collective<'a, B> = &'a dyn Fn(Call<'_, B>) -> Result<()>;
        let calls: [Collective<'_, B>; 6] = [
            &|call| buffer.all_reduce(&x, &mut { y }, ReduceOp::Sum, call),
            &|call| {
                let tensor = &mut *heap.borrow_mut();
                buffer.all_reduce_in_place(tensor, ReduceOp::Sum, call.algorithm(pull))
            },
            &|call| buffer.broadcast(&mut { y }, 0, call),
            &|call| buffer.reduce(&mut { y }, ReduceOp::Sum, 0, call),
            &|call| buffer.all_to_all(&x, &mut { y }, call),
            &|call| {
                let mut residual = y;
                let norm = RmsNorm::new(&mut residual, weight, 1.0);
                buffer.all_reduce_rms_norm(&x, &mut { x }, norm, call)
            },
        ];
        for call in calls {
            r.finish(&buffer, call(r.call().shape(&[2, 3, 4]))).unwrap();
            r.host_sync();
            let ours = r.call().shape([&[2, 3, 4], &[3, 2, 4]][r.rank]);
            assert_kind!(r.finish(&buffer, call(ours)), CallMismatch { .. });
            buffer.recover().unwrap();
            assert_kind!(call(r.call().shape(&[5, 4])), InvalidArgument { .. });
            buffer.recover().unwrap();
        }
    });
}

fn nan_and_negative_zero_survive<B: Target>() {
    let input =
        |rank: usize| [[f32::NAN, 1.0, -0.0, 2.0], [1.0, f32::NAN, -0.0, -3.0]][rank].to_vec();
    check::<B, _>(2, ReduceOp::Min, input, &[f32::NAN, f32::NAN, -0.0, -3.0], same_f32);
    check::<B, _>(2, ReduceOp::Max, input, &[f32::NAN, f32::NAN, -0.0, 2.0], same_f32);
    check::<B, _>(2, ReduceOp::Avg, input, &[f32::NAN, f32::NAN, -0.0, -0.5], same_f32);
}

fn odd_lengths_and_alignments_are_exact_and_keep_their_guards<B: Target>() {
    const GUARD: f16 = f16::from_bits(0x5a5a);
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().collectives(1 << 16).transport(transport));
            let start = if r.rank == 1 { 9 } else { 8 };
            for (&algorithm, len) in
                algorithms(transport).iter().flat_map(|a| [0, 1, 7, 4099].map(|len| (a, len)))
            {
                let framed = |scale: usize| {
                    let mut values = vec![GUARD; len + 24];
                    (0..len)
                        .for_each(|i| values[start + i] = f16::from_f32((i % 100 * scale) as f32));
                    values
                };
                let (input, output) =
                    (r.tensor(&framed(r.rank + 1)), r.tensor(&vec![GUARD; len + 24]));
                let (from, into) =
                    (raw::<B, f16>(input, start, len), &mut raw::<B, f16>(output, start, len));
                buffer
                    .all_reduce(&from, into, ReduceOp::Sum, r.call().algorithm(algorithm))
                    .unwrap();
                assert_eq!(
                    r.read::<f16>(&buffer, output, len + 24),
                    framed(6),
                    "{len} by {algorithm}"
                );
                assert_eq!(r.read::<f16>(&buffer, input, len + 24), framed(r.rank + 1));
            }
        });
    }
}

/// Sums tensors of these lengths in place, over and over with no sync. With an odd number of ranks
/// each round multiplies by an odd number, so a wrong element stays wrong.
pub fn sum_repeatedly<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    lens: &[usize],
    algorithms: &[Algorithm],
    rounds: u32,
) {
    let num_ranks = buffer.num_ranks();
    assert!(num_ranks % 2 == 1);
    let mut tensors: Vec<_> = lens.iter().map(|&len| r.tensor(&pattern(len, r.rank))).collect();
    let mut algorithms = algorithms.iter().cycle();
    for _ in 0..rounds {
        for tensor in &mut tensors {
            buffer
                .all_reduce_in_place(
                    *tensor,
                    ReduceOp::Sum,
                    r.call().algorithm(*algorithms.next().unwrap()),
                )
                .unwrap();
        }
    }
    let factor = (num_ranks as i32).wrapping_pow(rounds - 1);
    for (tensor, &len) in tensors.into_iter().zip(lens) {
        let expected: Vec<_> =
            sum_of_patterns(len, 0..num_ranks).iter().map(|x| x.wrapping_mul(factor)).collect();
        assert!(r.read::<i32>(buffer, tensor, len) == expected, "{len} elements");
    }
}

fn one_element_more_than_the_workspace<B: Target>() {
    for workspace in [3 * 256, 1 << 16] {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().collectives(workspace));
            sum_repeatedly(r, &buffer, &[workspace / 4 + 1], &ALGORITHMS, 100);
        });
    }
}

fn sizes_and_algorithms_alternate_without_a_sync<B: Target>() {
    let rounds = if cfg!(feature = "unstable-tsan") { 10 } else { 1000 };
    job::<B, _>(3, |r| {
        let buffer = r.build(r.builder().collectives(1 << 20));
        // In batches, since a GPU's launch queue holds only so much.
        for _ in 0..10 {
            sum_repeatedly(r, &buffer, &[4, 1 << 18, 12, 1 << 16], &ALGORITHMS, rounds / 10);
        }
    });
}

fn counters_cross_powers_of_two<B: Target>() {
    for (transport, power) in
        TRANSPORTS.into_iter().flat_map(|t| [24, 31, 32].map(|power| (t, power)))
    {
        job::<B, _>(3, |r| {
            let first = (1 << power) - 3;
            let builder = r.builder().collectives(1 << 16).pipeline(Pipeline::new(400, 3));
            let buffer = r.build(builder.transport(transport).first_count(first));
            sum_repeatedly(r, &buffer, &[3, 9000], algorithms(transport), 10);
            crate::pipeline::pass_round_the_ring(r, &buffer, 100, 3, 4);
            assert_eq!(buffer.completed(Channel::Collectives), Ok(first + 20));
            assert_eq!(buffer.completed(Channel::RecvFrom(r.previous())), Ok(first + 12));
        });
    }
}

fn mapped_and_proxied_peers_mix_over_a_tiny_queue<B: Target>() {
    job::<B, _>(5, |r| {
        let builder =
            r.builder().collectives(1 << 18).pipeline(Pipeline::new(40_000, 2)).queue_depth(2);
        let buffer = r.build(builder.unmappable(if r.rank == 0 { &[1, 3] } else { &[] }));
        let proxied: Vec<_> =
            (0..5).filter(|&peer| buffer.ranks()[&peer].route == Route::Proxy).collect();
        assert_eq!(proxied, [&[1, 3][..], &[0], &[], &[0], &[]][r.rank]);
        sum_repeatedly(r, &buffer, &[5, 100_000], &PUSH_ALGORITHMS, 12);
        crate::pipeline::pass_round_the_ring(r, &buffer, 10_000, 2, 5);
    });
}

#[test]
fn a_pair_whose_writes_get_lost_is_proxied_both_ways() {
    job::<Host, _>(3, |r| {
        let builder = r.builder().collectives(1 << 18);
        let buffer = r.build(builder.lost_writes(if r.rank == 2 { &[0] } else { &[] }));
        let proxied = (0..3).filter(|&peer| buffer.ranks()[&peer].route == Route::Proxy);
        assert_eq!(Vec::from_iter(proxied), [&[2][..], &[], &[0]][r.rank]);
        assert!(!buffer.is_all_mapped().unwrap());
        sum_repeatedly(r, &buffer, &[5, 100_000], &PUSH_ALGORITHMS, 2);
    });
}

fn more_than_eight_ranks<B: Target>() {
    job::<B, _>(9, |r| {
        sum_repeatedly(r, &r.build(r.builder().collectives(1 << 20)), &[33, 50_000], &ALGORITHMS, 5)
    });
}

fn disagreements_name_both_sides<B: Target>() {
    type Deviation<B> = fn(&Rank<B>, &ElasticBuffer<B>) -> Result<()>;
    let cases: [(&str, Deviation<B>); 7] = [
        ("of 1001 i32", |r, b| {
            b.all_reduce_in_place(r.tensor(&[0i32; 1001]), ReduceOp::Sum, r.call())
        }),
        ("of 0 i32", |r, b| b.all_reduce_in_place(r.tensor(&[0i32; 0]), ReduceOp::Sum, r.call())),
        ("of 900000 i32", |r, b| {
            b.all_reduce_in_place(r.tensor(&vec![0i32; 900_000]), ReduceOp::Sum, r.call())
        }),
        ("of 1000 f32", |r, b| {
            b.all_reduce_in_place(r.tensor(&[0f32; 1000]), ReduceOp::Sum, r.call())
        }),
        ("max of", |r, b| b.all_reduce_in_place(r.tensor(&[0i32; 1000]), ReduceOp::Max, r.call())),
        ("two-shot-pull", |r, b| {
            b.all_reduce_in_place(
                r.tensor(&[0i32; 1000]),
                ReduceOp::Sum,
                r.call().algorithm(Algorithm::TwoShotPull),
            )
        }),
        ("barrier", |r, b| b.barrier(r.call())),
    ];
    for (theirs, deviate) in cases {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().collectives(1 << 16));
            let usual =
                || buffer.all_reduce_in_place(r.tensor(&[0i32; 1000]), ReduceOp::Sum, r.call());
            let call = if r.rank == 2 { deviate(r, &buffer) } else { usual() };
            let message = assert_kind!(r.finish(&buffer, call), CallMismatch { .. }).to_string();
            assert!(
                [theirs, "sum of 1000 i32", "rank 2"].iter().all(|part| message.contains(part)),
                "{message}"
            );
            assert_eq!(buffer.completed(Channel::Collectives), Ok(0));
        });
    }
}

fn symmetric_tensors_must_be_at_the_same_offset<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 16).heap(1 << 20));
        let mut tensor = buffer.alloc::<i32>(200_000).unwrap();
        buffer.copy_from_host(&pattern(200_000, r.rank), &mut tensor, r.call()).unwrap();
        let mut half = tensor.slice_mut(r.rank * 100_000..(r.rank + 1) * 100_000).unwrap();
        let call = buffer.all_reduce_in_place(
            &mut half,
            ReduceOp::Sum,
            r.call().algorithm(Algorithm::TwoShotPull),
        );
        let message = assert_kind!(r.finish(&buffer, call), CallMismatch { .. }).to_string();
        assert!(message.contains("offset 0") && message.contains("offset 400000"), "{message}");
        r.host_sync();
        let mut expected = pattern(200_000, r.rank);
        expected[r.rank * 100_000..][..100_000].fill(-1);
        assert!(r.peek::<i32>(&buffer, &tensor, 200_000) == expected, "a peer wrote it");
    });
}

fn a_refusal_reaches_the_other_ranks<B: Target>() {
    type Mistake<B> = fn(&Rank<B>, &ElasticBuffer<B>) -> Result<()>;
    let cases: [(&str, Mistake<B>); 6] = [
        ("8 i32 and 9 i32", |r, b| {
            b.all_reduce(r.tensor(&[0i32; 8]), r.tensor(&[0i32; 9]), ReduceOp::Sum, r.call())
        }),
        ("no bit-or of f32", |r, b| {
            b.all_reduce_in_place(r.tensor(&[0f32; 8]), ReduceOp::BitOr, r.call())
        }),
        ("num_sms", |r, b| b.barrier(r.call().num_sms(0))),
        ("overlap", |r, b| {
            let tensor = r.tensor(&[0i32; 9]);
            b.all_reduce(
                &raw::<B, i32>(tensor, 0, 8),
                &mut raw::<B, i32>(tensor, 1, 8),
                ReduceOp::Sum,
                r.call(),
            )
        }),
        ("marked symmetric", |r, b| {
            b.all_reduce_in_place(
                &mut raw::<B, i32>(r.tensor(&[0; 8]), 0, 8).symmetric(),
                ReduceOp::Sum,
                r.call(),
            )
        }),
        ("0x0 is not", |r, b| {
            // SAFETY: the call refuses the address before it uses it.
            let mut null = unsafe { RawTensor::new(std::ptr::null_mut(), 8, DType::I32) };
            b.all_reduce_in_place(&mut null, ReduceOp::Sum, r.call())
        }),
    ];
    for (cause, mistake) in cases {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().collectives(1 << 16));
            let usual =
                || buffer.all_reduce_in_place(r.tensor(&[0i32; 8]), ReduceOp::Sum, r.call());
            let call = if r.rank == 1 { mistake(r, &buffer) } else { usual() };
            let error = assert_kind!(r.finish(&buffer, call), InvalidArgument { .. });
            assert!(error.rank() == Some(1) && error.to_string().contains(cause), "{error}");
            assert_eq!(buffer.barrier(r.call()), Err(error), "the error lasts");
        });
    }
}

fn pulling_from_a_proxied_peer_is_refused<B: Target>() {
    for algorithm in [Algorithm::OneShotPull, Algorithm::TwoShotPull] {
        job::<B, _>(2, |r| {
            let buffer = r.build(r.builder().collectives(1 << 16).transport(Transport::Proxy));
            let call = r.call().algorithm(algorithm);
            assert_kind!(
                buffer.all_reduce_in_place(r.tensor(&[1.0f32]), ReduceOp::Sum, call),
                NeedsMappedPeers { .. }
            );
        });
    }
}

fn two_streams_on_one_buffer_are_ordered<B: Target>() {
    const LEN: usize = 100_000;
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 20).num_sms(8));
        let mut tensors: Vec<_> =
            (0..20).map(|i| r.tensor(&pattern(LEN, 2 * i + r.rank))).collect();
        r.host_sync();
        // The ranks change streams at different calls.
        for (i, tensor) in tensors.iter_mut().enumerate() {
            let stream = if i / (1 + r.rank) % 2 == 0 { &r.stream } else { &r.other_stream };
            buffer.all_reduce_in_place(*tensor, ReduceOp::Sum, B::call(stream)).unwrap();
        }
        buffer.synchronize(B::call(&r.other_stream)).unwrap();
        for (i, tensor) in tensors.into_iter().enumerate() {
            assert!(
                r.read::<i32>(&buffer, tensor, LEN) == sum_of_patterns(LEN, [2 * i, 2 * i + 1]),
                "call {i}"
            );
        }
    });
}

fn two_buffers_run_side_by_side<B: Target>() {
    job::<B, _>(2, |r| {
        let buffers = [(); 2].map(|()| r.build(r.builder().collectives(1 << 16).num_sms(8)));
        let mut tensors = [0, 2].map(|salt| r.tensor(&pattern(50_000, salt + r.rank)));
        std::thread::scope(|scope| {
            for (i, ((buffer, tensor), stream)) in
                buffers.iter().zip(&mut tensors).zip([&r.stream, &r.other_stream]).enumerate()
            {
                // The ranks start the two in opposite orders.
                let late = i == r.rank;
                scope.spawn(move || {
                    pause(if late { 30 } else { 0 });
                    buffer.all_reduce_in_place(*tensor, ReduceOp::Sum, B::call(stream)).unwrap();
                    buffer.synchronize(B::call(stream)).unwrap();
                });
            }
        });
        for (tensor, salt) in tensors.into_iter().zip([0, 2]) {
            assert!(
                r.read::<i32>(&buffers[0], tensor, 50_000)
                    == sum_of_patterns(50_000, [salt, salt + 1])
            );
        }
    });
}

fn a_blocking_barrier_waits_for_the_last_rank<B: Target>() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    for transport in TRANSPORTS {
        let arrived = AtomicUsize::new(0);
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().transport(transport));
            pause(30 * r.rank as u64);
            arrived.fetch_add(1, SeqCst);
            buffer.barrier_blocking(r.call()).unwrap();
            assert_eq!(arrived.load(SeqCst), 3);
        });
    }
}
