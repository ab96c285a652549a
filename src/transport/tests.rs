//! Tests of the decoder on arbitrary bytes, and of whole proxies over sockets.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::sockopt;

use super::frame::{BadFrame, Decoder, Header, Kind, NO_SIGNAL};
use super::link::Links;
use super::null::{PART_BYTES, enqueue, proxy_state};
use super::proxy::{FrameHandler, Proxy, ProxyState};
use super::tcp;
use crate::base::ErrorKind;
use crate::device::SharedMemory;
use crate::memory::Span;
use crate::protocol::abi::{CONTROL, PIPELINE};

const PART: u64 = PART_BYTES as u64;

fn contents(segment: &SharedMemory) -> Vec<u8> {
    // SAFETY: all of the segment, while nothing writes it.
    unsafe { std::slice::from_raw_parts(segment.pointer(0, 0), segment.bytes()) }.to_vec()
}

fn range(segment: &SharedMemory, span: Span) -> std::ops::Range<usize> {
    let start = (span.address - segment.address()) as usize;
    start..start + span.bytes
}

fn write(region: usize, offset: u64, bytes: u64, signal: u32) -> Header {
    Header {
        region: region as u8,
        offset,
        bytes,
        signal,
        value: 7,
        ..Header::control(Kind::Write, 1, 0)
    }
}

/// Rank 0's result and state after it has decoded `stream` from rank 1, in pieces of these sizes.
fn decode(stream: &[u8], pieces: &[usize]) -> (Result<(), BadFrame>, Arc<ProxyState>) {
    let state = Arc::new(proxy_state(0, 3, drop).unwrap());
    let (mut handler, mut decoder, mut rest) =
        (FrameHandler::new(state.clone()), Decoder::new(1), stream);
    let feed = |&size: &usize| {
        let piece = rest.split_off(..size.min(rest.len())).filter(|piece| !piece.is_empty())?;
        Some(decoder.feed(piece, &mut handler))
    };
    let outcome = pieces.iter().cycle().map_while(feed).collect();
    (outcome, state)
}

fn near_a_limit() -> impl Strategy<Value = u64> {
    prop_oneof![0..40u64, PART - 40..PART + 40, u64::MAX - 40..=u64::MAX, any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default()
    })]

    #[test]
    fn frames_decode_alike_however_the_stream_is_split(
        writes in vec((1..5usize, 0..PART - 300, vec(any::<u8>(), 0..300), 0..100u32), 1..12),
        pieces in vec(1..200usize, 1..6),
    ) {
        let frames = writes.iter().map(|(region, offset, data, word)| {
            [&write(*region, *offset, data.len() as u64, 8 * word).encode()[..], data].concat()
        });
        let (outcome, state) = decode(&frames.collect::<Vec<_>>().concat(), &pieces);
        let (segment, parts) = (&state.segment, state.peer_routes[1].parts.unwrap());
        let mut expected = vec![0; segment.bytes()];
        for (region, offset, data, word) in &writes {
            expected[range(segment, parts.inbox[*region])][*offset as usize..][..data.len()]
                .copy_from_slice(data);
            expected[range(segment, parts.inbox[CONTROL])][8 * *word as usize] = 7;
        }
        prop_assert!(outcome.is_ok() && contents(segment) == expected);
    }

    #[test]
    fn no_bytes_write_outside_their_senders_inboxes(
        frames in vec(
            (
                (0..6u8, 0..4u8, 0..2u8, 0..7u8),
                near_a_limit(), near_a_limit(), near_a_limit(), vec(1..=255u8, 0..80),
            ),
            1..4,
        ),
    ) {
        let encode = |((kind, source, target, region), offset, bytes, signal, data): (
            (u8, u8, u8, u8),
            _,
            _,
            u64,
            Vec<u8>,
        )| {
            let mut encoded = write(0, offset, bytes, signal as u32).encode();
            encoded[..4].copy_from_slice(&[
                kind * (kind % 2),
                source.min(2) | 1 >> source,
                target * (kind / 5),
                region,
            ]);
            [&encoded[..], &data].concat()
        };
        let (_, state) = decode(&frames.into_iter().flat_map(encode).collect::<Vec<_>>(), &[61]);
        let mut found = contents(&state.segment);
        for span in state.peer_routes[1].parts.unwrap().inbox {
            found[range(&state.segment, span)].fill(0);
        }
        prop_assert!(found == vec![0; found.len()]);
    }
}

#[test]
fn a_bad_header_is_refused_before_its_payload() {
    let good = write(PIPELINE, PART - 8, 8, PART as u32 - 8);
    assert_eq!(decode(&good.encode(), &[32]).0, Ok(()));
    for bad in [
        Header { bytes: 9, ..good },
        Header { offset: u64::MAX, ..good },
        Header { region: CONTROL as u8, ..good },
        Header { region: 15, ..good },
        Header { signal: PART as u32, ..good },
        Header { signal: 4, ..good },
        Header { source: 2, ..good },
        Header { source: 257, ..good },
        Header { target: 2, ..good },
        Header { kind: Kind::Flush, signal: NO_SIGNAL, ..good },
    ] {
        assert_eq!(decode(&bad.encode(), &[32]).0, Err(BadFrame), "{bad:?}");
    }
}

/// Two connected sockets, with the smallest buffers that still let TCP flow.
fn socket_pair() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let ends =
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    for end in &ends {
        end.set_nodelay(true).unwrap();
        sockopt::set_socket_send_buffer_size(end, 4096).unwrap();
    }
    ends
}

fn stream((peer, incoming): (usize, TcpStream)) -> tcp::Pair {
    let outgoing = (incoming.try_clone().unwrap().into(), None);
    tcp::Pair { peer, outgoing, incoming: (incoming.into(), None) }
}

/// The test carries the frames between the two ranks, and holds back one data stream.
#[test]
fn a_signal_waits_for_the_payloads_on_every_data_stream() {
    let states = [0, 1].map(|rank| proxy_state(rank, 2, drop).unwrap());
    let [from, to] = [0, 1].map(|rank| {
        (states[rank].segment.clone(), states[rank].peer_routes[1 - rank].parts.unwrap())
    });
    let pages = states.each_ref().map(|state| state.status.clone());
    let [(_sender, outputs), (_receiver, inputs)] = states.map(|state| {
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..3).map(|_| <(_, _)>::from(socket_pair())).unzip();
        let mut streams =
            Vec::from_iter(ours.into_iter().map(|it| vec![stream((1 - state.rank, it))]));
        let mut links = Links { senders: vec![None, None], ..Default::default() };
        tcp::attach(streams.remove(0), streams, &mut links).unwrap();
        (Proxy::start(state, links, Arc::new(())).unwrap(), theirs)
    });
    let carry = |index: usize| {
        let [mut output, mut input] = [&outputs, &inputs].map(|it| it[index].try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut output, &mut input));
    };
    let staging = range(&from.0, from.1.staging[PIPELINE]).start;
    // SAFETY: in bounds, and nothing is queued yet.
    unsafe { from.0.pointer(staging, PART_BYTES).write_bytes(9, PART_BYTES) };
    enqueue(&from.0, 0, 1, 0..PART);
    let inbox = to.1.inbox.map(|span| range(&to.0, span));
    let word = |offset: usize| to.0.atomic::<AtomicU64>(offset).load(SeqCst);
    let wait_for = |offset| {
        let mut tries = (0..60_000).map(|_| std::thread::sleep(Duration::from_millis(1)));
        assert!(tries.any(|()| word(offset) != 0));
    };
    [0, 2].into_iter().for_each(carry);
    wait_for(inbox[PIPELINE].end - 8);
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!([inbox[CONTROL].start, inbox[PIPELINE].start].map(word), [0, 0]);
    carry(1);
    wait_for(inbox[CONTROL].start);
    assert!(contents(&to.0)[inbox[PIPELINE].clone()] == [9; PART_BYTES]);
    pages.iter().for_each(|page| page.get().stop.store(1, SeqCst));
}

fn start(state: ProxyState, sockets: Vec<(usize, TcpStream)>) -> Proxy {
    let mut links =
        Links { senders: state.peer_routes.iter().map(|_| None).collect(), ..Default::default() };
    tcp::attach(sockets.into_iter().map(stream).collect(), Vec::new(), &mut links).unwrap();
    Proxy::start(state, links, Arc::new(())).unwrap()
}

#[test]
fn a_ring_relays_200_000_commands_with_all_ranks_sending() {
    const EACH: u64 = 50_001;
    let (errors, reported) = mpsc::channel();
    let mut socket_pairs = [(); 4].map(|()| socket_pair().map(Some));
    let ranks = [0, 1, 2, 3].map(|rank| {
        let errors = errors.clone();
        let mut state = proxy_state(rank, 4, move |error| errors.send(error).unwrap()).unwrap();
        // Every diagonal goes the same way round, so each link waits on the next.
        let [next, across, previous] = [1, 2, 3].map(|step| (rank + step) % 4);
        (state.peer_routes[across].hop, state.peer_routes[across].last_hop) =
            (next, Some(previous));
        state.relays.push((previous, next));
        let (segment, peer_routes) = (state.segment.clone(), state.peer_routes.clone());
        for (peer, parts) in
            peer_routes.iter().enumerate().filter_map(|(peer, route)| Some((peer, route.parts?)))
        {
            let staging = range(&segment, parts.staging[PIPELINE]);
            // SAFETY: in bounds, and the proxy has not started.
            unsafe {
                segment
                    .pointer(staging.start, PART_BYTES)
                    .write_bytes((1 + 4 * rank + peer) as u8, PART_BYTES)
            };
        }
        let sockets = vec![
            (next, socket_pairs[rank][0].take().unwrap()),
            (previous, socket_pairs[previous][1].take().unwrap()),
        ];
        (start(state, sockets), segment, peer_routes)
    });
    let run = |(rank, (proxy, segment, peer_routes)): (
        usize,
        (Proxy, Arc<SharedMemory>, Vec<super::PeerRoute>),
    )| {
        std::thread::spawn(move || {
            for position in 0..EACH {
                let data = if position % 1000 == 0 {
                    0..PART
                } else {
                    position..position + position % 300
                };
                enqueue(&segment, position, (rank + 1 + position as usize % 3) % 4, data);
            }
            for step in 1..4 {
                let source = (rank + 4 - step) % 4;
                let inbox =
                    peer_routes[source].parts.unwrap().inbox.map(|span| range(&segment, span));
                let signal: &AtomicU64 = segment.atomic(inbox[CONTROL].start);
                let began = std::time::Instant::now();
                while signal.load(SeqCst) != EACH - 3 + step as u64 {
                    assert!(
                        began.elapsed() < Duration::from_secs(120),
                        "rank {source} never got through to {rank}"
                    );
                    std::thread::sleep(Duration::from_millis(1));
                }
                assert!(
                    contents(&segment)[inbox[PIPELINE].clone()]
                        == [(1 + 4 * source + rank) as u8; PART_BYTES]
                );
            }
            drop(proxy);
        })
    };
    let threads: Vec<_> = ranks.into_iter().enumerate().map(run).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert_eq!(reported.try_recv().ok(), None);
}

/// Ranks 0 and 2 reach each other through rank 1, which leaves first.
#[test]
fn a_relay_that_has_left_is_an_error_only_for_what_follows() {
    for writes_again in [false, true] {
        let ((errors, reported), [a, b], [c, d]) = (mpsc::channel(), socket_pair(), socket_pair());
        let states = [0, 1, 2].map(|rank| {
            let errors = errors.clone();
            let mut state = proxy_state(rank, 3, move |error| errors.send(error).unwrap()).unwrap();
            let route = &mut state.peer_routes[2 - rank];
            (route.hop, route.last_hop, route.relays) = (1, (rank != 1).then_some(1), vec![1]);
            state.relays.extend([(0, 2), (2, 0)].into_iter().filter(|_| rank == 1));
            state
        });
        let (segment, pages) =
            (states[0].segment.clone(), states.each_ref().map(|state| state.status.clone()));
        let [first, relay, last] = states;
        let (first, last) = (start(first, vec![(1, a)]), start(last, vec![(1, d)]));
        enqueue(&segment, 0, 2, 0..PART);
        drop(start(relay, vec![(0, b), (2, c)]));
        pages.iter().for_each(|page| page.get().set_left(1));
        if writes_again {
            enqueue(&segment, 1, 2, 0..8);
        }
        drop((first, last));
        let expected = "the link through rank 1 to rank 2 failed: that rank dropped its buffer";
        assert_eq!(
            Vec::from_iter(reported.try_iter().map(|error| error.to_string())),
            Vec::from_iter(writes_again.then_some(expected))
        );
    }
}

#[test]
fn an_oversized_frame_or_a_disconnect_fails_the_link_with_its_name() {
    for (bytes, expected) in [
        (&write(PIPELINE, 0, 1 << 40, NO_SIGNAL).encode()[..], "out of bounds"),
        (&[0; 5], "closed"),
    ] {
        let ((errors, reported), [ours, mut theirs]) = (mpsc::channel(), socket_pair());
        let state = proxy_state(0, 2, move |error| errors.send(error).unwrap()).unwrap();
        let status = state.status.clone();
        let _proxy = start(state, vec![(1, ours)]);
        theirs.write_all(bytes).unwrap();
        drop(theirs);
        let error = reported.recv_timeout(Duration::from_secs(60)).unwrap();
        status.get().stop.store(1, SeqCst);
        assert!(
            matches!(error.kind(), ErrorKind::LinkFailed { peer: 1, link, cause }
                if link == "test" && cause.contains(expected)),
            "{error}"
        );
    }
}
