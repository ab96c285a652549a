//! One job with several buffers: its vote, its recovery, and its groups after a loss.

use std::time::Duration;

use elastic_buffer::dict::{Dict, Value};
use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    one_call_recovers_a_grid_with_its_graphs,
    a_recovery_can_discard_messages,
    only_the_buffers_that_were_hit_can_be_recovered,
);

/// The tensor and the pipeline buffer of a 2 x 2 grid.
pub fn two_by_two<B: Target>(r: &Rank<B>, silence_limit: Duration) -> [ElasticBuffer<B>; 2] {
    let groups = r.group.grid(Grid::new().tensor(2).pipeline(2)).unwrap();
    let builder = |group| {
        ElasticBuffer::builder(group).timeout(Duration::from_secs(20)).silence_limit(silence_limit)
    };
    let tensor = || r.build_for_graphs(builder(&groups.tensor).collectives(1 << 16));
    let pipeline = || r.build(builder(&groups.pipeline).pipeline(Pipeline::new(1 << 12, 4)));
    [in_turns(r, groups.pipeline.rank(), tensor), in_turns(r, groups.tensor.rank(), pipeline)]
}

const PATIENT: Duration = Duration::from_secs(10);

/// Ends a rank, and keeps its memory until the others are done.
fn crash<B: Target>(r: &Rank<B>) {
    r.group.job().crash();
    r.host_sync();
}

pub fn await_error(status: impl Fn() -> Result<()>) -> Error {
    (0..4000).find_map(|_| status().inspect(|()| pause(5)).err()).expect("no error came")
}

fn one_call_recovers_a_grid_with_its_graphs<B: Target>() {
    job::<B, _>(4, |r| {
        let ([tp, pp], job) = (two_by_two(r, PATIENT), r.group.job());
        let (input, output) = (r.tensor(&[1 << r.rank]), r.tensor(&[0]));
        let graph = B::capture(&r.stream, || {
            tp.all_reduce(input, output, ReduceOp::Sum, r.call()).unwrap()
        });
        r.host_sync();
        match r.rank {
            3 => return crash(r),
            // This rank has no buffer with rank 3, and waits for a rank that recovers.
            0 => {
                assert_kind!(Err::<(), _>(await_error(|| job.status())), PeerLost { peer: 3, .. });
                let error = assert_kind!(r.finish(&tp, tp.barrier(r.call())), JobRecovering { .. });
                assert!(error.to_string().contains("has lost the ranks [3]"), "{error}");
            }
            1 => drop(await_error(|| pp.status())),
            _ => drop(await_error(|| tp.status())),
        }
        let recovered = job.recover(&Recovery::new().completed_steps(7 + r.rank as u64)).unwrap();
        assert_eq!(
            (&recovered.lost, &recovered.vacant, recovered.steps),
            (&vec![3], &vec![3], Some(7))
        );
        assert_eq!(recovered.epoch("tensor").unwrap().lost, [1][..usize::from(r.rank == 2)]);
        assert_eq!(recovered.epoch("pipeline").unwrap().lost, [1][..usize::from(r.rank == 1)]);
        graph();
        assert_eq!(r.read::<i32>(&tp, output, 1), [[3, 3, 4][r.rank]]);
        job.status().and(pp.status()).unwrap();
        r.host_sync();
    });
}

fn a_recovery_can_discard_messages<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(2, |r| {
            let buffer =
                r.build(r.builder().pipeline(Pipeline::new(1 << 12, 4)).transport(transport));
            let (peer, word) = (r.next(), r.tensor(&[0]));
            let send = |value: i32| {
                buffer.pp_send(r.tensor(&[value]), peer, r.call()).unwrap();
                buffer.send_dict(&Dict::from_iter([("value", value)]), peer, r.call()).unwrap();
                buffer.synchronize(r.call()).unwrap();
                r.host_sync();
            };
            let mut receive = |value: i32| {
                buffer.pp_recv(word, peer, r.call()).unwrap();
                let dict = buffer.recv_dict(peer, r.call()).unwrap();
                assert!(
                    matches!(dict.get("value"), Some(&Value::Int(it)) if it == i128::from(value))
                );
                assert_eq!(r.read::<i32>(&buffer, word, 1), [value]);
                r.host_sync();
            };
            send(1);
            r.group.job().recover(&Recovery::new()).unwrap();
            receive(1);
            send(2);
            let recovered = r.group.job().recover(&Recovery::new().discard_messages()).unwrap();
            let Queue { sent, received, .. } = &recovered.buffers[0].1.queues[0];
            assert_eq!([sent.tensors, sent.dicts, received.tensors, received.dicts], [1; 4]);
            send(3);
            receive(3);
        });
    }
}

fn only_the_buffers_that_were_hit_can_be_recovered<B: Target>() {
    for stuck in ["nowhere", "in a kernel", "on the CPU"] {
        let is_stuck = stuck != "nowhere";
        job::<B, _>(4, |r| {
            let ([tp, pp], job) = (two_by_two(r, PATIENT), r.group.job());
            match r.rank {
                3 => return crash(r),
                0 if stuck == "on the CPU" => {
                    drop(assert_kind!(tp.alloc::<u8>(1).map(drop), JobRecovering { .. }))
                }
                0 if is_stuck => {
                    drop(assert_kind!(r.finish(&tp, tp.barrier(r.call())), JobRecovering { .. }))
                }
                _ => drop(await_error(|| job.status())),
            }
            let recovered = job.recover(&Recovery::new().only_failed()).unwrap();
            let is_recovered = [&tp, &pp].map(|buffer| buffer.epoch() > 0);
            assert_eq!(is_recovered, [[is_stuck, false], [is_stuck, true], [true, false]][r.rank]);
            assert_eq!(
                is_recovered,
                ["tensor", "pipeline"].map(|name| recovered.epoch(name).is_some())
            );
            [tp, pp].iter().try_for_each(|buffer| buffer.barrier_blocking(r.call())).unwrap();
            r.host_sync();
        });
    }
}

#[test]
fn a_healthy_pipelines_messages_are_discarded_too() {
    job::<Host, _>(4, |r| {
        let ([tp, pp], job) = (two_by_two(r, PATIENT), r.group.job());
        pp.pp_send(&[1], 1 - pp.rank(), r.call()).unwrap();
        r.host_sync();
        job.recover(&Recovery::new().only_failed().discard_messages()).unwrap();
        let mut word = [0];
        pp.pp_send(&[2], 1 - pp.rank(), r.call()).unwrap();
        pp.pp_recv(&mut word, 1 - pp.rank(), r.call()).unwrap();
        assert_eq!((word, tp.epoch()), ([2], 0));
        r.host_sync();
    });
}

#[test]
fn a_pair_outvotes_its_silent_peer_with_the_jobs_majority() {
    job_with_own_mappings::<Host>(4, |r| {
        let [tp, pp] = two_by_two(r, Duration::from_millis(500));
        let whole = r.build(r.builder());
        whole.cut_off(if r.rank == 3 { &[0, 1, 2] } else { &[] });
        // Rank 0 calls nothing, and votes all the same.
        match r.rank {
            1 | 2 => {
                let buffer = if r.rank == 1 { &pp } else { &tp };
                assert_kind!(
                    Err::<(), _>(await_error(|| buffer.status())),
                    PeerUnreachable { peer: 1, .. }
                );
                assert_eq!(buffer.recover().unwrap().active, [0]);
            }
            3 => {
                await_error(|| tp.status());
                assert_kind!(tp.recover(), NoMajority { .. });
                assert_kind!(r.group.job().recover(&Recovery::new()), NoMajority { .. });
            }
            _ => {}
        }
        r.host_sync();
        whole.cut_off(&[]);
        if r.rank == 3 {
            while *await_error(|| r.group.job().status()).kind() != ErrorKind::Evicted {}
            [tp, pp].iter().for_each(|buffer| drop(assert_kind!(buffer.recover(), Evicted)));
        } else {
            // This buffer's own limit has not passed, and it follows the job.
            assert_eq!(whole.recover().unwrap().lost, [3]);
        }
        r.host_sync();
    });
}

#[test]
fn buffers_that_number_ranks_differently_drop_the_same_one() {
    job_with_own_mappings::<Host>(3, |r| {
        let reversed = r.group.split(0, -(r.rank as isize)).unwrap();
        let buffers = [&r.group, &reversed].map(|group| {
            r.build(ElasticBuffer::builder(group).silence_limit(Duration::from_millis(500)))
        });
        buffers[0].cut_off(if r.rank == 0 { &[2] } else { &[] });
        let lost = buffers.each_ref().map(|buffer| {
            await_error(|| buffer.status());
            let lost = buffer.recover().map_err(|error| error.kind().clone())?.lost;
            Ok(Vec::from_iter(lost.into_iter().map(|rank| buffer.job_rank(rank).unwrap())))
        });
        let expected = if r.rank == 2 { Err(ErrorKind::Evicted) } else { Ok(vec![2]) };
        assert_eq!(lost, [expected.clone(), expected]);
        r.host_sync();
    });
}

#[test]
fn groups_split_and_build_once_a_loss_is_reported() {
    for by_job in [false, true] {
        job::<Host, _>(4, |r| {
            let buffer = r.build(r.builder());
            if r.rank == 0 {
                return crash(r);
            }
            assert_kind!(r.group.split(0, 0), PeerLost { peer: 0, .. });
            match by_job {
                true => drop(r.group.job().recover(&Recovery::new()).unwrap()),
                false => drop(buffer.recover().unwrap()),
            }
            assert_eq!(r.group.active_ranks(), [1, 2, 3]);
            assert_eq!(
                r.group.all_gather(&[r.rank as u8]).unwrap(),
                [vec![], vec![1], vec![2], vec![3]]
            );
            let grid = r.group.grid(Grid::new().pipeline(3)).unwrap();
            assert_eq!(grid.pipeline.global_ranks(), [1, 2, 3]);
            for (group, num_ranks) in [(&r.group, 4), (&grid.pipeline, 3)] {
                let (buffer, mut sum) =
                    (r.build(ElasticBuffer::builder(group).collectives(1 << 16)), [r.rank as i32]);
                buffer.all_reduce_in_place(&mut sum, ReduceOp::Sum, r.call()).unwrap();
                assert_eq!((sum, buffer.num_ranks()), ([6], num_ranks));
            }
            r.host_sync();
        });
    }
}

#[test]
fn a_group_stops_waiting_for_a_lost_rank_that_leaves_later() {
    job::<Host, _>(3, |r| {
        let part = r.group.split(0, 0).unwrap();
        let buffer = r.build(ElasticBuffer::builder(&part));
        if r.rank == 2 {
            drop(buffer);
            return pause(300);
        }
        await_error(|| buffer.barrier(r.call()));
        buffer.recover().unwrap();
        assert_eq!(part.split(0, 0).unwrap().global_ranks(), [0, 1]);
    });
}

#[test]
fn ranks_must_ask_for_the_same_recovery() {
    job::<Host, _>(2, |r| {
        let (buffer, job) = (r.build(r.builder()), r.group.job());
        let if_first = |odd: Recovery| if r.rank == 0 { odd } else { Recovery::new() };
        assert_kind!(job.recover(&if_first(Recovery::new().only_failed())), CallMismatch { .. });
        assert_kind!(
            job.recover(&if_first(Recovery::new().discard_messages())),
            ConfigMismatch { .. }
        );
        assert_eq!(job.recover(&Recovery::new()).unwrap().steps, None);
        buffer.barrier(r.call()).unwrap();
    });
}

#[test]
fn an_abort_ends_the_jobs_recovery() {
    job::<Host, _>(2, |r| {
        let (buffer, job) = (r.build(r.builder()), r.group.job());
        if r.rank == 0 {
            std::thread::scope(|scope| {
                let recovering = scope.spawn(|| job.recover(&Recovery::new()));
                r.host_sync();
                job.abort();
                assert_kind!(recovering.join().unwrap(), Aborted);
            });
        } else {
            assert_kind!(
                Err::<(), _>(await_error(|| job.status())),
                JobRecovering { job_rank: 0, .. }
            );
            r.host_sync();
        }
        r.host_sync();
        job.recover(&Recovery::new()).unwrap();
        r.host_sync();
        // An abort outside a recovery does not end the one that another rank then begins.
        if r.rank == 0 {
            job.abort();
            pause(200);
        } else {
            assert_kind!(Err::<(), _>(await_error(|| job.status())), Aborted);
        }
        job.recover(&Recovery::new()).unwrap();
        buffer.barrier(r.call()).unwrap();
    });
}

#[test]
fn a_peers_abort_does_not_end_the_jobs_recovery() {
    job::<Host, _>(2, |r| {
        let (buffer, job) = (r.build(r.builder()), r.group.job());
        if r.rank == 0 {
            await_error(|| job.status());
            job.abort();
        }
        assert_eq!(job.recover(&Recovery::new()).unwrap().active, [0, 1]);
        buffer.barrier(r.call()).unwrap();
    });
}

#[test]
fn errors_name_the_buffer_and_the_jobs_ranks() {
    job::<Host, _>(4, |r| {
        let [tp, _pp] = two_by_two(r, PATIENT);
        if r.rank == 2 {
            tp.set_timeout(Duration::from_millis(50));
            let error = assert_kind!(tp.barrier(r.call()), Timeout { peer: 1, .. });
            let text = error.to_string();
            assert!(text.starts_with(r#"rank 0 of "tensor" (job rank 2): barrier"#), "{text}");
            assert!(text.ends_with("(rank 1 is job rank 3)"), "{text}");
            assert_eq!((error.buffer_name(), error.job_rank(1)), (Some("tensor"), Some(3)));
        }
        r.host_sync();
        for name in [String::new(), "x".repeat(65)] {
            assert_kind!(r.builder().name(name).build(Host::new()), InvalidArgument { .. });
        }
        assert_kind!(
            r.builder().name(r.rank.to_string()).build(Host::new()),
            ConfigMismatch { .. }
        );
        assert_eq!(r.build(r.builder().name("a \"b\"")).name(), Some("a \"b\""));
    });
}

#[test]
fn a_newcomers_messages_are_discarded_too() {
    let (id, stream) = (UniqueId::new().unwrap(), HostStream::new());
    let newcomer = std::thread::spawn(move || {
        let (buffer, stream) =
            (ElasticBuffer::newcomer(1, &id).build(Host::new()).unwrap(), HostStream::new());
        buffer.pp_send(&[1], 0, &stream).unwrap();
        buffer.abort();
        assert_eq!(buffer.recover().unwrap().queues[0].sent.tensors, 0);
        buffer.pp_send(&[2], 0, &stream).unwrap();
    });
    job::<Host, _>(1, |r| {
        let buffer = r.build(r.builder().capacity(2).pipeline(Pipeline::new(64, 2).peers([1])));
        buffer.change(&Change::new().admit(1, &id)).unwrap();
        await_error(|| buffer.status());
        r.group.job().recover(&Recovery::new().discard_messages()).unwrap();
        let mut word = [0];
        buffer.pp_recv(&mut word, 1, &stream).unwrap();
        assert_eq!(word, [2]);
    });
    newcomer.join().unwrap();
}
