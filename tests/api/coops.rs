//! No kernel may depend on which of its coops run when, or on how many a rank has.

use elastic_buffer::*;

use crate::collectives::sum_repeatedly;
use crate::harness::*;
use crate::moe::{HIDDEN, Layer, MAX_TOKENS, ids};
use crate::norm::{BF16, normalise};
use crate::pipeline::{exchange_small_for_large, pass_round_the_ring};
use crate::sharded::{exchange, gather_and_scatter};
use crate::windows::exchange_with_all;

fn everything<B: Target>(r: &Rank<B>, transport: Transport) {
    run_every_operation(r, r.builder().num_sms([1, 3, 7][r.rank]), transport);
}

/// For a job of three ranks.
pub fn run_every_operation<B: Target>(
    r: &Rank<B>,
    builder: Builder<'_, B>,
    transport: Transport,
) -> ElasticBuffer<B> {
    let builder = builder.collectives(3 << 19).heap(1 << 20).pipeline(Pipeline::new(1 << 20, 2));
    let builder = builder.moe(Moe::new(MAX_TOKENS, 4 * HIDDEN)).messages(3 << 19);
    let buffer = r.build(builder.transport(transport));
    sum_repeatedly(r, &buffer, &[0, 31, 300, 400_001], algorithms(transport), 5);
    pass_round_the_ring(r, &buffer, 16_001, 2, 3);
    // To a proxied peer, this leaves in several chunks.
    pass_round_the_ring(r, &buffer, 250_001, 1, 1);

    exchange_small_for_large(r, &buffer);
    // ThreadSanitizer cannot follow a signal through the proxy. It would take two coops' turns in
    // one slot of staging for a race, so under it the messages take a proxied window's 4 slots once.
    let fits = cfg!(feature = "unstable-tsan") && transport != Transport::Auto;
    exchange_with_all(r, &buffer, if fits { &[3, 0, 40_000] } else { &[3, 300_000, 0, 40_000] });
    for tokens in [MAX_TOKENS, 5] {
        Layer::new(r, &buffer, &ids(tokens, 8, 20, r.rank), (20, 8, HIDDEN)).check(r, &buffer);
    }

    for shape in [(1, &[40; 3][..], 1), (9, &[4000; 3], 1), (2, &[5, 90_000, 0], 1)] {
        gather_and_scatter(r, &buffer, shape, algorithms(transport));
    }
    exchange(r, &buffer, |from, to| from * to * 50_000, Algorithm::Auto);
    for shape in [(3, 64), (50, 4100)] {
        normalise(r, &buffer, shape, algorithms(transport), BF16);
    }

    const LEN: usize = 250_001;
    let mut tensor = buffer.alloc::<i32>(LEN).unwrap();
    for &algorithm in algorithms(transport) {
        buffer.copy_from_host(&pattern(LEN, r.rank), &mut tensor, r.call()).unwrap();
        buffer
            .all_reduce_in_place(&mut tensor, ReduceOp::Sum, r.call().algorithm(algorithm))
            .unwrap();
        assert!(r.read::<i32>(&buffer, &tensor, LEN) == sum_of_patterns(LEN, 0..3));
    }

    let into = r.tensor(&[0i32; 9000]);
    buffer
        .send_recv(r.tensor(&pattern(9000, r.rank)), r.next(), into, r.previous(), r.call())
        .unwrap();
    assert!(r.read::<i32>(&buffer, into, 9000) == pattern(9000, r.previous()));
    buffer
}

fn with_order(order: CoopOrder) {
    for transport in TRANSPORTS {
        job_on(vec![Host::new().coop_order(order); 3], |r| everything(r, transport));
    }
}

#[test]
fn one_coop_at_a_time_in_any_order() {
    (0..3).map(CoopOrder::Shuffled).for_each(with_order);
}

#[test]
fn all_coops_at_once() {
    with_order(CoopOrder::Concurrent);
}

/// A root waits for no peer's data, so its coops can be a whole lap of the workspace apart.
#[test]
fn a_slow_coop_cannot_undo_a_later_tiles_consumed_signal() {
    const LEN: usize = 700;
    let rounds = if cfg!(feature = "unstable-tsan") { 30 } else { 3000 };
    for transport in TRANSPORTS {
        job_on(vec![Host::new().coop_order(CoopOrder::Concurrent); 3], |r| {
            let buffer = r.build(r.builder().collectives(3 << 10).transport(transport).num_sms(4));
            for round in 0..rounds {
                let mut tensor = pattern(LEN, round + r.rank);
                buffer.broadcast(&mut tensor, round % 3, r.call()).unwrap();
                assert!(tensor == pattern(LEN, round + round % 3));
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn unequal_budgets_on_a_gpu() {
    for transport in TRANSPORTS {
        job::<Cuda, _>(3, |r| everything(r, transport));
    }
}

#[cfg(feature = "unstable-tsan")]
#[test]
fn the_sanitizer_reports_a_weakened_signal() {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "pipeline::host::rings_of_any_size_keep_their_order"])
        .env("EBUF_TEST_WEAKEN_SIGNALS", "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && report.contains("ThreadSanitizer: data race"), "{report}");
}
