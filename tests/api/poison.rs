//! The outputs of a failed or skipped operation have all-one bits.

use std::time::Duration;

use elastic_buffer::moe::{DispatchIn, DispatchOut};
use elastic_buffer::*;

use crate::harness::*;
use crate::moe::{HIDDEN, Layer, ids};
use crate::workload::{Topology, Workload};

on_both_back_ends!(
    every_collective_that_fails_or_is_skipped_poisons_its_output,
    a_receive_that_fails_or_is_skipped_poisons_its_tensor,
    a_failed_dispatch_poisons_all_but_its_counts,
    a_named_slot_never_shows_the_last_message_again,
    a_named_slot_written_out_of_turn_is_not_delivered,
    a_named_slot_is_not_written_under_the_proxy,
);

const BRIEF: Duration = Duration::from_millis(2);
const LONG: Duration = Duration::from_secs(20);

/// Rank 0 runs `alone` while the others make no call, so that its first wait fails. Then all
/// recover.
pub fn fail_alone<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>, alone: impl FnOnce()) {
    r.host_sync();
    if r.rank == 0 {
        buffer.set_timeout(BRIEF);
        alone();
        assert_kind!(buffer.synchronize(r.call()), Timeout { .. });
        buffer.set_timeout(LONG);
    }
    r.host_sync();
    buffer.recover().unwrap();
}

fn every_collective_that_fails_or_is_skipped_poisons_its_output<B: Target>() {
    for (topology, num_ranks) in [(Topology::Mapped, 2), (Topology::Hosts, 3)] {
        job::<B, _>(num_ranks, |r| {
            let buffer = topology.init(r);
            Workload::new(r, &buffer, topology, false).fail(&buffer);
        });
    }
}

#[test]
fn poison_does_not_depend_on_the_order_of_coops() {
    for order in [CoopOrder::Shuffled(1), CoopOrder::Concurrent] {
        job_on(vec![Host::new().coop_order(order); 2], |r| {
            let buffer = r.build_for_graphs(Topology::Mapped.configure(r.builder(), 0).num_sms(3));
            Workload::new(r, &buffer, Topology::Mapped, false).fail(&buffer);
        });
    }
}

fn a_receive_that_fails_or_is_skipped_poisons_its_tensor<B: Target>() {
    for topology in [Topology::Mapped, Topology::Proxy] {
        job::<B, _>(2, |r| {
            let buffer = topology.init(r);
            for (len, form) in [1, 4099, 30_001].into_iter().flat_map(|l| [(l, 0), (l, 1), (l, 2)])
            {
                let (framed, length) = (r.tensor(&vec![7u8; len + 2]), r.tensor(&[9u64]));
                let (into, sent) = (raw::<B, u8>(framed, 1, len), r.tensor(&vec![1u8; len]));
                let length = raw::<B, u64>(length, 0, 1);
                let receive = || match form {
                    0 => buffer.pp_recv(&mut { into }, r.next(), r.call()),
                    1 => buffer.pp_recv_up_to(&mut { into }, &mut { length }, r.next(), r.call()),
                    _ => buffer.send_recv(sent, r.next(), &mut { into }, r.next(), r.call()),
                };
                let graph = B::capture(&r.stream, || receive().unwrap());
                let expected = [vec![7], vec![0xff; len], vec![7]].concat();
                for first in [0, 1] {
                    fail_alone(r, &buffer, || {
                        for turn in first..first + 3 {
                            buffer
                                .copy_from_host(&vec![7u8; len], &mut { into }, r.call())
                                .unwrap();
                            buffer.copy_from_host(&[9u64], &mut { length }, r.call()).unwrap();
                            if turn % 2 == 0 {
                                graph()
                            } else {
                                drop(receive())
                            }
                            assert!(r.peek::<u8>(&buffer, framed, len + 2) == expected);
                            assert!(form != 1 || r.peek::<u64>(&buffer, &length, 1) == [0]);
                        }
                    });
                    // The send half of the fused call had room, and its message is whole.
                    if form == 2 && r.rank == 1 {
                        buffer.pp_recv(&mut { into }, 0, r.call()).unwrap();
                        assert!(r.read::<u8>(&buffer, &into, len) == vec![1; len]);
                    }
                }
            }
        });
    }
}

fn a_failed_dispatch_poisons_all_but_its_counts<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = crate::moe::build(r, Transport::Auto);
        let layer = Layer::new(r, &buffer, &ids(9, 2, 4, r.rank), (4, 2, HIDDEN));
        fail_alone(r, &buffer, || {
            for _ in 0..2 {
                let max_rows = layer.max_rows;
                let [rows, weights] =
                    [max_rows * HIDDEN, max_rows].map(|len| r.tensor(&vec![7f32; len]));
                let [row_ids, sources] = [max_rows; 2].map(|len| r.tensor(&vec![7; len]));
                let [counts, offsets, absent] = [2, 3, 1].map(|len| r.tensor(&vec![7; len]));
                let input = DispatchIn::new(layer.x, HIDDEN).ids(layer.ids).weights(layer.weights);
                let output = DispatchOut::new(rows, HIDDEN).weights(weights).ids(row_ids);
                let output = output.sources(sources).counts(counts).offsets(offsets).absent(absent);
                let _ = buffer.dispatch(&layer.routing, layer.handle, input, output, r.call());
                for (floats, len) in [(rows, max_rows * HIDDEN), (weights, max_rows)] {
                    assert!(r.peek::<f32>(&buffer, floats, len).iter().all(|x| x.to_bits() == !0));
                }
                let words = [(row_ids, max_rows, -1), (sources, max_rows, -1), (counts, 2, 0)];
                for (words, len, value) in
                    words.into_iter().chain([(offsets, 3, 0), (absent, 1, 0)])
                {
                    assert!(r.peek::<i32>(&buffer, words, len) == vec![value; len]);
                }
            }
        });
    });
}

/// A named slot's memory, for a caller's kernel in a graph.
fn slot_memory(address: *const i32, len: usize) -> RawTensor {
    // SAFETY: a named slot stays where it is while the buffer lives.
    unsafe { RawTensor::new(address.cast_mut().cast(), len, DType::I32) }
}

fn a_named_slot_never_shows_the_last_message_again<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let mut memory = None;
        let graph = B::capture(&r.stream, || {
            let slot = buffer.pp_wait::<i32>(0, 4, r.next(), r.call()).unwrap();
            memory = Some(slot_memory(slot.as_ptr(), 4));
            slot.release(r.call()).unwrap();
        });
        let mut slot = buffer.pp_acquire::<i32>(0, 4, r.next(), r.call()).unwrap();
        buffer.copy_from_host(&[5; 4], &mut slot, r.call()).unwrap();
        slot.commit(r.call()).unwrap();
        graph();
        assert_eq!(r.read::<i32>(&buffer, &memory.unwrap(), 4), [5; 4]);
        fail_alone(r, &buffer, || {
            graph();
            assert_eq!(r.peek::<i32>(&buffer, &memory.unwrap(), 4), [-1; 4]);
        });
    });
}

fn a_named_slot_written_out_of_turn_is_not_delivered<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let mut memory = None;
        let acquire = B::capture(&r.stream, || {
            let slot = buffer.pp_acquire::<i32>(0, 4, r.next(), r.call()).unwrap();
            memory = Some(slot_memory(slot.as_ptr(), 4));
            slot.commit(r.call()).unwrap();
        });
        r.host_sync();
        if r.rank == 0 {
            // The second wait fails, and the caller's kernel writes over the first message.
            buffer.set_timeout(BRIEF);
            for value in [5, 6] {
                acquire();
                buffer.copy_from_host(&[value; 4], &mut memory.unwrap(), r.call()).unwrap();
            }
            assert_kind!(buffer.status(), Timeout { .. });
            buffer.set_timeout(LONG);
        }
        r.host_sync();
        let queue = buffer.recover().unwrap().queues.remove(0);
        assert_eq!((queue.sent.named, queue.received.named), (vec![0], vec![0]));
        // `pp_set_config` refuses if a message is left.
        buffer.pp_set_config(64, 1).unwrap();
    });
}

fn a_named_slot_is_not_written_under_the_proxy<B: Target>() {
    const LEN: usize = 1 << 20;
    for transport in [Transport::Proxy, Transport::Tcp] {
        job::<B, _>(2, |r| {
            let pipeline = Pipeline::new(4 * LEN, 1).named_slots(1);
            let buffer = r.build_for_graphs(r.builder().pipeline(pipeline).transport(transport));
            let [first, second] = [5, 6].map(|value| vec![value; LEN]);
            let mut memory = None;
            let acquire = B::capture(&r.stream, || {
                let slot = buffer.pp_acquire::<i32>(0, LEN, r.next(), r.call()).unwrap();
                memory = Some(slot_memory(slot.as_ptr(), LEN));
            });
            r.host_sync();
            if r.rank == 0 {
                let mut slot = buffer.pp_acquire::<i32>(0, LEN, 1, r.call()).unwrap();
                buffer.copy_from_host(&first, &mut slot, r.call()).unwrap();
                buffer.set_timeout(Duration::from_nanos(1));
                // The next wait fails while the proxy is still carrying the message.
                slot.commit(r.call()).unwrap();
                acquire();
                buffer.copy_from_host(&second, &mut memory.unwrap(), r.call()).unwrap();
                assert_kind!(buffer.status(), Timeout { .. });
            } else if let Ok(slot) = buffer.pp_wait::<i32>(0, LEN, 0, r.call()) {
                let got = r.peek::<i32>(&buffer, &slot, LEN);
                assert!(got == first || got == vec![-1; LEN]);
            }
            r.host_sync();
        });
    }
}
