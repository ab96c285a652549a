//! All-reduce fused with RMSNorm.

use elastic_buffer::*;
use half::{bf16, f16};

use crate::harness::*;

/// How to narrow and widen a type, and its tolerance.
pub type Format<T> = (fn(f32) -> T, fn(T) -> f32, f64);

on_both_back_ends!(
    a_known_row_has_a_known_norm,
    every_algorithm_gives_the_same_bits_close_to_f64,
    rows_that_differ_or_do_not_fit_are_named,
);

const EPSILON: f32 = 1e-6;

fn a_known_row_has_a_known_norm<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 16));
        let (residual, weight, output) =
            (r.tensor(&[1f32, -1.0, 0.0, 0.0]), r.tensor(&[2f32, 3.0]), r.tensor(&[9f32; 4]));
        let input = r.tensor(&[[1f32, -3.0, 0.0, 0.0], [1.0, 1.0, 0.0, 0.0]][r.rank]);
        buffer
            .all_reduce_rms_norm(input, output, RmsNorm::new(residual, weight, 7.0), r.call())
            .unwrap();
        assert_eq!(r.read::<f32>(&buffer, residual, 4), [3.0, -3.0, 0.0, 0.0]);
        assert_eq!(r.read::<f32>(&buffer, output, 4), [1.5, -2.25, 0.0, 0.0]);
    });
}

/// `narrow` and `widen` convert `T`, whose results may be off by `tolerance` of their size.
pub fn normalise<B: Target, T: Element + Default + PartialEq>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    (tokens, hidden): (usize, usize),
    algorithms: &[Algorithm],
    (narrow, widen, tolerance): Format<T>,
) {
    let len = tokens * hidden;
    let values = |len, salt| -> Vec<T> {
        pattern(len, salt)
            .iter()
            .map(|x| narrow((x.wrapping_mul(x | 1) >> 20) as f32 / 999.0))
            .collect()
    };
    let (inputs, before, weights) = (
        Vec::from_iter((0..buffer.num_ranks()).map(|rank| values(len, rank))),
        values(len, 50 + r.rank),
        values(hidden, 99),
    );
    let sum = |i: usize| widen(narrow(inputs.iter().map(|input| widen(input[i])).sum()));
    let after: Vec<_> = (0..len).map(|i| narrow(sum(i) + widen(before[i]))).collect();

    let (input, weight) = (r.tensor(&inputs[r.rank]), r.tensor(&weights));
    let [mut a, mut b] = [(); 2].map(|()| buffer.alloc::<T>(len).unwrap());
    buffer.copy_from_host(&inputs[r.rank], &mut a, r.call()).unwrap();
    let mut results = Vec::new();
    for &algorithm in algorithms {
        let (call, [first, second, output]) =
            (r.call().algorithm(algorithm), [(); 3].map(|()| r.tensor(&before)));
        buffer.copy_from_host(&before, &mut b, r.call()).unwrap();
        buffer
            .all_reduce_rms_norm(input, output, RmsNorm::new(first, weight, EPSILON), call)
            .unwrap();
        buffer
            .all_reduce_rms_norm(&a, &mut b, RmsNorm::new(second, weight, EPSILON), call)
            .unwrap();
        assert!(
            [first, second].iter().all(|found| r.read::<T>(buffer, &**found, len) == after),
            "{tokens} x {hidden} by {algorithm}"
        );
        results.extend([r.read::<T>(buffer, output, len), r.read(buffer, &b, len)]);
    }
    assert!(results.iter().all(|result| *result == results[0]), "{tokens} x {hidden}");
    for (row, result) in after.chunks(hidden).zip(results[0].chunks(hidden)) {
        let wide = |x: T| f64::from(widen(x));
        let root = (row.iter().map(|&x| wide(x).powi(2)).sum::<f64>() / hidden as f64
            + f64::from(EPSILON))
        .sqrt();
        for i in 0..hidden {
            let exact = wide(row[i]) / root * wide(weights[i]);
            assert!(
                (wide(result[i]) - exact).abs() <= tolerance * exact.abs() + 1e-7,
                "{tokens} x {hidden}"
            );
        }
    }
}

pub const BF16: Format<bf16> = (bf16::from_f32, bf16::to_f32, 1.0 / 250.0);

fn every_algorithm_gives_the_same_bits_close_to_f64<B: Target>() {
    for (n, transport) in
        [(2, Transport::Auto), (3, Transport::Auto), (4, Transport::Auto), (3, Transport::Proxy)]
    {
        job::<B, _>(n, |r| {
            let buffer =
                r.build(r.builder().collectives(1 << 18).heap(4 << 20).transport(transport));
            normalise(r, &buffer, (131, 7168), &[Algorithm::Auto], BF16);
            for shape in [(0, 8), (1, 1), (3, 7), (1, 7168), (37, 2056), (2, 20_001), (2, 40_000)] {
                normalise(r, &buffer, shape, algorithms(transport), BF16);
            }
            normalise(
                r,
                &buffer,
                (5, 1027),
                algorithms(transport),
                (f16::from_f32, f16::to_f32, 1.0 / 2000.0),
            );
            normalise(r, &buffer, (70, 1024), algorithms(transport), (f32::from, f32::from, 1e-6));
        });
    }
}

fn rows_that_differ_or_do_not_fit_are_named<B: Target>() {
    for (rows, epsilon, words) in [
        ([4, 6], 0.0, ["rows of 4", "rows of 6"]),
        ([5, 5], 0.0, ["5 f32", "12 f32"]),
        ([4, 4], f32::NAN, ["epsilon", "NaN"]),
    ] {
        job::<B, _>(2, |r| {
            let buffer = r.build(r.builder().collectives(1 << 16));
            let [input, output, residual, weight] =
                [12, 12, 12, rows[r.rank]].map(|len| r.tensor(&vec![1f32; len]));
            let call = buffer.all_reduce_rms_norm(
                input,
                output,
                RmsNorm::new(residual, weight, epsilon),
                r.call(),
            );
            let message = r.finish(&buffer, call).unwrap_err().to_string();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        });
    }
}
