//! Giving the memory back, and taking it again.

use elastic_buffer::*;

use crate::harness::*;
use crate::moe::{HIDDEN, Layer, MAX_TOKENS, ids};

on_both_back_ends!(
    everything_works_again_and_live_tensors_stay,
    work_under_way_makes_suspend_refuse,
);

const MIB: usize = 1 << 20;

fn builder<B: Target>(r: &Rank<B>) -> Builder<'_, B> {
    let pipeline = Pipeline::new(MIB, 2).named_slots(1);
    r.builder()
        .collectives(MIB)
        .pipeline(pipeline)
        .moe(Moe::new(MAX_TOKENS, 4 * HIDDEN))
        .heap(64 * MIB)
}

fn everything_works_again_and_live_tensors_stay<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(2, |r| {
            let buffer = r.build(builder(r).transport(transport));
            let (whole, control) =
                (buffer.footprint(), r.builder().size_hint().unwrap().device_bytes);
            let (freed, mut kept) =
                (buffer.alloc::<u8>(4 * MIB).unwrap(), buffer.alloc::<i32>(1000).unwrap());
            let addresses = [0, 1].map(|rank| kept.peer_ptr(rank));
            buffer.copy_from_host(&pattern(1000, r.rank), &mut kept, r.call()).unwrap();
            drop(freed);
            for round in 0..3 {
                let (tensor, received) =
                    (r.tensor(&pattern(9000, round + r.rank)), r.tensor(&[0; 9000]));
                buffer.all_reduce_in_place(tensor, ReduceOp::Sum, r.call()).unwrap();
                buffer.send_recv(tensor, r.next(), received, r.next(), r.call()).unwrap();
                Layer::new(r, &buffer, &ids(9, 2, 6, round), (6, 2, HIDDEN)).check(r, &buffer);
                assert!(
                    r.read::<i32>(&buffer, received, 9000)
                        == sum_of_patterns(9000, round..round + 2)
                );

                buffer.resume().unwrap();
                (0..1 + r.rank).for_each(|_| buffer.suspend(r.call()).unwrap());
                assert_eq!(buffer.footprint().device_bytes, control + 2 * MIB);
                assert_kind!(buffer.barrier(r.call()), Suspended);
                assert_kind!(buffer.pp_send(tensor, r.next(), r.call()), Suspended);
                assert_kind!(buffer.recv_dict(r.next(), r.call()), Suspended);
                assert_kind!(buffer.alloc::<u8>(1), Suspended);
                assert_kind!(buffer.status(), Suspended);
                assert!(r.peek::<i32>(&buffer, &kept, 1000) == pattern(1000, r.rank));
                buffer.resume().unwrap();
                assert_eq!(
                    (buffer.footprint(), [0, 1].map(|rank| kept.peer_ptr(rank))),
                    (whole, addresses)
                );
            }
            // The next tensor spans pieces of the heap that were given back, and the one that was
            // kept.
            drop(kept);
            let mut large = buffer.alloc::<i32>(2 * MIB).unwrap();
            buffer.copy_from_host(&pattern(2 * MIB, r.rank), &mut large, r.call()).unwrap();
            buffer.all_reduce_in_place(&mut large, ReduceOp::Sum, r.call()).unwrap();
            assert!(r.read::<i32>(&buffer, &large, 2 * MIB) == sum_of_patterns(2 * MIB, 0..2));
            buffer.suspend(r.call()).unwrap();
            buffer.destroy().unwrap();
        });
    }
}

fn work_under_way_makes_suspend_refuse<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, tensor) = (r.build(builder(r)), r.tensor(&pattern(9000, r.rank)));
        if r.rank == 0 {
            buffer.pp_send(tensor, 1, r.call()).unwrap();
        }
        assert_kind!(buffer.suspend(r.call()), Undelivered { from: 0, to: 1, .. });
        if r.rank == 1 {
            buffer.pp_recv(tensor, 0, r.call()).unwrap();
        }
        assert!(r.read::<i32>(&buffer, tensor, 9000) == pattern(9000, 0));

        if r.rank == 0 {
            buffer.send_object(&1, 1, r.call()).unwrap();
        }
        assert_kind!(buffer.suspend(r.call()), Undelivered { from: 0, to: 1, .. });
        assert!(r.rank == 0 || buffer.recv_object(0, r.call()) == Ok(1));

        let slot = (r.rank == 0).then(|| buffer.pp_acquire::<u8>(0, 1, 1, r.call()).unwrap());
        assert_kind!(buffer.suspend(r.call()), InvalidArgument { .. });
        drop(slot);

        let pending = (r.rank == 1).then(|| buffer.irecv_dict(0, r.call()).unwrap());
        assert_kind!(buffer.suspend(r.call()), InvalidArgument { .. });
        match pending {
            Some(pending) => assert_eq!(pending.into_dict().unwrap().len(), 1),
            None => buffer.send_object(&1, 1, r.call()).unwrap(),
        }

        let mut layer = Layer::new(r, &buffer, &ids(9, 2, 6, r.rank), (6, 2, HIDDEN));
        layer.dispatch_send(r, &buffer).unwrap();
        let error = assert_kind!(buffer.suspend(r.call()), InvalidArgument { .. });
        assert!(error.to_string().contains("between its halves"), "{error}");
        layer.dispatch_recv(r, &buffer).unwrap();

        // The handle outlasts the buffer's memory.
        buffer.suspend(r.call()).and_then(|()| buffer.resume()).unwrap();
        layer.combine_send(r, &buffer).and_then(|()| layer.combine_recv(r, &buffer)).unwrap();
        assert!(r.read::<f32>(&buffer, layer.y, layer.expected.len()) == layer.expected);
    });
}
