//! Going on after a failure. A rank that drops its buffer stands for one that dies.

use std::time::Duration;

use elastic_buffer::dict::{Array, Dict};
use elastic_buffer::moe::{DispatchIn, DispatchOut};
use elastic_buffer::*;

use crate::harness::*;
use crate::moe::Layer;
use crate::workload::{TOPOLOGIES, Topology, Workload, active};

on_both_back_ends!(
    the_same_graphs_run_as_ranks_go_and_come,
    any_error_lasts_until_recover_which_evicts_nobody,
    a_slow_rank_is_waited_for_and_never_evicted,
    completed_sends_arrive_exactly_once,
    a_partly_sent_dictionary_is_kept_whole_or_reported,
    a_refused_dictionary_does_not_come_again,
    a_piece_of_the_wrong_size_does_not_count_as_received,
    absent_experts_are_reported_and_old_handles_refused,
    calls_and_graphs_that_name_an_inactive_rank_say_so,
    a_suspended_buffer_recovers,
    abort_ends_a_recovery,
    a_recording_goes_on_through_a_recovery,
);

/// The victims drop their buffers, and the others find that out and recover. Earlier victims call
/// it too.
pub fn drop_and_recover<B: Target>(
    r: &Rank<B>,
    buffer: impl Into<Option<ElasticBuffer<B>>>,
    victims: &[usize],
) -> Option<(ElasticBuffer<B>, Epoch)> {
    // The barrier makes sure that the victims are past their last call.
    let buffer = buffer.into().inspect(|buffer| drop(buffer.barrier_blocking(r.call())));
    let survivor = buffer.filter(|_| !victims.contains(&r.rank));
    if let Some(buffer) = &survivor {
        assert_kind!(r.finish(buffer, buffer.barrier(r.call())), PeerLeft { peer, .. } if victims.contains(peer));
    }
    // On a shared GPU, freeing their memory could wait for the others' kernels.
    r.host_sync();
    survivor.map(|buffer| {
        let epoch = buffer.recover().unwrap();
        assert_eq!(
            (&epoch.lost[..], &epoch.active, epoch.number),
            (victims, &active(&buffer), buffer.epoch())
        );
        (buffer, epoch)
    })
}

fn the_same_graphs_run_as_ranks_go_and_come<B: Target>() {
    for topology in TOPOLOGIES {
        let ids = [(); 4].map(|()| UniqueId::new().unwrap());
        job::<B, _>(5, |r| {
            let buffer = topology.init(r);
            let workload = Workload::new(r, &buffer, topology, false);
            let addresses = workload.symmetric[0].peer_ptr(4);
            r.host_sync();
            workload.run(&buffer);
            let mut survivor = Some(buffer);
            for victims in [&[0][..], &[2], &[1, 3]] {
                survivor = drop_and_recover(r, survivor, victims).map(|(buffer, _)| buffer);
                survivor.iter().for_each(|buffer| workload.run(buffer));
                assert!(survivor.is_none() || workload.symmetric[0].peer_ptr(victims[0]).is_none());
            }
            r.host_sync();
            let mut state = survivor.map(|buffer| (buffer, workload));
            for newcomer in [1, 0, 3, 2] {
                r.host_sync();
                match &state {
                    Some((buffer, _)) => {
                        let epoch =
                            buffer.change(&Change::new().admit(newcomer, &ids[newcomer])).unwrap();
                        assert_eq!((epoch.joined, epoch.lost), (vec![newcomer], vec![]));
                    }
                    None if r.rank == newcomer => {
                        let buffer = topology.join(r, &ids[newcomer]);
                        let workload = Workload::new(r, &buffer, topology, true);
                        state = Some((buffer, workload));
                    }
                    None => {}
                }
                r.host_sync();
                state.iter().for_each(|(buffer, workload)| workload.run(buffer));
            }
            assert!(r.rank != 4 || state.as_ref().unwrap().1.symmetric[0].peer_ptr(4) == addresses);
            r.host_sync();
        });
    }
}

fn any_error_lasts_until_recover_which_evicts_nobody<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = Topology::Mapped.init(r);
        let causes: [&dyn Fn() -> Result<()>; 3] = [
            &|| buffer.all_reduce_in_place(r.tensor(&vec![0; 1 + r.rank]), ReduceOp::Sum, r.call()),
            &|| buffer.broadcast(r.tensor(&[0]), 2 + r.rank, r.call()),
            &|| {
                (r.rank == 1).then(|| buffer.abort());
                buffer.barrier(r.call())
            },
        ];
        for (round, cause) in (0..).zip(causes) {
            r.host_sync();
            assert!(r.finish(&buffer, cause()).is_err() && buffer.barrier(r.call()).is_err());
            assert_eq!(buffer.recover().unwrap().active, [0, 1, 2]);
            assert_eq!(buffer.completed(Channel::Collectives), Ok(round));
            buffer.barrier_blocking(r.call()).unwrap();
        }
        r.host_sync();
        assert!(buffer.recover().unwrap().lost.is_empty(), "a healthy buffer too");
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn a_slow_rank_is_waited_for_and_never_evicted<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build(r.builder().silence_limit(Duration::from_secs(1)));
        if r.rank != 2 {
            buffer.set_timeout(Duration::from_millis(200));
            assert_kind!(
                r.finish(&buffer, buffer.barrier(r.call())),
                Timeout { peer: 2, root: 2, .. }
            );
            assert_kind!(buffer.recover(), Unresponsive { .. });
            assert_kind!(buffer.status(), Timeout { peer: 2, .. });
            buffer.set_timeout(Duration::from_secs(20));
        }
        r.host_sync();
        assert_eq!(buffer.recover().unwrap().active, [0, 1, 2]);
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn completed_sends_arrive_exactly_once<B: Target>() {
    // Messages of whole packets, of a partial packet, of nothing, and too large for packets.
    const LENS: [usize; 7] = [4, 3, 0, 5000, 1, 8192, 16];
    for topology in TOPOLOGIES {
        job::<B, _>(4, |r| {
            let mut buffer = topology.init(r);
            // Ranks 1 and 2 are neighbours, on different hosts if there are any.
            let peer = 3 - r.rank;
            let message = |from: usize, number: usize| pattern(LENS[number], 10 * from + number);
            let send = |buffer: &ElasticBuffer<B>, number| {
                buffer.pp_send(r.tensor(&message(r.rank, number)), peer, r.call())
            };
            let recv = |buffer: &ElasticBuffer<B>, number: usize| {
                let into = r.tensor(&vec![0i32; LENS[number]]);
                buffer.pp_recv(into, peer, r.call()).unwrap();
                assert!(
                    r.read::<i32>(buffer, into, LENS[number]) == message(peer, number),
                    "{topology:?} {number}"
                );
            };
            let is_middle = r.rank == 1 || r.rank == 2;
            if is_middle {
                (0..4).try_for_each(|number| send(&buffer, number)).unwrap();
                recv(&buffer, 0);
                send(&buffer, 4).unwrap();
                let mut slot = buffer.pp_acquire::<i32>(0, 9, peer, r.call()).unwrap();
                buffer.copy_from_host(&pattern(9, r.rank), &mut slot, r.call()).unwrap();
                slot.commit(r.call()).unwrap();
            }
            for (victim, received) in [(0, 1), (3, 2)] {
                let Some((survivor, epoch)) = drop_and_recover(r, buffer, &[victim]) else {
                    return drop((victim == 0).then(|| drop_and_recover(r, None, &[3])));
                };
                buffer = survivor;
                if is_middle {
                    let Queue { sent, received: ours, .. } =
                        epoch.queues.iter().find(|queue| queue.peer == peer).unwrap();
                    assert_eq!(
                        (sent.tensors, &sent.named[..], ours.tensors, &ours.named[..]),
                        (5, &[1][..], received, &[0][..])
                    );
                    recv(&buffer, received as usize);
                }
            }
            (5..7).try_for_each(|number| send(&buffer, number)).unwrap();
            (3..7).for_each(|number| recv(&buffer, number));
            let slot = buffer.pp_wait::<i32>(0, 9, peer, r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, &slot, 9), pattern(9, peer));
            assert_kind!(buffer.recover(), InvalidArgument { .. });
            slot.release(r.call()).unwrap();
            // `pp_set_config` refuses if anything is left in a queue.
            buffer.pp_set_config(64, 1).unwrap();
        });
    }
}

fn dict<B: Target>(r: &Rank<B>, number: usize, len: usize) -> Dict<B> {
    let mut dict = Dict::from_iter([("number", number as i64)]);
    dict.insert("x", r.array(&pattern(len, number), &[len]));
    dict
}

fn a_partly_sent_dictionary_is_kept_whole_or_reported<B: Target>() {
    // The third needs more than `max_inflight` slots, so its send is under way when the epoch ends.
    const LENS: [usize; 3] = [10, 100, 100_000];
    for topology in [Topology::Mapped, Topology::Tcp] {
        job::<B, _>(2, |r| {
            let buffer =
                r.build(topology.configure(r.builder(), r.rank).pipeline(Pipeline::new(4096, 8)));
            let dicts = Vec::from_iter((0..3).map(|number| dict(r, number, LENS[number])));
            let partial = (r.rank == 0).then(|| {
                dicts[..2].iter().for_each(|dict| buffer.send_dict(dict, 1, r.call()).unwrap());
                buffer.pp_send(r.tensor(&[7]), 1, r.call()).unwrap();
                let partial = buffer.isend_dict(dicts[2].clone(), 1, r.call()).unwrap();
                while buffer.completed(Channel::SendTo(1)) != Ok(8) {
                    pause(1);
                }
                partial
            });
            r.host_sync();
            let epoch = buffer.recover().unwrap();
            let recv = |number: usize| {
                let dict = buffer.recv_dict(0, r.call()).unwrap();
                assert!(
                    r.read::<i32>(&buffer, dict.array("x").unwrap(), LENS[number])
                        == pattern(LENS[number], number)
                );
            };
            if let Some(mut partial) = partial {
                assert_kind!(partial.wait(), EpochEnded);
                assert_eq!((epoch.queues[0].sent.dicts, epoch.queues[0].sent.tensors), (2, 1));
                buffer.send_dict(&dicts[2], 1, r.call()).unwrap();
            } else {
                (0..2).for_each(recv);
                let tensor = r.tensor(&[0]);
                buffer.pp_recv(tensor, 0, r.call()).unwrap();
                assert_eq!(r.read::<i32>(&buffer, tensor, 1), [7]);
                recv(2);
            }
            buffer.pp_set_config(64, 1).unwrap();
        });
    }
}

fn a_refused_dictionary_does_not_come_again<B: Target>() {
    for topology in [Topology::Mapped, Topology::Proxy] {
        job::<B, _>(2, |r| {
            let limits = dict::Limits::default().max_total_tensor_bytes(if r.rank == 1 {
                100
            } else {
                1000
            });
            let buffer = r.build(topology.configure(r.builder(), r.rank).message_limits(limits));
            if r.rank == 0 {
                let large = Dict::from_iter([("x", Array::host(vec![0u8; 500], &[500]).unwrap())]);
                buffer.send_dict(&large, 1, r.call()).unwrap();
                buffer.synchronize(r.call()).unwrap();
            }
            r.host_sync();
            if r.rank == 1 {
                assert_kind!(buffer.recv_dict(0, r.call()), OverLimit { .. });
            }
            r.host_sync();
            assert_eq!(buffer.recover().unwrap().queues[0].sent.dicts, 0);
            match r.rank {
                0 => buffer.send_object(&5, 1, r.call()).unwrap(),
                _ => assert_eq!(buffer.recv_object(0, r.call()), Ok(5)),
            }
            buffer.barrier_blocking(r.call()).unwrap();
        });
    }
}

fn a_piece_of_the_wrong_size_does_not_count_as_received<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(4096, 8)));
        let into = r.tensor(&[0]);
        if r.rank == 0 {
            [7, 8].into_iter().for_each(|x| buffer.pp_send(r.tensor(&[x]), 1, r.call()).unwrap());
            buffer.send_dict(&dict(r, 0, 10), 1, r.call()).unwrap();
            buffer.synchronize(r.call()).unwrap();
        }
        r.host_sync();
        if r.rank == 1 {
            buffer.pp_recv(into, 0, r.call()).unwrap();
            // The second tensor is still ahead of the dictionary's piece.
            let outcome = buffer.recv_dict(0, r.call()).and_then(|_| buffer.synchronize(r.call()));
            assert_kind!(outcome, SizeMismatch { .. });
            assert_kind!(buffer.pp_clear_error(0, r.call()), SizeMismatch { .. });
        }
        r.host_sync();
        let epoch = buffer.recover().unwrap();
        if r.rank == 0 {
            assert_eq!((epoch.queues[0].sent.dicts, epoch.queues[0].sent.tensors), (1, 2));
        } else {
            buffer.pp_recv(into, 0, r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, into, 1), [8]);
            let dict = buffer.recv_dict(0, r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, dict.array("x").unwrap(), 10), pattern(10, 0));
        }
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn absent_experts_are_reported_and_old_handles_refused<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = crate::moe::build(r, Transport::Auto);
        let mut layer = Layer::new(r, &buffer, &[0, 1, 1, 1, 2, -1, 2, 0], (3, 2, 4));
        layer.dispatch_send(r, &buffer).and_then(|()| layer.dispatch_recv(r, &buffer)).unwrap();
        let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
        assert_kind!(r.finish(&buffer, layer.combine_send(r, &buffer)), InvalidArgument { .. });
        buffer.recover().unwrap();
        // Rank 0 alone has such a token.
        let ids = r.tensor(&[0, 2, 2, 0, 2, -1, 0, 1 - r.rank as i32 / 2]);
        let input = DispatchIn::new(layer.x, 4).ids(ids);
        let output = DispatchOut::new(layer.rows, 4);
        let call = buffer.dispatch(&layer.routing, layer.handle, input, output, r.call());
        let outcome = r.finish(&buffer, call).and_then(|()| buffer.barrier_blocking(r.call()));
        let error = assert_kind!(outcome, AbsentExpert { token: 3, expert: 1, peer: 1, .. });
        assert_eq!(error.rank(), Some(0));
        buffer.recover().unwrap();
        // And then a placement moves the expert to a rank that is there.
        for (physical_experts, absent, here) in [([0, 1, 2], 2, [4, 4]), ([0, 2, 2], 0, [4, 8])] {
            let (count, placement) = (r.tensor(&[9]), r.tensor(&physical_experts));
            let input = DispatchIn::new(layer.x, 4).ids(layer.ids).placement(placement);
            let output = DispatchOut::new(layer.rows, 4).absent(count);
            buffer.dispatch(&layer.routing, layer.handle, input, output, r.call()).unwrap();
            let counts = buffer.dispatch_counts(&layer.routing, layer.handle, r.call()).unwrap();
            assert_eq!(
                (counts.absent, counts.for_expert[0], counts.from_rank[1]),
                (absent, here[r.rank / 2], 0)
            );
            assert_eq!(r.read::<i32>(&buffer, count, 1), [absent as i32]);
            // Going on without absent experts also holds for a dispatch that replays the handle.
            let (input, output) = (DispatchIn::new(layer.x, 4), DispatchOut::new(layer.rows, 4));
            let again = buffer.dispatch(&layer.routing, layer.handle, input, output, r.call());
            r.finish(&buffer, again).unwrap();
        }
    });
}

fn calls_and_graphs_that_name_an_inactive_rank_say_so<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let [empty, small, large] =
            [0, 1, 5000].map(|len| raw::<B, i32>(r.tensor(&vec![0; len]), 0, len));
        type Attempt<'a, B> = &'a dyn Fn(&ElasticBuffer<B>) -> Result<()>;
        let calls: [Attempt<B>; 8] = [
            &|b| b.broadcast(&mut { empty }, 1, r.call()),
            &|b| b.reduce(&mut { empty }, ReduceOp::Sum, 1, r.call()),
            &|b| b.pp_send(&small, 1, r.call()),
            &|b| b.pp_recv(&mut { large }, 1, r.call()),
            &|b| b.broadcast(&mut { small }, 1, r.call()),
            &|b| b.broadcast(&mut { large }, 1, r.call()),
            &|b| b.reduce(&mut { small }, ReduceOp::Sum, 1, r.call()),
            &|b| b.reduce(&mut { large }, ReduceOp::Sum, 1, r.call()),
        ];
        let graphs = calls
            .map(|call| (r.rank == 0).then(|| B::capture(&r.stream, || call(&buffer).unwrap())));
        r.host_sync();
        let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
        for (call, graph) in calls.into_iter().zip(graphs) {
            assert_kind!(call(&buffer), Inactive { peer: 1, .. });
            buffer.recover().unwrap();
            graph.unwrap()();
            assert_kind!(buffer.synchronize(r.call()), Inactive { peer: 1, .. });
            buffer.recover().unwrap();
        }
    });
}

fn a_suspended_buffer_recovers<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = Topology::Mapped.init(r);
        let mut kept = buffer.alloc::<i32>(50_000).unwrap();
        buffer.copy_from_host(&pattern(50_000, r.rank), &mut kept, r.call()).unwrap();
        buffer.suspend(r.call()).unwrap();
        r.host_sync();
        let survivor = (r.rank != 0).then_some((buffer, kept));
        r.host_sync();
        if let Some((buffer, mut kept)) = survivor {
            assert_kind!(buffer.resume(), PeerLeft { peer: 0, .. });
            buffer.recover().unwrap();
            buffer.all_reduce_in_place(&mut kept, ReduceOp::Sum, r.call()).unwrap();
            assert!(r.read::<i32>(&buffer, &kept, 50_000) == sum_of_patterns(50_000, 1..3));
            let mut later = buffer.alloc::<i32>(200_000).unwrap();
            buffer.all_reduce_in_place(&mut later, ReduceOp::Sum, r.call()).unwrap();
            buffer.barrier_blocking(r.call()).unwrap();
        }
    });
}

fn abort_ends_a_recovery<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().timeout(Duration::MAX));
        if r.rank == 0 {
            std::thread::scope(|scope| {
                let recovery = scope.spawn(|| buffer.recover());
                while !recovery.is_finished() {
                    pause(20);
                    buffer.abort();
                }
                assert_kind!(recovery.join().unwrap(), Aborted);
            });
        }
        r.host_sync();
        buffer.recover().unwrap();
        buffer.barrier_blocking(r.call()).unwrap();
    });
}

fn a_recording_goes_on_through_a_recovery<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, folder) = (Topology::Mapped.init(r), tempfile::tempdir().unwrap());
        let path = folder.path().join("trace.json");
        let recording = Profiler::new().cupti(false).record(&buffer, &path).unwrap();
        let tensor = r.tensor(&[1]);
        r.host_sync();
        buffer.recover().unwrap();
        buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
        buffer.synchronize(r.call()).unwrap();
        r.host_sync();
        recording.finish().unwrap();
        assert!(std::fs::read_to_string(path).unwrap().contains("ebuf_all_reduce_packets1_i32"));
    });
}

/// A job with a short silence limit, so that its ranks soon notice a partition.
fn partitionable_job(
    count: usize,
    topology: Topology,
    body: impl Fn(&Rank<Host>, ElasticBuffer<Host>) + Sync,
) {
    job_with_own_mappings::<Host>(count, |r| {
        let builder = topology.configure(r.builder(), r.rank).silence_limit(Duration::from_secs(1));
        let buffer = r.build_for_graphs(builder);
        body(r, buffer);
    });
}

fn await_failure(buffer: &ElasticBuffer<Host>) -> Error {
    std::iter::repeat_with(|| buffer.status().inspect(|()| pause(5))).find_map(Result::err).unwrap()
}

#[test]
fn an_evicted_rank_gets_an_error_and_its_late_writes_reach_nobody() {
    partitionable_job(3, Topology::Mapped, |r, buffer| {
        let mut tensor = buffer.alloc::<i32>(4).unwrap();
        buffer.copy_from_host(&[5; 4], &mut tensor, r.call()).unwrap();
        let (theirs, slot) = (
            tensor.peer_ptr(1).unwrap(),
            (r.rank == 0).then(|| buffer.pp_acquire::<i32>(0, 1, 1, r.call()).unwrap().as_ptr()),
        );
        r.host_sync();
        buffer.cut_off(if r.rank == 0 { &[1, 2] } else { &[0] });
        let error = await_failure(&buffer);
        if r.rank == 0 {
            // Its other peer falls silent a moment later.
            while !matches!(buffer.recover().unwrap_err().kind(), ErrorKind::NoMajority { unreachable, .. } if *unreachable == [1, 2])
            {
            }
        } else {
            assert_kind!(Err::<(), _>(error), PeerUnreachable { peer: 0, .. });
            buffer.recover().unwrap();

            let mut slot = buffer.pp_acquire::<i32>(0, 1, 3 - r.rank, r.call()).unwrap();
            buffer.copy_from_host(&[6], &mut slot, r.call()).unwrap();
            slot.commit(r.call()).unwrap();
        }
        r.host_sync();
        if let Some(slot) = slot {
            // SAFETY: the evicted rank still has its mappings.
            unsafe {
                [(theirs, 4), (slot, 1)]
                    .into_iter()
                    .for_each(|(address, len)| address.write_bytes(0xff, len))
            };
        }
        buffer.cut_off(&[]);
        r.host_sync();
        if r.rank == 0 {
            while *buffer.recover().unwrap_err().kind() != ErrorKind::Evicted {}
        } else {
            assert_eq!(r.read::<i32>(&buffer, &tensor, 4), [5; 4]);
            let slot = buffer.pp_wait::<i32>(0, 1, 3 - r.rank, r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, &slot, 1), [6]);
            buffer.barrier_blocking(r.call()).unwrap();
        }
        r.host_sync();
    });
}

#[test]
fn halves_get_an_error_and_go_on_together_once_the_partition_heals() {
    partitionable_job(4, Topology::Tcp, |r, buffer| {
        buffer.pp_send(&[r.rank as i32], r.next(), r.call()).unwrap();
        r.host_sync();
        buffer.cut_off(if r.rank < 2 { &[2, 3] } else { &[0, 1] });
        await_failure(&buffer);
        assert_kind!(buffer.recover(), NoMajority { .. });
        r.host_sync();
        buffer.cut_off(&[]);
        // Three ranks that heard each other before the fourth would be a majority.
        r.host_sync();
        pause(500);
        let epoch = buffer.recover().unwrap();
        let mut from = [9];
        buffer.pp_recv(&mut from, r.previous(), r.call()).unwrap();
        assert_eq!((epoch.active, from), (vec![0, 1, 2, 3], [r.previous() as i32]));
        buffer.barrier_blocking(r.call()).unwrap();
    });
}
