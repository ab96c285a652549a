//! Snapshots of a running job.

use std::time::Duration;

use elastic_buffer::inspect::{JobSnapshot, RankState};
use elastic_buffer::*;

use crate::harness::*;
use crate::job::await_error;

on_both_back_ends!(waits_are_followed_through_all_buffers);

/// The first snapshot of the group's job for which `holds`.
#[track_caller]
fn snapshot_where(group: &Group, holds: impl Fn(&JobSnapshot) -> bool) -> JobSnapshot {
    eventually(|| {
        let ours = inspect::jobs().unwrap().into_iter().find(|it| it.id() == group.job().id())?;
        ours.snapshot().unwrap().filter(&holds)
    })
}

/// Each wait, as its rank, its peer and its root.
fn waits(job: &JobSnapshot) -> Vec<[usize; 3]> {
    let of = |rank: &inspect::RankSnapshot| {
        Vec::from_iter(rank.waits().map(|it| [rank.rank, it.job_rank.unwrap(), it.root.unwrap()]))
    };
    job.ranks.iter().flat_map(of).collect()
}

fn states(job: &JobSnapshot) -> Vec<RankState> {
    job.ranks.iter().map(|rank| rank.state).collect()
}

fn waits_are_followed_through_all_buffers<B: Target>() {
    job::<B, _>(4, |r| {
        let ([tp, pp], word) = (crate::job::two_by_two(r, Duration::from_secs(10)), r.tensor(&[0]));
        r.host_sync();
        if r.rank == 3 {
            let job = snapshot_where(&r.group, |job| {
                let is_long =
                    |rank: &inspect::RankSnapshot| rank.waits().all(|it| it.seconds > 0.05);
                waits(job) == [[0, 1, 3], [1, 3, 3], [2, 3, 3]] && job.ranks.iter().all(is_long)
            });
            let call = |rank: usize, buffer: usize| {
                let buffer = &job.ranks[rank].buffers[buffer];
                let (call, name) = (&buffer.calls[0], buffer.name.as_deref().unwrap());
                (name, call.name.as_str(), call.sequence, call.wait.as_ref().unwrap().peer)
            };
            assert_eq!(call(0, 0), ("tensor", "all_reduce", Some(0), 1));
            assert_eq!(call(1, 1), ("pipeline", "pp_recv", Some(0), 1));
            assert_eq!(job.ranks[1].buffers[1].job_ranks, [Some(1), Some(3)]);
            assert!(job.ranks[0].buffers[0].counters.wait_seconds[1] > 0.0);
            assert!(job.ranks[3].buffers.iter().all(|buffer| buffer.calls.is_empty()));
            pp.pp_send(word, 0, r.call()).unwrap();
        } else if r.rank == 1 {
            r.finish(&pp, pp.pp_recv(word, 1, r.call())).unwrap();
        }
        r.finish(&tp, tp.all_reduce_in_place(word, ReduceOp::Sum, r.call())).unwrap();
        r.host_sync();
        assert_eq!(waits(&snapshot_where(&r.group, |_| true)), [[0; 3]; 0]);
        r.host_sync();
    });
}

#[test]
fn waits_on_the_cpu_are_shown() {
    job::<Host, _>(2, |r| {
        let buffer = r.build(r.builder().heap(1 << 12));
        let await_call = |name: &str, is_of_buffer: bool| {
            if r.rank == 1 {
                snapshot_where(&r.group, |job| {
                    let rank = &job.ranks[0];
                    let buffer = rank.buffers.first().filter(|_| is_of_buffer);
                    let calls = buffer.map_or(&rank.calls, |buffer| &buffer.calls);
                    waits(job) == [[0, 1, 1]] && calls.iter().any(|call| call.name.contains(name))
                });
            }
        };
        await_call("all-gather", false);
        r.group.all_gather(&[]).unwrap();
        await_call("alloc", true);
        buffer.alloc::<u8>(1).unwrap();
        await_call("recover", true);
        buffer.recover().unwrap();
        await_call("the job's recover", false);
        r.group.job().recover(&Recovery::new()).unwrap();
    });
}

#[test]
fn a_wait_for_spares_leads_to_the_vacant_place() {
    let both_have_seen = std::sync::Barrier::new(2);
    job::<Host, _>(3, |r| {
        let job = r.group.job();
        r.host_sync();
        if r.rank == 2 {
            return job.crash();
        }
        await_error(|| job.status());
        std::thread::scope(|scope| {
            let recovery = Recovery::new().wait_for_spares(std::time::Duration::from_secs(60));
            let (job, group, both_have_seen) = (&job, &r.group, &both_have_seen);
            scope.spawn(move || {
                snapshot_where(group, |job| {
                    let mut all = job.ranks.iter().flat_map(|rank| rank.waits());
                    waits(job) == [[0, 2, 2], [1, 2, 2]] && all.all(|wait| wait.seconds > 0.1)
                });
                both_have_seen.wait();
                job.abort();
            });
            assert_kind!(job.recover(&recovery), Aborted);
        });
    });
}

#[test]
fn a_deadlock_is_a_circle() {
    job::<Host, _>(3, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(64, 1)));
        if r.rank == 0 {
            let job = snapshot_where(&r.group, |job| waits(job) == [[1, 2, 1], [2, 1, 1]]);
            assert!(job.ranks.iter().flat_map(|rank| rank.waits()).all(|wait| wait.is_circular));
            buffer.abort();
            assert_eq!(waits(&snapshot_where(&r.group, all_have_failed)), [[0; 3]; 0]);
        } else {
            assert_kind!(buffer.pp_recv(&mut [0], 3 - r.rank, r.call()), Aborted);
        }
        r.host_sync();
    });
}

fn all_have_failed(job: &JobSnapshot) -> bool {
    job.ranks.iter().all(|rank| rank.buffers.iter().any(|buffer| buffer.error.is_some()))
}

#[test]
fn lost_ranks_are_told_from_those_that_have_left() {
    let id = UniqueId::new().unwrap();
    let join = |rank| Rendezvous::unique_id(rank, 3, &id).join().unwrap();
    let [lost, stays, leaves] = std::thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || join(rank))).map(|thread| thread.join().unwrap())
    });
    let job = snapshot_where(&stays, |job| states(job) == [RankState::Running; 3]);
    assert!(job.ranks.iter().all(|rank| rank.pid == Some(std::process::id())));
    lost.job().crash();
    drop(leaves);
    let expected = [RankState::Lost, RankState::Running, RankState::Left];
    snapshot_where(&stays, |job| states(job) == expected);

    let listed = eventually(|| inspect::jobs().unwrap().into_iter().find(|it| it.id() == job.id));
    drop(stays);
    eventually(|| listed.snapshot().unwrap().is_none().then_some(()));
}
