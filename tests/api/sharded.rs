//! All-gather, reduce-scatter, broadcast, reduce and all-to-all.

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    any_dimension_is_gathered_and_scattered,
    uneven_shards_are_gathered_and_scattered,
    a_shard_may_lie_in_the_whole,
    any_rank_can_be_the_root,
    each_pair_has_its_own_split,
    bytes_of_any_length_are_gathered,
    more_than_eight_ranks_gather_and_scatter,
    a_shape_that_does_not_divide_is_named,
    shapes_that_differ_are_both_named,
    uneven_shards_that_differ_are_both_named,
);

pub const DIRECTIONS: [Algorithm; 3] =
    [Algorithm::Auto, Algorithm::OneShotPush, Algorithm::OneShotPull];

fn directions(transport: Transport) -> &'static [Algorithm] {
    &DIRECTIONS[..if transport == Transport::Auto { 3 } else { 2 }]
}

fn build<B: Target>(r: &Rank<B>, transport: Transport) -> ElasticBuffer<B> {
    r.build(r.builder().collectives(1 << 17).heap(2 << 20).transport(transport))
}

/// A rank's shard of a whole tensor of `[outer, sum of sizes, inner]`.
fn shard(whole: &[i32], sizes: &[usize], inner: usize, rank: usize) -> Vec<i32> {
    let (start, row) =
        (sizes[..rank].iter().sum::<usize>() * inner, sizes.iter().sum::<usize>() * inner);
    whole
        .chunks(row.max(1))
        .flat_map(|row| row[start..start + sizes[rank] * inner].to_vec())
        .collect()
}

/// Gathers and scatters `[outer, sizes, inner]`, on plain and on symmetric tensors.
pub fn gather_and_scatter<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    (outer, sizes, inner): (usize, &[usize], usize),
    algorithms: &[Algorithm],
) {
    let (n, total) = (sizes.len(), sizes.iter().sum());
    let (len, shapes) =
        (outer * total * inner, [sizes[r.rank], total].map(|size| [outer, size, inner]));
    let even = sizes.iter().all(|&size| size == sizes[0]);
    let [of_shard, of_whole] = [(1, &shapes[0]), (-2, &shapes[1])].map(|(dim, shape)| {
        if even { Along::dim(dim, shape) } else { Along::dim(dim, shape).uneven(sizes) }
    });
    let (whole, sum) = (pattern(len, 77), shard(&sum_of_patterns(len, 0..n), sizes, inner, r.rank));
    let (ours, addends) =
        (r.tensor(&shard(&whole, sizes, inner, r.rank)), r.tensor(&pattern(len, r.rank)));
    let mut symmetric = buffer.alloc::<i32>(len).unwrap();
    for &algorithm in algorithms {
        let (call, case) = (
            r.call().algorithm(algorithm),
            format!("{outer} x {sizes:?} x {inner} by {algorithm}"),
        );
        let (gathered, scattered) =
            (r.tensor(&vec![0; len]), [(); 2].map(|()| r.tensor(&vec![0; sum.len()])));
        buffer.all_gather(ours, gathered, of_shard, call).unwrap();
        buffer.reduce_scatter(addends, scattered[0], ReduceOp::Sum, of_whole, call).unwrap();
        buffer.copy_from_host(&pattern(len, r.rank), &mut symmetric, r.call()).unwrap();
        buffer.reduce_scatter(&symmetric, scattered[1], ReduceOp::Sum, of_whole, call).unwrap();
        buffer.all_gather(ours, &mut symmetric, of_shard, call).unwrap();
        assert!(r.read::<i32>(buffer, gathered, len) == whole, "{case}");
        assert!(r.read::<i32>(buffer, &symmetric, len) == whole, "{case}");
        assert!(
            scattered.iter().all(|scattered| r.read::<i32>(buffer, &**scattered, sum.len()) == sum),
            "{case}"
        );
    }
}

fn any_dimension_is_gathered_and_scattered<B: Target>() {
    for (n, transport) in
        [(1, Transport::Auto), (3, Transport::Auto), (4, Transport::Auto), (3, Transport::Proxy)]
    {
        job::<B, _>(n, |r| {
            let buffer = build(r, transport);
            for (outer, size, inner) in [
                (1, 0, 1),
                (0, 5, 1),
                (1, 1, 1),
                (1, 128, 1),
                (4, 8, 4),
                (9, 1, 1),
                (700, 3, 1),
                (40, 67, 1),
                (3, 70, 128),
                (1, 30_001, 1),
            ] {
                gather_and_scatter(
                    r,
                    &buffer,
                    (outer, &vec![size; n], inner),
                    directions(transport),
                );
            }
        });
    }
}

fn uneven_shards_are_gathered_and_scattered<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = build(r, transport);
            for (outer, sizes, inner) in [
                (1, [1, 0, 2], 1),
                (1, [0, 40_000, 7], 1),
                (50, [1, 2, 3], 2),
                (7, [65, 900, 0], 4),
            ] {
                gather_and_scatter(r, &buffer, (outer, &sizes, inner), directions(transport));
            }
        });
    }
}

fn more_than_eight_ranks_gather_and_scatter<B: Target>() {
    job::<B, _>(9, |r| {
        let buffer = build(r, Transport::Auto);
        gather_and_scatter(r, &buffer, (2, &[6; 9], 1), &DIRECTIONS);
        gather_and_scatter(
            r,
            &buffer,
            (1, &Vec::from_iter((0..9).map(|rank| 500 * rank)), 1),
            &DIRECTIONS,
        );
    });
}

fn a_shard_may_lie_in_the_whole<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = build(r, Transport::Auto);
        for (len, algorithm) in [4, 20_000].into_iter().flat_map(|len| DIRECTIONS.map(|a| (len, a)))
        {
            let (tensor, call) =
                (r.tensor(&pattern(3 * len, r.rank)), r.call().algorithm(algorithm));
            let (mut whole, mut ours) =
                (raw::<B, i32>(tensor, 0, 3 * len), raw::<B, i32>(tensor, r.rank * len, len));
            buffer.reduce_scatter(&whole, &mut ours, ReduceOp::Sum, Along::flat(), call).unwrap();
            buffer.all_gather(&ours, &mut whole, Along::flat(), call).unwrap();
            assert!(r.read::<i32>(&buffer, tensor, 3 * len) == sum_of_patterns(3 * len, 0..3));
        }
    });
}

fn any_rank_can_be_the_root<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = build(r, transport);
            for (len, root) in [(0, 0), (1, 2), (77, 1), (50_001, 2)] {
                let mut symmetric = buffer.alloc::<i32>(len).unwrap();
                for &algorithm in directions(transport) {
                    let (plain, call) =
                        (r.tensor(&pattern(len, r.rank)), r.call().algorithm(algorithm));
                    buffer.copy_from_host(&pattern(len, r.rank), &mut symmetric, r.call()).unwrap();
                    buffer.reduce(plain, ReduceOp::Sum, root, call).unwrap();
                    buffer.reduce(&mut symmetric, ReduceOp::Sum, root, call).unwrap();
                    let sum = sum_of_patterns(len, 0..3);
                    let kept = if r.rank == root { sum.clone() } else { pattern(len, r.rank) };
                    assert!(
                        r.read::<i32>(&buffer, plain, len) == kept
                            && r.read::<i32>(&buffer, &symmetric, len) == kept
                    );
                    buffer.broadcast(plain, root, call).unwrap();
                    buffer.broadcast(&mut symmetric, root, call).unwrap();
                    assert!(
                        r.read::<i32>(&buffer, plain, len) == sum
                            && r.read::<i32>(&buffer, &symmetric, len) == sum
                    );
                }
            }
            r.host_sync();
            assert_kind!(
                buffer.broadcast(r.tensor(&[0u8]), 3, r.call()),
                RankOutOfRange { given: 3, .. }
            );
        });
    }
}

/// An all-to-all in which rank `a` sends `len(a, b)` elements to rank `b`.
pub fn exchange<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    len: impl Fn(usize, usize) -> usize,
    algorithm: Algorithm,
) {
    let ranks = || 0..buffer.num_ranks();
    let part = |from, to| pattern(len(from, to), 100 * from + to);
    let input = r.tensor(&ranks().flat_map(|to| part(r.rank, to)).collect::<Vec<_>>());
    let expected: Vec<_> = ranks().flat_map(|from| part(from, r.rank)).collect();
    let (output, call) = (r.tensor(&vec![0; expected.len()]), r.call().algorithm(algorithm));
    if ranks().all(|a| ranks().all(|b| len(a, b) == len(0, 0))) {
        buffer.all_to_all(input, output, call).unwrap();
    } else {
        let (sent, received): (Vec<_>, Vec<_>) =
            ranks().map(|peer| (len(r.rank, peer), len(peer, r.rank))).unzip();
        buffer.all_to_all_uneven(input, &sent, output, &received, call).unwrap();
    }
    assert!(r.read::<i32>(buffer, output, expected.len()) == expected);
}

fn each_pair_has_its_own_split<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(4, |r| {
            let buffer = build(r, transport);
            for &algorithm in directions(transport) {
                for len in [0, 3, 20_000] {
                    exchange(r, &buffer, |_, _| len, algorithm);
                }
                exchange(r, &buffer, |from, to| (from * 7 + to * 3) % 5 * 1001, algorithm);
                // The other ranks cannot know how many tiles this takes.
                exchange(
                    r,
                    &buffer,
                    |from, to| if (from, to) == (2, 1) { 70_000 } else { 0 },
                    algorithm,
                );
            }
        });
    }
}

fn bytes_of_any_length_are_gathered<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        for (rows, run) in [(1, 1), (1, 13), (5, 3), (5, 6), (3, 257), (1, 70_001)] {
            let whole: Vec<_> =
                pattern(rows * 2 * run, 1).iter().map(|&x| (x >> 8) as u8).collect();
            let ours: Vec<_> =
                whole.chunks(run).skip(r.rank).step_by(2).flatten().copied().collect();
            // One rank's output is off alignment.
            let framed = r.tensor(&vec![7u8; whole.len() + 2]);
            let mut output = raw::<B, u8>(framed, r.rank, whole.len());
            buffer
                .all_gather(r.tensor(&ours), &mut output, Along::dim(-1, &[rows, run]), r.call())
                .unwrap();
            assert!(
                r.read::<u8>(&buffer, framed, whole.len() + 2)
                    == [&vec![7; r.rank], &whole, &vec![7; 2 - r.rank]].map(Vec::as_slice).concat()
            );
        }
    });
}

/// The message of the error that ends the buffer.
fn refusal<B: Target>(
    n: usize,
    call: impl Fn(&Rank<B>, &ElasticBuffer<B>) -> Result<()> + Sync,
) -> Vec<String> {
    job::<B, _>(n, |r| {
        let buffer = build(r, Transport::Auto);
        let outcome = r.finish(&buffer, call(r, &buffer));
        outcome.and_then(|()| buffer.barrier_blocking(r.call())).unwrap_err().to_string()
    })
}

#[track_caller]
fn assert_all_say(messages: &[String], words: &[&str]) {
    assert!(
        messages.iter().all(|message| words.iter().all(|word| message.contains(word))),
        "{messages:?}"
    );
}

fn a_shape_that_does_not_divide_is_named<B: Target>() {
    let scatter = |along: Along<'static>, len: usize| {
        refusal::<B>(3, move |r, buffer| {
            buffer.reduce_scatter(
                r.tensor(&[0; 24]),
                r.tensor(&vec![0; len]),
                ReduceOp::Sum,
                along,
                r.call(),
            )
        })
    };
    assert_all_say(&scatter(Along::dim(-1, &[3, 8]), 8), &["[3, 8]", "3 ranks"]);
    assert_all_say(&scatter(Along::dim(-3, &[3, 8]), 8), &["no dimension -3"]);
    assert_all_say(&scatter(Along::dim(0, &[3, 9]), 8), &["27", "24"]);
    assert_all_say(&scatter(Along::flat(), 7), &["gives 8", "has 7"]);
    assert_all_say(&scatter(Along::flat().uneven(&[8, 16]), 8), &["2 sizes for 3 ranks"]);
    assert_all_say(&scatter(Along::flat().uneven(&[usize::MAX, 25, 0]), 8), &["does not fit"]);
    let to_all = refusal::<B>(3, |r, buffer| {
        buffer.all_to_all(r.tensor(&[0; 7]), r.tensor(&[0; 7]), r.call())
    });
    assert_all_say(&to_all, &["7 elements", "3 ranks"]);
}

fn shapes_that_differ_are_both_named<B: Target>() {
    let messages = refusal::<B>(2, |r, buffer| {
        let along = Along::dim(1, [&[4, 6], &[6, 4]][r.rank]);
        buffer.all_gather(r.tensor(&[0; 24]), r.tensor(&[0; 48]), along, r.call())
    });
    assert_all_say(&messages, &["[4, 12]", "[6, 8]"]);
    let messages =
        refusal::<B>(2, |r, buffer| buffer.broadcast(r.tensor(&[0; 4]), r.rank, r.call()));
    assert_all_say(&messages, &["root 0", "root 1"]);
}

fn uneven_shards_that_differ_are_both_named<B: Target>() {
    let messages = refusal::<B>(2, |r, buffer| {
        let sizes = [[3, 7], [4, 6]][r.rank];
        buffer.all_gather(
            r.tensor(&vec![0u8; sizes[r.rank]]),
            r.tensor(&[0u8; 10]),
            Along::flat().uneven(&sizes),
            r.call(),
        )
    });
    assert_all_say(&messages, &["3 bytes, and expecting 7", "6 bytes, and expecting 4"]);
    let messages = refusal::<B>(2, |r, buffer| {
        let (sent, received) = ([[1, 5], [2, 1]][r.rank], [[1, 2], [4, 1]][r.rank]);
        let [input, output] = [sent, received].map(|lens| r.tensor(&vec![0u8; lens.iter().sum()]));
        buffer.all_to_all_uneven(input, &sent, output, &received, r.call())
    });
    assert_all_say(&messages, &["5 bytes, and expecting 2", "2 bytes, and expecting 4"]);
}
