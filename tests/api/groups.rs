//! Splitting groups, and several buffers in one process.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use elastic_buffer::dict::{Array, Dict, Source};
use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    two_by_two_ranks_reduce_and_pass_on,
    replicated_tensors_go_as_slices_and_others_whole,
    slices_without_their_group_are_an_error,
    a_gather_that_lacks_a_rank_is_an_error_unless_allowed,
);

#[test]
fn a_rank_that_leaves_after_an_all_gather_waits_until_a_slow_peer_has_its_part() {
    let (id, part, is_slow) = (UniqueId::new().unwrap(), vec![7; 4 << 20], &Barrier::new(2));
    let join = |rank| {
        let group = Rendezvous::unique_id(rank, 2, &id).join().unwrap();
        let buffer = ElasticBuffer::builder(&group).build(Host::new()).unwrap();
        (buffer, group)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (_buffer, group) = join(0);
            is_slow.wait();
            group.all_gather(&part).unwrap();
        });
        let (buffer, group) = join(1);
        scope.spawn(move || {
            // By now this rank has sent its own part. It then reads nothing for a second.
            sleep(Duration::from_millis(200));
            buffer.cut_off(&[0]);
            is_slow.wait();
            sleep(Duration::from_secs(1));
            buffer.cut_off(&[]);
        });
        assert!(group.all_gather(&[]).unwrap()[0] == part);
    });
}

#[test]
fn a_split_orders_by_key_and_then_by_rank() {
    let found = job::<Host, _>(5, |r| {
        let part = r.group.split([7, 3, 7, 7, 0][r.rank], [5, 0, -1, 5, 0][r.rank]).unwrap();
        assert_eq!((part.global_ranks()[part.rank()], part.local_rank()), (r.rank, r.rank));
        assert_eq!(
            part.all_gather(&[r.rank as u8]).unwrap().concat(),
            Vec::from_iter(part.global_ranks().iter().map(|&rank| rank as u8))
        );
        // A split of a split still knows the job's numbers.
        let reversed = part.split(0, -(part.rank() as isize)).unwrap();
        assert!(reversed.global_ranks().iter().rev().eq(part.global_ranks()));
        (
            part.global_ranks().to_vec(),
            [part.first_rank(), part.prev_rank(), part.next_rank(), part.last_rank()],
            part.is_first(),
            part.is_last(),
        )
    });
    assert_eq!(found[0], (vec![2, 0, 3], [0, 0, 2, 2], false, false));
    assert_eq!(found[1], (vec![1], [0; 4], true, true));
    assert_eq!(found[2], (vec![2, 0, 3], [0, 2, 1, 2], true, false));
    assert_eq!(found[3], (vec![2, 0, 3], [0, 1, 0, 2], false, true));
}

#[test]
fn a_subgroup_needs_only_its_members() {
    job::<Host, _>(4, |r| {
        for bad in [&[r.rank, r.rank][..], &[r.next()]] {
            assert_kind!(r.group.subgroup(bad), InvalidArgument { .. });
        }
        assert_kind!(r.group.subgroup(&[r.rank, 4]), RankOutOfRange { .. });
        for _ in (0..2).filter(|_| r.rank != 1) {
            pause(20 * r.rank as u64);
            let part = r.group.subgroup(&[3, 0, 2]).unwrap();
            assert_eq!(part.all_gather(&[r.rank as u8]).unwrap().concat(), [3, 0, 2]);
        }
    });
}

#[test]
fn a_grid_has_tensor_ranks_nearest_and_stages_furthest() {
    let found = job::<Host, _>(12, |r| {
        let groups = r.group.grid(Grid::new().tensor(2).pipeline(3).expert(2)).unwrap();
        [groups.tensor, groups.expert, groups.pipeline].map(|group| group.global_ranks().to_vec())
    });
    assert_eq!(found[7], [vec![6, 7], vec![5, 7], vec![3, 7, 11]]);
    assert_eq!(found[0], [vec![0, 1], vec![0, 2], vec![0, 4, 8]]);
}

#[test]
fn a_wrong_grid_is_refused_on_all_ranks() {
    job::<Host, _>(4, |r| {
        for size in [0, 3, usize::MAX] {
            assert_kind!(
                r.group.grid(Grid::new().tensor(size).pipeline(2)),
                InvalidArgument { .. }
            );
        }
        let grid = if r.rank == 2 { Grid::new().expert(4) } else { Grid::new().tensor(4) };
        assert_kind!(r.group.grid(grid), ConfigMismatch { peer: 2, .. });
        assert_eq!(r.group.grid(Grid::new().tensor(4)).unwrap().pipeline.num_ranks(), 1);
    });
}

/// The buffers of a tensor group and of a pipeline.
fn two_by_two<B: Target>(r: &Rank<B>) -> [ElasticBuffer<B>; 2] {
    let groups = r.group.grid(Grid::new().tensor(2).pipeline(2)).unwrap();
    let builder = |group| ElasticBuffer::builder(group).timeout(std::time::Duration::from_secs(20));
    let tensor = || r.build(builder(&groups.tensor).collectives(1 << 18));
    let pipeline = || r.build(builder(&groups.pipeline).pipeline(Pipeline::new(1 << 15, 2)));
    [in_turns(r, groups.pipeline.rank(), tensor), in_turns(r, groups.tensor.rank(), pipeline)]
}

fn two_by_two_ranks_reduce_and_pass_on<B: Target>() {
    job::<B, _>(4, |r| {
        let [tp, pp] = two_by_two(r);
        for step in 0..20 {
            let hidden = r.tensor(&pattern(5000, 2 * step + tp.rank()));
            if pp.rank() == 1 {
                pp.pp_recv(hidden, 0, r.call()).unwrap();
            }
            tp.all_reduce_in_place(hidden, ReduceOp::Sum, r.call()).unwrap();
            if pp.rank() == 0 {
                pp.pp_send(hidden, 1, r.call()).unwrap();
            }
            let salts = [2 * step, 2 * step + 1].repeat(1 + pp.rank());
            assert!(r.read::<i32>(&tp, hidden, 5000) == sum_of_patterns(5000, salts));
        }
        r.host_sync();
    });
}

fn replicated_tensors_go_as_slices_and_others_whole<B: Target>() {
    job::<B, _>(4, |r| {
        let [tp, pp] = two_by_two(r);
        for (len, blocking) in [(1, true), (64, false), (30_001, true), (30_000, false)] {
            let own = |rank| pattern(len, 10 + rank);
            if pp.rank() == 0 {
                let mut dict = Dict::from_iter(
                    ["replicated", "own"].map(|key| (key, r.array(&own(tp.rank()), &[len]))),
                );
                dict.set_replicated("replicated", &tp).unwrap();
                assert_kind!(dict.set_replicated("absent", &tp), InvalidArgument { .. });
                pp.send_dict(&dict, 1, r.call()).unwrap();
                continue;
            }
            let source = Source::rank(0).gather_over(&tp);
            let dict = match blocking {
                true => pp.recv_dict(source, r.call()).unwrap(),
                false => {
                    let mut pending = pp.irecv_dict(source, r.call()).unwrap();
                    let before = tp.completed(Channel::Collectives).unwrap();
                    (0..3).for_each(|_| assert!(pending.get("replicated").unwrap().is_some()));
                    tp.synchronize(r.call()).unwrap();
                    assert_eq!(
                        tp.completed(Channel::Collectives).unwrap(),
                        before + 1,
                        "one gather"
                    );
                    pending.into_dict().unwrap()
                }
            };
            let read = |key| r.read::<i32>(&tp, dict.array(key).unwrap(), len);
            // The senders' tensors differ, which shows whose slice came from whom.
            assert!(read("replicated") == [&own(0)[..len / 2], &own(1)[len / 2..]].concat());
            assert!(read("own") == own(tp.rank()));
        }
        pp.synchronize(r.call()).unwrap();
        r.host_sync();
    });
}

fn a_gather_that_lacks_a_rank_is_an_error_unless_allowed<B: Target>() {
    job::<B, _>(4, |r| {
        let [tp, pp] = two_by_two(r);
        let is_sender = pp.rank() == 0;
        r.host_sync();
        let tp = (is_sender || tp.rank() == 0).then_some(tp);
        let tp = tp.as_ref().filter(|tp| tp.rank() == 0);
        r.host_sync();
        if let Some(tp) = tp.filter(|_| !is_sender) {
            assert_eq!(tp.recover().unwrap().active, [0]);
        }
        r.host_sync();
        if let Some(tp) = tp.filter(|_| is_sender) {
            let mut dict = Dict::from_iter([("x", r.array(&[1; 8], &[8]))]);
            dict.set_replicated("x", tp).unwrap();
            (0..4).try_for_each(|_| pp.send_dict(&dict, 1, r.call())).unwrap();
            pp.synchronize(r.call()).unwrap();
        } else if let Some(tp) = tp {
            for blocking in [true, false] {
                let receive = |source| match blocking {
                    true => pp.recv_dict(source, r.call()),
                    false => pp.irecv_dict(source, r.call()).unwrap().into_dict(),
                };
                let gathered = receive(Source::rank(0).gather_over(tp));
                let error = assert_kind!(gathered, Inactive { peer: 1, .. });
                assert_eq!((error.rank(), error.job_rank(1)), (Some(0), Some(3)));
                let dict = receive(Source::rank(0).gather_over(tp).allow_absent()).unwrap();
                assert_eq!(
                    r.read::<i32>(tp, dict.array("x").unwrap(), 8),
                    [1, 1, 1, 1, 0, 0, 0, 0]
                );
            }
        }
        r.host_sync();
    });
}

fn slices_without_their_group_are_an_error<B: Target>() {
    job::<B, _>(4, |r| {
        let [tp, pp] = two_by_two(r);
        if pp.rank() == 0 {
            let mut dict = Dict::from_iter([
                ("x", r.array(&[1, 2], &[2])),
                ("y", Array::host(vec![1], &[]).unwrap()),
            ]);
            assert_kind!(dict.set_replicated("y", &tp), InvalidArgument { .. });
            dict.set_replicated("x", &tp).unwrap();
            // The receiver's error may come first.
            let _ = pp.send_dict(&dict, 1, r.call());
        } else {
            let error = assert_kind!(pp.recv_dict(0, r.call()), BadMessage { .. });
            assert!(error.to_string().contains("gather_over"), "{error}");
        }
        r.host_sync();
    });
}
