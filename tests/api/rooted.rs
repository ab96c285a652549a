//! Gather and scatter, and broadcast and reduce out of place.

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    every_root_and_size_works_apart_and_in_place,
    ranks_that_differ_in_the_root_or_the_length_are_told,
    the_root_s_tensors_must_fit,
);

const RANKS: usize = 3;

fn every_root_and_size_works_apart_and_in_place<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(RANKS, |r| {
            let buffer = r.build(r.builder().collectives(3 << 18).transport(transport));
            for (step, len) in [0, 1, 12, 1001, 4096, 200_000].into_iter().enumerate() {
                let (root, whole) = (step % RANKS, RANKS * len);
                let (ours, all) = (pattern(len, r.rank), (0..RANKS).map(|rank| pattern(len, rank)));
                let all = all.collect::<Vec<_>>().concat();
                let at_root =
                    |values: &[i32]| if r.rank == root { values.to_vec() } else { vec![] };
                let zeros = |len| r.tensor(&vec![0i32; len]);
                let (input, root_len) = (r.tensor(&ours), at_root(&ours).len());

                let [gathered, scattered, copied, reduced] =
                    [RANKS * root_len, len, len, root_len].map(zeros);
                buffer.gather(input, gathered, root, r.call()).unwrap();
                buffer.scatter(gathered, scattered, root, r.call()).unwrap();
                buffer.broadcast_into(r.tensor(&at_root(&ours)), copied, root, r.call()).unwrap();
                buffer.reduce_into(input, reduced, ReduceOp::Sum, root, r.call()).unwrap();
                assert!(r.read::<i32>(&buffer, gathered, RANKS * root_len) == at_root(&all));
                assert!(r.read::<i32>(&buffer, scattered, len) == ours);
                assert!(r.read::<i32>(&buffer, copied, len) == pattern(len, root));
                let sum = at_root(&sum_of_patterns(len, 0..RANKS));
                assert!(r.read::<i32>(&buffer, reduced, root_len) == sum);
                assert!(r.read::<i32>(&buffer, input, len) == ours);

                let mut values = vec![0; whole];
                values[r.rank * len..][..len].copy_from_slice(&ours);
                let tensor = r.tensor(&values);
                let mut shard = raw::<B, i32>(tensor, r.rank * len, len);
                let mut tensor = raw::<B, i32>(tensor, 0, whole);
                buffer.gather(&shard, &mut tensor, root, r.call()).unwrap();
                buffer.scatter(&tensor, &mut shard, root, r.call()).unwrap();
                let wanted = if r.rank == root { all } else { values };
                assert!(r.read::<i32>(&buffer, &tensor, whole) == wanted);
            }
        });
    }
}

fn ranks_that_differ_in_the_root_or_the_length_are_told<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 20));
        let (input, output) = (r.tensor(&[1i32; 4]), r.tensor(&[0i32; 8]));
        let outcome = r.finish(&buffer, buffer.gather(input, output, r.rank, r.call()));
        let text = assert_kind!(outcome, CallMismatch { .. }).to_string();
        assert!(text.contains("gather(8 i32") && text.contains("with root 1"), "{text}");
        assert_eq!(r.peek::<i32>(&buffer, output, 8), [-1; 8]);
        buffer.recover().unwrap();

        let (len, whole) = (4 - r.rank, r.tensor(&[1i32; 8]));
        let shard = r.tensor(&vec![0i32; len]);
        let outcome = r.finish(&buffer, buffer.scatter(whole, shard, 0, r.call()));
        assert_kind!(outcome, CallMismatch { .. });
        assert_eq!(r.peek::<i32>(&buffer, shard, len), vec![-1; len]);
    });
}

fn the_root_s_tensors_must_fit<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().collectives(1 << 20));
        let tensor = r.tensor(&[0i32; 16]);
        for (start, len, wanted) in [(8, 7, "needs 8 at the root, not 7"), (1, 8, "partly overlap")]
        {
            let (input, mut output) =
                (raw::<B, i32>(tensor, 0, 4), raw::<B, i32>(tensor, start, len));
            let outcome = r.finish(&buffer, buffer.gather(&input, &mut output, 0, r.call()));
            // The other rank has only to send, and hears of the refusal at the latest afterwards.
            let error = outcome.err().unwrap_or_else(|| eventually(|| buffer.status().err()));
            assert!(error.to_string().contains(wanted), "{error}");
            buffer.recover().unwrap();
        }
    });
}
