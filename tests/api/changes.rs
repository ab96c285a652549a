//! `change`: resizing a buffer, and admitting and removing ranks.

use std::time::Duration;

use elastic_buffer::*;

use crate::harness::*;
use crate::moe::Layer;
use crate::recovery::drop_and_recover;
use crate::workload::{MAX_TOKENS, TOPOLOGIES, Topology, Workload, active};

on_both_back_ends!(
    graphs_outlast_every_resize,
    a_vacant_rank_slot_is_taken_and_a_rank_leaves,
    several_newcomers_join_in_one_change,
    newcomers_join_all_together_or_not_at_all,
    a_graph_follows_the_ring_round_a_gap_and_back,
    a_refused_change_changes_nothing,
    a_newcomer_that_does_not_fit_leaves_the_job_as_it_was,
    graphs_that_no_longer_fit_are_refused,
    named_slots_stay_put_when_a_rank_joins,
);

fn graphs_outlast_every_resize<B: Target>() {
    for topology in [Topology::Mapped, Topology::Hosts] {
        job::<B, _>(4, |r| {
            let buffer = topology.init(r);
            let workload = Workload::new(r, &buffer, topology, false);
            let (sent, received) = (r.tensor(&pattern(999, r.rank)), r.tensor(&[0; 999]));
            let shift = B::capture(&r.stream, || {
                buffer.send_recv(sent, r.next(), received, r.previous(), r.call()).unwrap()
            });
            let (address, first) = (workload.symmetric[0].as_ptr(), buffer.footprint());
            let mut sizes = Vec::new();
            for (slots, workspace, tokens) in [
                ((4000, 1), 2048, MAX_TOKENS - 10),
                ((1 << 20, 9), 8 << 20, 2 * MAX_TOKENS),
                ((1 << 15, 4), 1 << 16, MAX_TOKENS),
            ] {
                r.host_sync();
                let change = Change::new()
                    .pipeline(slots.0, slots.1)
                    .collectives(workspace)
                    .moe_max_tokens(tokens);
                buffer.change(&change).unwrap();
                workload.run(&buffer);
                buffer.copy_from_host(&[0; 999], received, r.call()).unwrap();
                shift();
                assert!(r.read::<i32>(&buffer, received, 999) == pattern(999, r.previous()));
                assert_kind!(
                    buffer.pp_send(r.tensor(&vec![0u8; slots.0 + 1]), r.next(), r.call()),
                    TooLarge { .. }
                );
                sizes.push(buffer.footprint());
            }
            assert!(
                sizes[0].device_bytes <= first.device_bytes
                    && first.device_bytes < sizes[1].device_bytes
            );
            assert_eq!((sizes[2], workload.symmetric[0].as_ptr()), (first, address));
            r.host_sync();
        });
    }
}

fn a_vacant_rank_slot_is_taken_and_a_rank_leaves<B: Target>() {
    for topology in TOPOLOGIES {
        let id = UniqueId::new().unwrap();
        job::<B, _>(4, |r| {
            let initial_ranks = r.group.split(r.rank / 3, 0).unwrap();
            let initial = (r.rank < 3).then(|| {
                let builder =
                    topology.configure(ElasticBuffer::builder(&initial_ranks), r.rank).capacity(5);
                let hint = builder.size_hint().unwrap();
                let buffer = r.build_for_graphs(builder);
                assert!(
                    matches!(topology, Topology::Hosts | Topology::Pinned)
                        || buffer.footprint() == hint
                );
                assert_eq!((buffer.num_ranks(), active(&buffer)), (5, vec![0, 1, 2]));
                let tensors = [3, 5, 3].map(|len| buffer.alloc::<i32>(len).unwrap());
                // This message stays undelivered between ranks 1 and 2 during the change.
                (r.rank == 1).then(|| buffer.send_object("kept", 2, r.call()).unwrap());
                (buffer, tensors)
            });
            r.host_sync();
            let (buffer, mut tensors) = match initial {
                Some((buffer, tensors)) => {
                    let ring = [(r.rank + 3) % 4, r.rank + 1];
                    buffer.change(&Change::new().admit(3, &id).peers(ring)).unwrap();
                    (buffer, tensors)
                }
                None => {
                    let buffer = topology.join(r, &id);
                    let [five, first, second] =
                        [5, 3, 3].map(|len| buffer.adopt::<i32>(len).unwrap());
                    assert_kind!(buffer.adopt::<i32>(3), InvalidArgument { .. });
                    (buffer, [first, five, second])
                }
            };
            let offsets = tensors
                .each_ref()
                .map(|tensor| tensor.as_ptr() as usize - tensors[0].as_ptr() as usize);
            assert_eq!(offsets, [0, 256, 512]);
            (r.rank == 2)
                .then(|| assert_eq!(buffer.recv_object::<String>(1, r.call()).unwrap(), "kept"));
            let [ours, _, theirs] = &mut tensors;
            buffer.copy_from_host(&[r.rank as i32; 3], ours, r.call()).unwrap();
            buffer.send_recv(ours, r.next(), theirs, r.previous(), r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, theirs, 3), [r.previous() as i32; 3]);

            let graph = B::capture(&r.stream, || {
                buffer.all_reduce_in_place(ours, ReduceOp::Sum, r.call()).unwrap()
            });
            r.host_sync();
            let epoch = buffer.change(&Change::new().remove(0)).unwrap();
            assert_eq!((epoch.number, epoch.active, epoch.lost), (2, vec![1, 2, 3], vec![0]));
            r.host_sync();
            graph();
            assert_eq!(r.peek::<i32>(&buffer, ours, 3), [if r.rank == 0 { -1 } else { 6 }; 3]);
            r.host_sync();
            if r.rank == 0 {
                assert_kind!(buffer.barrier(r.call()), Inactive { peer: 0, .. });
                assert_kind!(buffer.recover(), Evicted);
            }
            assert_eq!(buffer.destroy(), Ok(()));
        });
    }
}

fn several_newcomers_join_in_one_change<B: Target>() {
    for topology in TOPOLOGIES {
        let ids = [(); 6].map(|()| UniqueId::new().unwrap());
        job::<B, _>(6, |r| {
            let initial_ranks = r.group.split(r.rank / 3, 0).unwrap();
            let ring = Pipeline::new(1 << 15, 4).peers([r.previous(), r.next()]);
            let buffer = if r.rank < 3 {
                let builder = topology.configure(ElasticBuffer::builder(&initial_ranks), r.rank);
                let buffer = r.build(builder.capacity(6));
                // Ranks may list the newcomers in different orders.
                let order = if r.rank == 0 { [3, 4, 5] } else { [5, 3, 4] };
                let change =
                    order.iter().fold(Change::new(), |change, &new| change.admit(new, &ids[new]));
                let epoch = buffer.change(&change.peers([r.previous()]).peers([r.next()])).unwrap();
                assert_eq!((epoch.number, epoch.joined), (1, vec![3, 4, 5]));
                buffer
            } else {
                let builder = ElasticBuffer::newcomer(r.rank, &ids[r.rank]);
                r.build(topology.configure(builder, r.rank).pipeline(ring))
            };
            assert_eq!((buffer.epoch(), active(&buffer)), (1, Vec::from_iter(0..6)));
            let (ours, theirs) = (r.tensor(&pattern(99, r.rank)), r.tensor(&[0; 99]));
            r.host_sync();
            buffer.send_recv(ours, r.next(), theirs, r.previous(), r.call()).unwrap();
            buffer.all_reduce_in_place(ours, ReduceOp::Sum, r.call()).unwrap();
            assert_eq!(r.read::<i32>(&buffer, theirs, 99), pattern(99, r.previous()));
            assert_eq!(r.read::<i32>(&buffer, ours, 99), sum_of_patterns(99, 0..6));
            r.host_sync();
            // The newcomers need no initial rank to reach each other.
            if let Some((buffer, _)) = drop_and_recover(r, buffer, &[0, 1, 2]) {
                buffer.all_reduce_in_place(theirs, ReduceOp::Sum, r.call()).unwrap();
                assert_eq!(r.read::<i32>(&buffer, theirs, 99), sum_of_patterns(99, 2..5));
            }
            r.host_sync();
        });
    }
}

fn newcomers_join_all_together_or_not_at_all<B: Target>() {
    let ids = [(); 4].map(|()| UniqueId::new().unwrap());
    job::<B, _>(4, |r| {
        let initial_ranks = r.group.split(r.rank / 2, 0).unwrap();
        let buffer = (r.rank < 2).then(|| {
            r.build(ElasticBuffer::builder(&initial_ranks).capacity(5).collectives(1 << 16))
        });
        let admit = |pairs: [(usize, usize); 2]| {
            pairs.iter().fold(Change::new(), |change, &(rank, id)| change.admit(rank, &ids[id]))
        };
        let both = admit([(2, 2), (3, 3)]);
        let join = |rank| ElasticBuffer::newcomer(rank, &ids[r.rank]).build(r.backend.clone());
        if let Some(buffer) = &buffer {
            for (pairs, cause) in
                [([(2, 2), (2, 3)], "rank 2 is admitted twice"), ([(2, 2), (3, 2)], "with one id")]
            {
                let error = assert_kind!(buffer.change(&admit(pairs)), InvalidArgument { .. });
                assert!(error.to_string().contains(cause), "{error}");
            }
            let swapped = admit([(2, 2 + r.rank), (3, 3 - r.rank)]);
            assert_kind!(buffer.change(&swapped), CallMismatch { .. });
        }

        // One newcomer has the wrong rank, and every rank gets the error.
        let outcome = match &buffer {
            Some(buffer) => buffer.change(&both).map(drop),
            None => join(2 * r.rank - 2).map(drop),
        };
        assert_kind!(outcome, ConfigMismatch { ours, theirs, .. } if ours == "4" && theirs == "3");
        r.host_sync();

        // One newcomer is late. The other goes on waiting, and both join at the next try.
        let buffer = std::thread::scope(|scope| {
            let (id, backend) = (&ids[2], r.backend.clone());
            let early = (r.rank == 2)
                .then(|| scope.spawn(|| ElasticBuffer::newcomer(2, id).build(backend)));
            if let Some(buffer) = &buffer {
                buffer.set_timeout(Duration::from_secs(1));
                assert_kind!(buffer.change(&both), NeverStarted { missing, .. } if missing.contains(&3));
                buffer.set_timeout(Duration::from_secs(20));
                assert_eq!((buffer.epoch(), active(buffer)), (0, vec![0, 1]));
            }
            r.host_sync();
            match (buffer, early) {
                (Some(buffer), _) => buffer.change(&both).map(|_| buffer),
                (_, Some(early)) => early.join().unwrap(),
                _ => join(3),
            }
        });
        let (buffer, tensor) = (buffer.unwrap(), r.tensor(&[1 << r.rank]));
        r.host_sync();
        buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
        assert_eq!(r.read::<i32>(&buffer, tensor, 1), [15]);
        r.host_sync();
    });
}

fn a_graph_follows_the_ring_round_a_gap_and_back<B: Target>() {
    for topology in TOPOLOGIES {
        let id = UniqueId::new().unwrap();
        job_with_own_mappings::<B>(4, |r| {
            let (sent, received) = (
                raw::<B, i32>(r.tensor(&pattern(5000, r.rank)), 0, 5000),
                raw::<B, i32>(r.tensor(&[0; 5000]), 0, 5000),
            );
            // Two graphs: a shift round the ring, and a message through a named slot.
            let graphs = |buffer: &ElasticBuffer<B>| {
                let shift = || {
                    buffer
                        .send_recv(&sent, r.next(), &mut { received }, r.previous(), r.call())
                        .unwrap()
                };
                let named = || {
                    buffer
                        .pp_acquire::<u8>(0, 1, r.next(), r.call())
                        .unwrap()
                        .commit(r.call())
                        .unwrap();
                    buffer
                        .pp_wait::<u8>(0, 1, r.previous(), r.call())
                        .unwrap()
                        .release(r.call())
                        .unwrap();
                };
                [B::capture(&r.stream, shift), B::capture(&r.stream, named)]
            };
            let check = |buffer: &ElasticBuffer<B>, shift: &dyn Fn(), previous: usize| {
                shift();
                assert!(
                    r.read::<i32>(buffer, &received, 5000) == pattern(5000, previous),
                    "{topology:?}"
                );
            };
            let buffer = topology.init(r);
            let [shift, named] = graphs(&buffer);
            r.host_sync();
            let (buffer, [shift, named]) = match drop_and_recover(r, buffer, &[1]) {
                Some((buffer, _)) => {
                    let round =
                        |rank: usize, step: usize| if rank == 1 { (rank + step) % 4 } else { rank };
                    let [previous, next] = [round(r.previous(), 3), round(r.next(), 1)];
                    buffer.change(&Change::new().peers([previous, next])).unwrap();
                    check(&buffer, &shift, previous);
                    r.host_sync();
                    buffer
                        .change(&Change::new().admit(1, &id).peers([r.previous(), r.next()]))
                        .unwrap();
                    (buffer, [shift, named])
                }
                None => {
                    r.host_sync();
                    let buffer = topology.join(r, &id);
                    let graphs = graphs(&buffer);
                    (buffer, graphs)
                }
            };
            r.host_sync();
            check(&buffer, &shift, r.previous());
            // With several hosts, a port's peer changed its route and so its slots, which makes the
            // named slot's graph stale.
            if topology != Topology::Hosts {
                named();
            }
            buffer.barrier_blocking(r.call()).unwrap();
            r.host_sync();
        });
    }
}

fn a_refused_change_changes_nothing<B: Target>() {
    let id = UniqueId::new().unwrap();
    job::<B, _>(3, |r| {
        let buffer =
            r.build(r.builder().capacity(4).collectives(1 << 16).pipeline(Pipeline::new(64, 2)));
        let (before, tensor) = (buffer.footprint(), r.tensor(&[r.rank as i32]));
        buffer.pp_send(tensor, r.next(), r.call()).unwrap();
        let refused = |change: Change| buffer.change(&change);
        assert_kind!(refused(Change::new().collectives(4096 << r.rank)), CallMismatch { .. });
        assert_kind!(refused(Change::new().pipeline(128, 2)), Undelivered { .. });
        assert_kind!(refused(Change::new().remove(2)), Undelivered { .. });
        assert_kind!(refused(Change::new().peers([])), Undelivered { .. });
        assert_kind!(refused(Change::new().peers([r.next()])), UndeclaredPeer { .. });
        assert_kind!(refused(Change::new().remove(3)), Inactive { peer: 3, .. });
        assert_kind!(refused(Change::new().admit(4, &id)), RankOutOfRange { .. });
        for change in [
            Change::new().moe_max_tokens(8),
            Change::new().collectives(0),
            Change::new().pipeline(64, 0),
            Change::new().peers(0..3),
            Change::new().admit(1, &id),
            Change::new().remove(0).remove(1).remove(2),
        ] {
            assert_kind!(refused(change), InvalidArgument { .. });
        }
        buffer.pp_recv(tensor, r.previous(), r.call()).unwrap();
        assert_eq!(r.read::<i32>(&buffer, tensor, 1), [r.previous() as i32]);
        assert_kind!(refused(Change::new().pipeline(1 << 40, 2)), OutOfMemory { .. });
        r.host_sync();
        buffer.set_timeout(Duration::from_secs(1));
        assert_kind!(refused(Change::new().admit(3, &id).remove(0)), NeverStarted { missing, .. } if *missing == [3]);
        assert_eq!(
            (buffer.epoch(), buffer.footprint(), buffer.barrier_blocking(r.call())),
            (0, before, Ok(()))
        );
    });
}

fn a_newcomer_that_does_not_fit_leaves_the_job_as_it_was<B: Target>() {
    let ids = [(); 2].map(|()| UniqueId::new().unwrap());
    job::<B, _>(3, |r| {
        let initial_ranks = r.group.split(r.rank / 2, 0).unwrap();
        let builder = ElasticBuffer::builder(&initial_ranks)
            .capacity(4)
            .heap(64)
            .pipeline(Pipeline::new(64, 2).named_slots(1));
        let buffer = (r.rank < 2).then(|| r.build(builder));
        buffer.iter().for_each(|buffer| buffer.send_object(&r.rank, 1 - r.rank, r.call()).unwrap());
        r.host_sync();
        // The first newcomer has the wrong rank. The second cannot be mapped, which shows only in
        // the new epoch.
        let attempt = |id: &UniqueId, rank: usize| match &buffer {
            Some(buffer) => buffer.change(&Change::new().admit(2, id)).map(drop),
            None => ElasticBuffer::newcomer(rank, id)
                .host("elsewhere")
                .build(r.backend.clone())
                .map(drop),
        };
        assert_kind!(attempt(&ids[0], 3), ConfigMismatch { .. });
        assert_kind!(attempt(&ids[1], 2), NoRoute { .. });
        if let Some(buffer) = buffer {
            assert_eq!(
                (active(&buffer), buffer.recv_object(1 - r.rank, r.call())),
                (vec![0, 1], Ok(1 - r.rank))
            );
            buffer.barrier_blocking(r.call()).unwrap();
        }
    });
}

fn graphs_that_no_longer_fit_are_refused<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build_for_graphs(
            r.builder().moe(Moe::new(4, 16)).pipeline(Pipeline::new(64, 1).named_slots(1)),
        );
        let peer = r.next();
        let named =
            B::capture(&r.stream, || drop(buffer.pp_acquire::<u8>(0, 1, peer, r.call()).unwrap()));
        let mut layer = Layer::new(r, &buffer, &[0; 4], (2, 1, 4));
        let dispatch = |layer: &mut Layer<B>| {
            layer.dispatch_send(r, &buffer).and_then(|()| layer.dispatch_recv(r, &buffer))
        };
        let old = B::capture(&r.stream, || dispatch(&mut layer).unwrap());
        let after = |change: Change, run: &mut dyn FnMut()| {
            r.host_sync();
            buffer.change(&change).unwrap();
            r.host_sync();
            run();
            let outcome = r.finish(&buffer, buffer.barrier(r.call()));
            buffer.recover().unwrap();
            outcome
        };
        assert_kind!(after(Change::new().pipeline(256, 1), &mut || named()), StaleGraph { .. });
        assert_kind!(
            after(Change::new().moe_max_tokens(3), &mut || old()),
            TooManyTokens { num_tokens: 4, limit: 3, .. }
        );
        // More tokens come than the graph's handle has room for.
        let mut more = || match r.rank {
            0 => old(),
            _ => drop(dispatch(&mut Layer::new(r, &buffer, &[0; 5], (2, 1, 4)))),
        };
        assert_kind!(after(Change::new().moe_max_tokens(9), &mut more), StaleGraph { .. });
    });
}

fn named_slots_stay_put_when_a_rank_joins<B: Target>() {
    for topology in [Topology::Mapped, Topology::Tcp] {
        let id = UniqueId::new().unwrap();
        job::<B, _>(3, |r| {
            let initial_ranks = r.group.split(r.rank / 2, 0).unwrap();
            if r.rank == 2 {
                r.host_sync();
                return topology.join(r, &id).barrier_blocking(r.call()).unwrap();
            }
            let buffer = r.build(
                topology.configure(ElasticBuffer::builder(&initial_ranks), r.rank).capacity(3),
            );
            let address = || buffer.pp_acquire::<u8>(0, 1, 1 - r.rank, r.call()).unwrap().as_ptr();
            let before = address();
            r.host_sync();
            buffer.change(&Change::new().admit(2, &id).peers([1 - r.rank, 2])).unwrap();
            assert_eq!(address(), before);
            buffer.barrier_blocking(r.call()).unwrap();
        });
    }
}
