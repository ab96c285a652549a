//! Dictionaries and objects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use elastic_buffer::dict::*;
use elastic_buffer::*;
use float8::F8E4M3;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::harness::*;

on_both_back_ends!(
    a_dictionary_describes_itself_and_goes_in_pieces,
    a_broadcast_reaches_every_rank,
    any_serde_value_is_an_object,
    ranks_that_both_send_first_finish,
    calls_on_a_channel_keep_their_order,
    a_dropped_handle_completes_and_is_reaped,
    values_come_before_the_tensors,
    a_sender_keeps_to_its_limits_and_nothing_changes,
    a_receiver_refuses_what_is_past_its_limits,
    a_plain_message_is_no_dictionary,
    a_sender_that_is_silent_or_gone_is_named,
    a_handle_outlives_an_abort_and_its_buffer,
);

fn build<B: Target>(r: &Rank<B>, slot_bytes: usize, transport: Transport) -> ElasticBuffer<B> {
    let buffer = r.build(
        r.builder()
            .pipeline(Pipeline::new(slot_bytes, 2))
            .collectives(1 << 18)
            .transport(transport),
    );
    r.host_sync();
    buffer
}

/// A dictionary with every kind of value, and tensors of about `len` elements.
fn sample<B: Target>(r: &Rank<B>, len: usize, salt: usize) -> Dict<B> {
    let mut dict = Dict::new();
    dict.insert("z hidden", r.array(&pattern(3 * len, salt), &[len, 3]));
    dict.insert("a host", Array::host(pattern(len, salt + 1), &[1, len]).unwrap());
    dict.insert("empty", r.array::<f32>(&[], &[4, 0]));
    dict.insert("mask", r.array(&[true, false, true].map(Bool::from), &[3]));
    dict.insert("fp8", Array::host(vec![F8E4M3::from_bits(0x7e)], &[]).unwrap());
    dict.insert(
        "json",
        json!({"é\"\n": [1, -2.5, null, {"big": u64::MAX}], "text": "x".repeat(len)}),
    );
    dict.insert("nested", vec![Value::from(salt), r.array(&[-1i8, salt as i8], &[2]).into()]);
    dict
}

#[track_caller]
fn check<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    dict: &Dict<B>,
    len: usize,
    salt: usize,
) {
    assert!(
        format!("{dict:?}") == format!("{:?}", sample(r, len, salt)),
        "keys, order, shapes and values"
    );
    let array = |key| dict.array(key).unwrap();
    assert!(r.read::<i32>(buffer, array("z hidden"), 3 * len) == pattern(3 * len, salt));
    assert!(array("a host").as_slice::<i32>().unwrap() == pattern(len, salt + 1));
    assert_kind!(array("a host").as_slice::<u32>(), InvalidArgument { .. });
    assert_eq!(r.read::<Bool>(buffer, array("mask"), 3), [Bool(1), Bool(0), Bool(1)]);
    assert_eq!(array("fp8").as_slice::<F8E4M3>().unwrap()[0].to_bits(), 0x7e);
    let Some(Value::List(nested)) = dict.get("nested") else { panic!() };
    let Value::Array(inner) = &nested[1] else { panic!() };
    assert_eq!(r.read::<i8>(buffer, inner, 2), [-1, salt as i8]);
}

fn a_dictionary_describes_itself_and_goes_in_pieces<B: Target>() {
    for (slot_bytes, len, transport) in [
        (70, 300, Transport::Auto),
        (1 << 18, 100_000, Transport::Auto),
        (5000, 4000, Transport::Proxy),
    ] {
        job::<B, _>(2, |r| {
            let buffer = build(r, slot_bytes, transport);
            for (salt, len) in [0, 5, len].into_iter().enumerate() {
                if r.rank == salt % 2 {
                    buffer.send_dict(&sample(r, len, salt), r.next(), r.call()).unwrap();
                    buffer.send_dict(&Dict::new(), r.next(), r.call()).unwrap();
                } else {
                    check(r, &buffer, &buffer.recv_dict(r.next(), r.call()).unwrap(), len, salt);
                    assert!(buffer.recv_dict(r.next(), r.call()).unwrap().is_empty());
                }
            }
            buffer.barrier_blocking(r.call()).unwrap();
        });
    }
}

fn a_broadcast_reaches_every_rank<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = build(r, 64, transport);
            for (root, len) in [(0, 3), (2, 70_000)] {
                let dict = (r.rank == root).then(|| sample(r, len, root));
                check(
                    r,
                    &buffer,
                    &buffer.broadcast_dict(dict.as_ref(), root, r.call()).unwrap(),
                    len,
                    root,
                );
                let mut pending = buffer.ibroadcast_dict(dict, root, r.call()).unwrap();
                let text =
                    buffer.broadcast_object(Some(&format!("from {}", r.rank)), root, r.call());
                assert!(text.unwrap() == format!("from {root}") && pending.is_done());
                check(r, &buffer, pending.wait().unwrap(), len, root);
            }
            r.host_sync();
            assert_kind!(buffer.broadcast_dict(None, 1, r.call()), InvalidArgument { .. });
        });
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Request {
    Step { tokens: Vec<u32>, by_pair: BTreeMap<(u8, i64), Option<String>>, wide: u128, limit: f32 },
    Deeper(Box<Request>),
    Stop,
}

fn any_serde_value_is_an_object<B: Target>() {
    let by_pair = BTreeMap::from([((1, -1), None), ((2, 0), Some("ü".into()))]);
    let step = Request::Step {
        tokens: (0..9000).collect(),
        by_pair,
        wide: u128::MAX,
        limit: f32::INFINITY,
    };
    let deep = (0..70).fold(Request::Stop, |inner, _| Request::Deeper(Box::new(inner)));
    job::<B, _>(2, |r| {
        let buffer = build(r, 4096, Transport::Auto);
        if r.rank == 0 {
            [&step, &deep, &step, &Request::Stop]
                .iter()
                .for_each(|value| buffer.send_object(value, 1, r.call()).unwrap());
        } else {
            assert_eq!(buffer.recv_object::<Request>(0, r.call()).unwrap(), step);
            assert_kind!(buffer.recv_object::<Request>(0, r.call()), OverLimit { limit: 64, .. });
            assert_kind!(buffer.recv_object::<String>(0, r.call()), BadMessage { .. });
            assert_eq!(buffer.recv_object::<Request>(0, r.call()).unwrap(), Request::Stop);
        }
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn both_send_first<B: Target>(r: &Rank<B>, transport: Transport) {
    let (buffer, peer) = (build(r, 1 << 16, transport), r.next());
    let mut sending = buffer.isend_dict(sample(r, 50_000, r.rank), peer, r.call()).unwrap();
    pause(20);
    assert!(!sending.is_done(), "it is far larger than the window");
    r.host_sync();
    let mut receiving = buffer.irecv_dict(peer, r.call()).unwrap();
    for _ in 0..2 {
        check(r, &buffer, sending.wait().unwrap(), 50_000, r.rank);
        check(r, &buffer, receiving.wait().unwrap(), 50_000, peer);
    }
    assert!(sending.is_done() && receiving.is_done());
}

fn ranks_that_both_send_first_finish<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(2, |r| both_send_first(r, transport));
    }
}

fn calls_on_a_channel_keep_their_order<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, plain) = (build(r, 1024, Transport::Auto), r.tensor(&pattern(9, r.rank)));
        if r.rank == 0 {
            (0..3).for_each(|salt| {
                drop(buffer.isend_dict(sample(r, 500, salt), 1, r.call()).unwrap())
            });
            buffer.pp_send(plain, 1, r.call()).unwrap();
            buffer.send_object("last", 1, r.call()).unwrap();
        } else {
            let pending = [(); 2].map(|()| buffer.irecv_dict(0, r.call()).unwrap());
            let third = buffer.recv_dict(0, r.call()).unwrap();
            buffer.pp_recv(plain, 0, r.call()).unwrap();
            assert_eq!(buffer.recv_object::<String>(0, r.call()).unwrap(), "last");
            let dicts =
                pending.into_iter().map(|pending| pending.into_dict().unwrap()).chain([third]);
            dicts.enumerate().for_each(|(salt, dict)| check(r, &buffer, &dict, 500, salt));
            assert!(r.read::<i32>(&buffer, plain, 9) == pattern(9, 0));
        }
        buffer.destroy().unwrap();
    });
}

fn a_dropped_handle_completes_and_is_reaped<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, 1024, Transport::Auto);
        if r.rank == 1 {
            r.host_sync();
            drop(buffer.irecv_dict(0, r.call()).unwrap());
            let dict = buffer.recv_dict(0, r.call()).unwrap();
            return assert!(
                r.read::<i32>(&buffer, dict.array("x").unwrap(), 9000) == pattern(9000, 1)
            );
        }
        let tensor = Arc::new(raw::<B, i32>(r.tensor(&pattern(9000, 1)), 0, 9000));
        for _ in 0..2 {
            let dict = Dict::from_iter([("x", Array::device(tensor.clone(), &[9000]).unwrap())]);
            drop(buffer.isend_dict(dict, 1, r.call()).unwrap());
        }
        buffer.synchronize(r.call()).unwrap();
        assert_eq!(Arc::strong_count(&tensor), 3, "both are kept while they are needed");
        r.host_sync();
        let start = Instant::now();
        while Arc::strong_count(&tensor) > 1 {
            assert!(start.elapsed() < Duration::from_secs(20), "they are never freed");
            buffer.synchronize(r.call()).unwrap();
            pause(1);
        }
    });
}

fn values_come_before_the_tensors<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, 1024, Transport::Proxy);
        let dict =
            Dict::from_iter([("x", Value::from(r.array(&[7, 8], &[2]))), ("step", 5.into())]);
        // To a proxied peer the header is a message too. Rank 0 sends it back first, and the tensor
        // later.
        if r.rank == 1 {
            buffer.send_dict(&dict, 0, r.call()).unwrap();
            let mut pending = buffer.irecv_dict(0, r.call()).unwrap();
            assert!(
                matches!(pending.get("step").unwrap(), Some(Value::Int(5))) && !pending.is_done()
            );
            r.host_sync();
            let Some(Value::Array(x)) = pending.get("x").unwrap() else { panic!() };
            assert_eq!(r.read::<i32>(&buffer, x, 2), [7, 8]);
            assert!(pending.get("absent").unwrap().is_none());
        } else {
            let (header, length, x) =
                (r.tensor(&[0u8; 1024]), r.tensor(&[0u64]), r.tensor(&[0; 2]));
            buffer.pp_recv_up_to(header, length, 1, r.call()).unwrap();
            buffer.pp_recv(x, 1, r.call()).unwrap();
            let header = raw::<B, u8>(header, 0, r.read::<u64>(&buffer, length, 1)[0] as usize);
            buffer.pp_send(&header, 1, r.call()).unwrap();
            r.host_sync();
            buffer.pp_send(x, 1, r.call()).unwrap();
        }
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn limited<B: Target>(r: &Rank<B>, strict: bool) -> ElasticBuffer<B> {
    let limits =
        if strict { Limits::default().max_total_tensor_bytes(100) } else { Limits::default() };
    r.build(r.builder().pipeline(Pipeline::new(1024, 4)).message_limits(limits))
}

fn a_sender_keeps_to_its_limits_and_nothing_changes<B: Target>() {
    job::<B, _>(1, |r| {
        let buffer = limited(r, true);
        let nested = (0..100).fold(Value::Null, |inner, _| vec![inner].into());
        for value in [r.array(&[0; 26], &[26]).into(), nested, "x".repeat(17 << 20).into()] {
            let dict = Dict::from_iter([("x", value)]);
            assert_kind!(buffer.send_dict(&dict, 0, r.call()), OverLimit { .. });
            assert_kind!(buffer.isend_dict(dict, 0, r.call()), OverLimit { .. });
        }
        assert_kind!(buffer.send_object(&1, 1, r.call()), RankOutOfRange { .. });
        assert_kind!(Array::<B>::host(vec![0; 6], &[2, 4]), InvalidArgument { .. });
        buffer.send_object(&1, 0, r.call()).unwrap();
        assert_eq!(buffer.recv_object::<u8>(0, r.call()), Ok(1));
        let too_deep = r.builder().message_limits(Limits::default().max_depth(257));
        assert_kind!(too_deep.size_hint(), InvalidArgument { .. });
    });
}

fn a_receiver_refuses_what_is_past_its_limits<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = limited(r, r.rank == 1);
        if r.rank == 0 {
            let _ =
                buffer.send_dict(&Dict::from_iter([("x", r.array(&[0; 26], &[26]))]), 1, r.call());
        }
        let error = assert_kind!(
            buffer.recv_dict(r.next(), r.call()),
            OverLimit { found: 104, limit: 100, .. }
        );
        assert_eq!(error.rank(), Some(1));
    });
}

fn a_plain_message_is_no_dictionary<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, peer, large) =
            (build(r, 8000, Transport::Proxy), r.next(), r.tensor(&pattern(2000, 1)));
        // A message that is too large to be a header stays queued.
        buffer.pp_send(large, peer, r.call()).unwrap();
        assert_kind!(buffer.recv_dict(peer, r.call()), SizeMismatch { sent_bytes: 8000, .. });
        buffer.pp_clear_error(peer, r.call()).unwrap();
        buffer.pp_recv(large, peer, r.call()).unwrap();
        buffer.barrier_blocking(r.call()).unwrap();
        r.host_sync();
        if r.rank == 0 {
            buffer.pp_send(r.tensor(&[1u8; 40]), 1, r.call()).unwrap();
        }
        assert_kind!(buffer.recv_dict(peer, r.call()), BadMessage { .. });
    });
}

fn a_sender_that_is_silent_or_gone_is_named<B: Target>() {
    for gone in [false, true] {
        job::<B, _>(2, |r| {
            let buffer = build(r, 64, Transport::Auto);
            if r.rank == 0 {
                buffer.send_object(&5, 1, r.call()).unwrap();
                let _kept = (!gone).then_some(buffer);
                return (r.host_sync(), r.host_sync()).0;
            }
            r.host_sync();
            buffer.set_timeout(Duration::from_millis(if gone { 20_000 } else { 50 }));
            assert_eq!(buffer.recv_object::<u8>(0, r.call()), Ok(5));
            let error = buffer.recv_dict(0, r.call()).unwrap_err();
            match (gone, error.kind()) {
                (true, ErrorKind::PeerLeft { peer: 0, .. })
                | (false, ErrorKind::Unresponsive { peer: 0, .. }) => r.host_sync(),
                _ => panic!("{error}"),
            }
        });
    }
}

#[test]
fn workers_await_the_slot_before_a_large_piece() {
    for transport in TRANSPORTS {
        job_on(vec![Host::new().coop_order(CoopOrder::Shuffled(1)); 2], |r| {
            both_send_first(r, transport)
        });
    }
}

fn a_handle_outlives_an_abort_and_its_buffer<B: Target>() {
    for abort in [true, false] {
        job::<B, _>(1, |r| {
            let buffer = build(r, 64, Transport::Auto);
            let mut pending = buffer.irecv_dict(0, r.call().no_deadline()).unwrap();
            if abort {
                buffer.abort();
            } else {
                drop(buffer);
            }
            assert_kind!(pending.get("x"), Aborted);
            assert_kind!(pending.wait(), Aborted);
        });
    }
}
