//! Dispatch and combine that are refused or fail.

use std::time::Duration;

use elastic_buffer::moe::*;
use elastic_buffer::*;

use crate::harness::*;
use crate::moe::{HIDDEN, Layer, MAX_TOKENS, build, ids};

on_both_back_ends!(
    a_bad_id_names_its_token_and_releases_the_peers,
    one_token_over_capacity_releases_the_peers,
    an_output_that_is_too_small_is_an_error,
    mistakes_on_one_rank_are_named_on_all,
    a_corrupt_handle_stays_in_bounds,
    a_rank_that_never_dispatches_is_named,
    an_empty_symmetric_output_is_still_symmetric,
);

const SHAPE: (usize, usize, usize) = (6, 2, HIDDEN);

/// The error that ends the buffer, which a rank that is itself done may hear of a little later.
fn final_error<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>, call: Result<()>) -> Result<()> {
    r.finish(buffer, call).and_then(|()| buffer.barrier_blocking(r.call()))
}

fn a_bad_id_names_its_token_and_releases_the_peers<B: Target>() {
    // The larger batch is marked by a kernel of its own.
    for (bad, top_k) in [(6, 2), (-2, 2), (i32::MAX, 8)] {
        job::<B, _>(3, |r| {
            let (buffer, mut all) = (build(r, Transport::Auto), ids(MAX_TOKENS, top_k, 6, r.rank));
            all[77 * top_k + 1] = if r.rank == 1 { bad } else { 0 };
            let layer = Layer::new(r, &buffer, &all, (6, top_k, HIDDEN));
            let (counts, offsets) = (r.tensor(&[9i32; 2]), r.tensor(&[9i32; 3]));
            let output = DispatchOut::new(layer.rows, HIDDEN)
                .ids(layer.row_ids)
                .counts(counts)
                .offsets(offsets);
            // Rank 1 comes last, so that the others' calls are accepted.
            r.host_sync();
            pause(if r.rank == 1 { 200 } else { 0 });
            let call = buffer.dispatch(
                &layer.routing,
                layer.handle,
                DispatchIn::new(layer.x, HIDDEN).ids(layer.ids),
                output,
                r.call(),
            );
            let error = assert_kind!(r.finish(&buffer, call), BadExpert { token: 77, id, num_experts: 6, .. } if *id == i64::from(bad));
            assert_eq!(error.rank(), Some(1));
            if r.rank == 1 {
                assert_eq!(
                    (r.peek::<i32>(&buffer, counts, 2), r.peek::<i32>(&buffer, offsets, 3)),
                    (vec![0; 2], vec![0; 3])
                );
                assert!(
                    r.peek::<i32>(&buffer, layer.row_ids, layer.max_rows)
                        == vec![-1; layer.max_rows]
                );
            }
        });
    }
}

fn one_token_over_capacity_releases_the_peers<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = build(r, Transport::Auto);
        let mut layer = Layer::new(r, &buffer, &ids(MAX_TOKENS, 2, 6, 0), SHAPE);
        layer.routing = Routing::new(MAX_TOKENS + r.rank / 2, 6, 2).grouped(2);
        let call = layer.run(r, &buffer);
        let error = assert_kind!(
            r.finish(&buffer, call),
            TooManyTokens { num_tokens: 301, limit: 300, .. }
        );
        assert_eq!(error.rank(), Some(2));
    });
}

fn an_output_that_is_too_small_is_an_error<B: Target>() {
    for (symmetric, grouped) in [(false, false), (true, false), (false, true), (true, true)] {
        job::<B, _>(2, |r| {
            let buffer = build(r, Transport::Auto);
            let layer = Layer::new(r, &buffer, &[5; 20], SHAPE);
            let routing = if grouped { layer.routing } else { Routing::new(10, 6, 2) };
            let mut whole = buffer.alloc::<f32>(20 * HIDDEN).unwrap();
            buffer.copy_from_host(&[7f32; 20 * HIDDEN], &mut whole, r.call()).unwrap();
            // SAFETY: it is within the tensor.
            let short = unsafe { RawTensor::new(whole.as_ptr().cast(), 19 * HIDDEN, DType::F32) };
            let mut short = if symmetric { short.symmetric() } else { short };
            let (input, output) = (
                DispatchIn::new(layer.x, HIDDEN).ids(layer.ids),
                DispatchOut::new(&mut short, HIDDEN),
            );
            let call = buffer.dispatch(&routing, layer.handle, input, output, r.call());
            assert_kind!(
                final_error(r, &buffer, call),
                TooFewRows { operation: Operation::Dispatch, peer: 1, rows: 20, room: 19, .. }
            );
            r.host_sync();
            let found = r.peek::<f32>(&buffer, &whole, 20 * HIDDEN);
            let (within, beyond) = found.split_at(19 * HIDDEN);
            assert!(beyond == [7.0; HIDDEN] && (r.rank == 0 || within.iter().all(|x| x.is_nan())));
        });
    }
}

fn mistakes_on_one_rank_are_named_on_all<B: Target>() {
    type Mistake<B> = fn(&Rank<B>, &ElasticBuffer<B>, &mut Layer<B>) -> Result<()>;
    fn with<B: Target>(
        r: &Rank<B>,
        buffer: &ElasticBuffer<B>,
        layer: &mut Layer<B>,
        routing: Routing,
    ) -> Result<()> {
        layer.routing = routing;
        layer.run(r, buffer)
    }
    let cases: [(&str, Mistake<B>); 13] = [
        ("top_k must be 1 to 32", |r, b, l| with(r, b, l, Routing::new(4, 6, 33))),
        ("no batch 2", |r, b, l| with(r, b, l, l.routing.batch(2))),
        ("do not fit in the ranks' 4 slots", |r, b, l| {
            with(r, b, l, l.routing.experts_per_rank(2))
        }),
        ("needs a handle of", |r, b, l| with(r, b, l, l.routing.experts_per_rank(500))),
        ("rows must have 96 elements or more", |r, b, l| {
            l.x = r.tensor(&[0f32; 95]);
            l.run(r, b)
        }),
        ("exceeds the MoE's max_row_bytes", |r, b, l| {
            l.hidden += 1;
            l.run(r, b)
        }),
        ("rows of 48 bytes of f32", |r, b, l| {
            l.hidden /= 2;
            l.run(r, b)
        }),
        ("exact sums", |r, b, l| with(r, b, l, l.routing.exact_sums())),
        ("out of order", |r, b, l| l.dispatch_send(r, b).and_then(|()| l.dispatch_send(r, b))),
        ("no dispatch with this routing has filled", |r, b, l| l.combine_send(r, b)),
        ("no dispatch with this routing has filled", |r, b, l| {
            b.dispatch_send(&l.routing, l.handle, DispatchIn::new(l.x, HIDDEN), r.call())
        }),
        ("puts expert 1 in slot 6", |r, b, l| {
            let input =
                DispatchIn::new(l.x, HIDDEN).ids(l.ids).placement(r.tensor(&[0, 6, 2, 3, 4, 5]));
            b.dispatch_send(&l.routing, l.handle, input, r.call())
        }),
        ("quantising needs bf16", |r, b, l| {
            b.dispatch_send(
                &l.routing,
                l.handle,
                DispatchIn::new(l.x, HIDDEN).ids(l.ids).quantize(Scaling::Tight),
                r.call(),
            )
        }),
    ];
    for (cause, mistake) in cases {
        job::<B, _>(2, |r| {
            let buffer = build(r, Transport::Auto);
            let mut layer = Layer::new(r, &buffer, &[0, 1, 2, 3, 4, 5, 0, 5], SHAPE);
            let call =
                if r.rank == 1 { mistake(r, &buffer, &mut layer) } else { layer.run(r, &buffer) };
            let message = final_error(r, &buffer, call).unwrap_err().to_string();
            assert!(message.contains(cause), "{cause}: {message}");
        });
    }
}

fn a_corrupt_handle_stays_in_bounds<B: Target>() {
    for salt in 0..8 {
        job::<B, _>(2, |r| {
            let buffer = build(r, Transport::Auto);
            let mut layer = Layer::new(r, &buffer, &ids(40, 2, 6, r.rank), SHAPE);
            layer.check(r, &buffer);
            // Overwrites all but the handle's check words, with numbers from tiny to huge.
            let len = buffer.moe_handle_len(&layer.routing).unwrap();
            let mut words: Vec<_> =
                pattern(len, salt).iter().map(|x| x.wrapping_mul(*x) >> (4 * salt)).collect();
            words[..2].copy_from_slice(&r.read::<i32>(&buffer, layer.handle, len)[..2]);
            buffer.copy_from_host(&words, layer.handle, r.call()).unwrap();
            let guarded = r.tensor(&[7f32; 3 * 100 * HIDDEN]);
            let mut rows = raw::<B, f32>(guarded, 100 * HIDDEN, 100 * HIDDEN);
            r.host_sync();
            let call = match salt % 2 {
                0 => layer.combine_send(r, &buffer).and_then(|()| layer.combine_recv(r, &buffer)),
                _ => buffer.dispatch(
                    &layer.routing,
                    layer.handle,
                    DispatchIn::new(layer.x, HIDDEN),
                    DispatchOut::new(&mut rows, HIDDEN),
                    r.call(),
                ),
            };
            assert_kind!(
                final_error(r, &buffer, call),
                InvalidArgument { .. } | ErrorKind::TooFewRows { .. }
            );
            let after = r.peek::<f32>(&buffer, guarded, 300 * HIDDEN);
            assert!(after[..100 * HIDDEN].iter().chain(&after[200 * HIDDEN..]).all(|&x| x == 7.0));
        });
    }
}

fn a_rank_that_never_dispatches_is_named<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = build(r, Transport::Auto);
        let mut layer = Layer::new(r, &buffer, &[0, 5], SHAPE);
        layer.check(r, &buffer);
        r.host_sync();
        buffer.set_timeout(Duration::from_millis(200));
        if r.rank != 1 {
            let call = layer.dispatch(r, &buffer);
            assert_kind!(
                r.finish(&buffer, call),
                Timeout { operation: Operation::Dispatch, sequence: 1, peer: 1, .. }
            );
        }
        r.host_sync();
    });
}

fn an_empty_symmetric_output_is_still_symmetric<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, routing) = (build(r, Transport::Auto), Routing::new(1, 2, 1));
        let handle = r.tensor(&vec![0i32; buffer.moe_handle_len(&routing).unwrap()]);
        let (x, to_rank_0) = (r.tensor(&[r.rank as f32; HIDDEN]), r.tensor(&[0i32]));
        let mut rows = buffer.alloc::<f32>(2 * HIDDEN).unwrap();
        let mut used = rows.slice_mut(0..[2 * HIDDEN, 0][r.rank]).unwrap();
        let (input, output) =
            (DispatchIn::new(x, HIDDEN).ids(to_rank_0), DispatchOut::new(&mut used, HIDDEN));
        buffer.dispatch(&routing, handle, input, output, r.call()).unwrap();
        let found = r.read::<f32>(&buffer, &rows, 2 * HIDDEN);
        assert!(r.rank == 1 || found == [[0.0; HIDDEN], [1.0; HIDDEN]].concat());
    });
}
