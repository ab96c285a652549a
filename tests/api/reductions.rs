//! Reductions of every type and operation, against plain Rust.

use std::fmt::Debug;

use elastic_buffer::float8::{F8E4M3, F8E5M2};
use elastic_buffer::half::{bf16, f16};
use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    integers_have_every_operation,
    floats_have_products_and_factors,
    truth_values_are_logical,
    every_pair_of_8_bit_floats_rounds_to_nearest_even,
    a_factor_in_memory_is_read_on_each_replay,
    what_has_no_meaning_is_refused,
);

const RANKS: usize = 3;

fn build<B: Target>(r: &Rank<B>, transport: Transport) -> ElasticBuffer<B> {
    r.build(r.builder().collectives(96 << 10).transport(transport))
}

/// Checks all three reducing collectives on `value(rank, index)`, whose result is `expected(index)`.
fn check<B: Target, T: Element + Default + PartialEq + Debug>(
    (r, buffer): (&Rank<B>, &ElasticBuffer<B>),
    (op, factor): (ReduceOp, Option<T>),
    value: impl Fn(usize, usize) -> T,
    expected: impl Fn(usize) -> T,
) {
    let call = || factor.into_iter().fold(r.call(), Call::factor);
    for shard in [5, 9001] {
        let len = RANKS * shard;
        // The tensor begins one element into its allocation.
        let padded = r.tensor(&Vec::from_iter((0..=len).map(|i| value(r.rank, i.max(1) - 1))));
        let input = raw::<B, T>(padded, 1, len);
        let wanted = Vec::from_iter((0..len).map(&expected));
        let [all, rooted] = [(); 2].map(|()| r.tensor(&vec![T::default(); len]));
        let part = r.tensor(&vec![T::default(); shard]);
        buffer.all_reduce(&input, all, op, call()).unwrap();
        buffer.reduce_scatter(&input, part, op, Along::flat(), call()).unwrap();
        buffer.reduce_into(&input, rooted, op, 1, call()).unwrap();
        let what = format!("{op} of {len} {}", T::DTYPE);
        assert!(r.read::<T>(buffer, all, len) == wanted, "{what}");
        assert!(r.read::<T>(buffer, part, shard) == wanted[r.rank * shard..][..shard], "{what}");
        assert!(r.rank != 1 || r.read::<T>(buffer, rooted, len) == wanted, "{what}");
    }
}

fn bits(rank: usize, index: usize) -> u64 {
    let mixed = (index as u64 * 8 + rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

fn integers_have_every_operation<B: Target>() {
    use ReduceOp::*;
    macro_rules! check_types {
        ($on:expr, $($type:ty),*) => {$(
            let value = |rank, index| (bits(rank, index) >> (64 - <$type>::BITS)) as $type;
            let all = |index| (0..RANKS).map(move |rank| value(rank, index));
            let operations: [(_, fn($type, $type) -> $type); 7] = [
                (Sum, <$type>::wrapping_add),
                (Prod, <$type>::wrapping_mul),
                (Min, Ord::min),
                (Max, Ord::max),
                (BitAnd, |a, b| a & b),
                (BitOr, |a, b| a | b),
                (BitXor, |a, b| a ^ b),
            ];
            for (op, combine) in operations {
                check($on, (op, None), value, |index| all(index).reduce(combine).unwrap());
            }
            let average = |index| (all(index).map(i128::from).sum::<i128>() / 3) as $type;
            check($on, (Avg, None), value, average);
            let factor = |rank| value(rank, usize::MAX / 16);
            let scaled = |index| all(index).zip(0..).map(|(it, rank)| it.wrapping_mul(factor(rank)));
            let sum = |index| scaled(index).fold(0, <$type>::wrapping_add);
            check($on, (Sum, Some(factor($on.0.rank))), value, sum);
        )*};
    }
    job::<B, _>(RANKS, |r| {
        let buffer = build(r, Transport::Auto);
        check_types!((r, &buffer), i8, u8, i16, u16, i32, u32, i64, u64);
        let buffer = build(r, Transport::Proxy);
        check_types!((r, &buffer), u16);
    });
}

fn floats_have_products_and_factors<B: Target>() {
    macro_rules! check_type {
        ($on:expr, $wide:ty, $narrow:expr, $widen:expr) => {
            let value = |rank, index| $narrow((bits(rank, index) >> 44) as $wide / 3e5 - 1.7);
            let all = |index| (0..RANKS).map(move |rank| -> $wide { $widen(value(rank, index)) });
            check($on, (ReduceOp::Prod, None), value, |index| {
                $narrow(all(index).product::<$wide>())
            });
            let factor = |rank| value(rank, usize::MAX / 16);
            let scaled = |index| all(index).zip(0..).map(|(it, rank)| it * $widen(factor(rank)));
            let sum = |index| $narrow(scaled(index).sum::<$wide>());
            check($on, (ReduceOp::Sum, Some(factor($on.0.rank))), value, sum);
        };
    }
    for transport in TRANSPORTS {
        job::<B, _>(RANKS, |r| {
            let buffer = build(r, transport);
            check_type!((r, &buffer), f32, f16::from_f32, f16::to_f32);
            check_type!((r, &buffer), f32, bf16::from_f32, bf16::to_f32);
            check_type!((r, &buffer), f32, f32::from, f32::from);
            check_type!((r, &buffer), f64, f64::from, f64::from);
        });
    }
}

fn truth_values_are_logical<B: Target>() {
    use ReduceOp::*;
    job::<B, _>(RANKS, |r| {
        let buffer = build(r, Transport::Auto);
        // Any byte but 0 is true.
        let value = |rank: usize, index: usize| Bool((index >> rank & 1) as u8 * (2u8 << rank));
        let count = |index: usize| (index % 8).count_ones();
        for op in [Sum, Max, BitOr, Prod, Min, BitAnd, BitXor] {
            let expected = |index| match op {
                Sum | Max | BitOr => count(index) > 0,
                BitXor => count(index) % 2 == 1,
                _ => count(index) == 3,
            };
            check((r, &buffer), (op, None), value, |index| expected(index).into());
        }
    });
}

/// The value of each byte as an 8-bit float with this many bits after the point.
fn float8_values(mantissa: i32) -> Vec<f32> {
    let bias = (1 << (6 - mantissa)) - 1;
    let value = |byte: i32| {
        let (exponent, fraction) = ((byte & 0x7f) >> mantissa, byte % (1 << mantissa));
        let magnitude = match (mantissa, byte & 0x7f) {
            (2, 0x7c) => f32::INFINITY,
            (2, 0x7d..) | (3, 0x7f) => f32::NAN,
            _ if exponent == 0 => fraction as f32 * 2f32.powi(1 - bias - mantissa),
            _ => (fraction + (1 << mantissa)) as f32 * 2f32.powi(exponent - bias - mantissa),
        };
        if byte < 0x80 { magnitude } else { -magnitude }
    };
    (0..256).map(value).collect()
}

/// The nearest of `values`, or of two the one with the even byte. A finite value stays finite.
fn nearest(values: &[f32], exact: f32) -> f32 {
    let finite = (0..0x80).filter(|&byte| values[byte].is_finite());
    let distance = |byte: usize| (f64::from(values[byte]) - f64::from(exact.abs())).abs();
    let byte =
        finite.min_by(|&a, &b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2))));
    if exact.is_finite() { values[byte.unwrap()].copysign(exact) } else { exact }
}

fn every_pair_of_8_bit_floats_rounds_to_nearest_even<B: Target>() {
    const LEN: usize = 1 << 16;
    type Combine = fn(f32, f32) -> f32;
    let operations: [(_, Combine); 4] = [
        (ReduceOp::Sum, |a, b| a + b),
        (ReduceOp::Prod, |a, b| a * b),
        (ReduceOp::Avg, |a, b| (a + b) / 2.0),
        (ReduceOp::Max, |a, b| if b > a || b.is_nan() { b } else { a }),
    ];
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        for (dtype, mantissa) in [(F8E4M3::DTYPE, 3), (F8E5M2::DTYPE, 2)] {
            let values = float8_values(mantissa);
            for (op, combine) in operations {
                let bytes = r.tensor(&Vec::from_iter((0..LEN).map(|i| (i >> (8 * r.rank)) as u8)));
                // SAFETY: the tensor is never freed, and is used on one stream.
                let mut tensor = unsafe { RawTensor::new(B::address(bytes).cast(), LEN, dtype) };
                buffer.all_reduce_in_place(&mut tensor, op, r.call()).unwrap();
                let results = r.read::<u8>(&buffer, bytes, LEN);
                for i in (r.rank..LEN).step_by(2) {
                    let (a, b, got) =
                        (values[i % 256], values[i / 256], values[results[i] as usize]);
                    let wanted = nearest(&values, combine(a, b));
                    let is_same =
                        got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan());
                    assert!(is_same, "the {op} of the {dtype} {a} and {b} is {wanted}, not {got}");
                }
            }
        }
    });
}

fn a_factor_in_memory_is_read_on_each_replay<B: Target>() {
    job::<B, _>(RANKS, |r| {
        let buffer = r.build_for_graphs(r.builder().collectives(1 << 20));
        let (input, output) = (r.tensor(&[2f32; 6000]), r.tensor(&[0f32; 1000 * RANKS]));
        let (factor, sizes) = (r.tensor(&[0f32]), [0, 3000, 3000]);
        let call = r.call().factor_at(raw::<B, f32>(factor, 0, 1));
        let mut shard = raw::<B, f32>(output, 0, sizes[r.rank]);
        let graph = B::capture(&r.stream, || {
            let along = Along::flat().uneven(&sizes);
            buffer.reduce_scatter(input, &mut shard, ReduceOp::Sum, along, call).unwrap();
        });
        r.host_sync();
        for round in 1..5 {
            buffer.copy_from_host(&[(round * r.rank) as f32], factor, r.call()).unwrap();
            graph();
            let sums = r.read::<f32>(&buffer, &shard, sizes[r.rank]);
            assert!(sums == vec![6.0 * round as f32; sizes[r.rank]]);
        }
    });
}

fn what_has_no_meaning_is_refused<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let refusal = |outcome: Result<()>| {
            let text = r.finish(&buffer, outcome).unwrap_err().to_string();
            r.host_sync();
            buffer.recover().unwrap();
            text
        };
        let (floats, truths) = (r.tensor(&[1f32; 4]), r.tensor(&[Bool(1); 4]));
        let mut reduce = |op, call| refusal(buffer.all_reduce_in_place(floats, op, call));
        for (text, wanted) in [
            (reduce(ReduceOp::BitOr, r.call()), "no bit-or of f32"),
            (reduce(ReduceOp::Max, r.call().factor(2f32)), "not for the max of f32"),
            (reduce(ReduceOp::Sum, r.call().factor(2f64)), "must be 1 f32, not 1 f64"),
            (
                reduce(ReduceOp::Sum, [r.call(), r.call().factor(2f32)][r.rank]),
                "pre-multiplied sum",
            ),
            (
                refusal(buffer.all_reduce_in_place(truths, ReduceOp::Avg, r.call())),
                "no avg of bool",
            ),
        ] {
            assert!(text.contains(wanted), "{text}");
        }
    });
}
