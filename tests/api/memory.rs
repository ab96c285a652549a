//! Size hints, running out of memory, and the symmetric heap.

use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    the_size_hint_is_exact,
    too_little_memory_fails_on_all_ranks,
    the_heap_is_reused_once_all_ranks_have_freed,
    a_peers_copy_is_reached_by_its_address,
    a_symmetric_tensor_outlives_its_buffer,
    a_freed_heap_range_waits_for_the_buffer_that_borrowed_it,
    the_moes_bytes_are_known_without_a_group,
);

fn the_size_hint_is_exact<B: Target>() {
    for (num_ranks, transport) in [2, 4].into_iter().flat_map(|n| TRANSPORTS.map(|t| (n, t))) {
        job::<B, _>(num_ranks, |r| {
            let base = || r.builder().collectives(1 << 20).heap(12_345).transport(transport);
            let builder = base().pipeline(Pipeline::new(2 << 20, 3));
            let (without, hint) = (base().size_hint().unwrap(), builder.size_hint().unwrap());
            assert_eq!(r.build(builder).footprint(), hint);
            // Each neighbour takes `max_inflight` slots; twice that, and pinned, if it is proxied.
            let ring = (num_ranks - 1).min(2) * 3 * (2 << 20);
            let added = (
                hint.device_bytes - without.device_bytes,
                hint.pinned_bytes - without.pinned_bytes,
            );
            let for_dictionaries = (num_ranks - 1).min(2) * 2 * (128 << 10);
            let (device, pinned) =
                if transport == Transport::Auto { (ring, 0) } else { (0, 2 * ring) };
            assert_eq!(added, (device, pinned + for_dictionaries));
        });
    }
}

fn too_little_memory_fails_on_all_ranks<B: Target>() {
    let errors = job::<B, _>(3, |r| {
        // Rank 0 has no peers, and so needs next to nothing.
        let pipeline =
            Pipeline::new(1 << 42, 2).peers([&[][..], &[2], &[1]][r.rank].iter().copied());
        let error = assert_kind!(
            r.builder().pipeline(pipeline).build(r.backend.clone()),
            OutOfMemory { .. }
        );
        r.host_sync();
        r.build(r.builder()).barrier_blocking(r.call()).unwrap();
        error
    });
    assert!(
        errors.iter().all(|error| *error == errors[0] && error.rank() == Some(1)),
        "{errors:?}"
    );
}

fn the_heap_is_reused_once_all_ranks_have_freed<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = r.build(r.builder().heap(1024));
        let (first, second) = (buffer.alloc::<f32>(128).unwrap(), buffer.alloc::<u8>(512).unwrap());
        let address = first.as_ptr().cast();
        assert_eq!(second.as_ptr() as usize - address as usize, 512);
        assert_kind!(buffer.alloc::<f64>(usize::MAX), OutOfMemory { .. });
        assert_kind!(buffer.alloc::<u8>(r.rank), CallMismatch { .. });
        assert_kind!(first.slice(100..129), InvalidArgument { .. });

        let mut first = Some(first);
        first.take_if(|_| r.rank == 0);
        assert_kind!(buffer.alloc::<u8>(1), OutOfMemory { .. });
        first.into_iter().for_each(|tensor| buffer.free(tensor, r.call()).unwrap());
        assert_eq!(buffer.alloc::<u8>(512).unwrap().as_ptr(), address);
    });
}

fn a_peers_copy_is_reached_by_its_address<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().heap(4096).transport(transport));
            let tensor = buffer.alloc::<i32>(1000).unwrap();
            assert_eq!(
                (tensor.peer_ptr(r.rank), tensor.peer_ptr(3)),
                (Some(tensor.as_ptr()), None)
            );
            assert_eq!(tensor.peer_ptr(r.next()).is_some(), transport == Transport::Auto);
            if let Some(address) = tensor.peer_ptr(r.next()) {
                // SAFETY: the peer leaves its copy alone until the barrier.
                let mut theirs = unsafe { RawTensor::new(address.cast(), 1000, DType::I32) };
                buffer.copy_from_host(&pattern(1000, r.rank), &mut theirs, r.call()).unwrap();
                buffer.barrier(r.call()).unwrap();
                assert_eq!(r.read::<i32>(&buffer, &tensor, 1000), pattern(1000, r.previous()));
            }
        });
    }
}

fn a_symmetric_tensor_outlives_its_buffer<B: Target>() {
    job::<B, _>(2, |r| {
        let (old, new) =
            (r.build(r.builder().heap(4096)), r.build(r.builder().collectives(1 << 16)));
        let mut tensor = old.alloc::<i32>(1000).unwrap();
        old.copy_from_host(&pattern(1000, r.rank), &mut tensor, r.call()).unwrap();
        old.destroy().unwrap();
        // Freeing waits for the whole GPU, where a faster rank's kernel would be waiting for us.
        r.host_sync();
        new.all_reduce_in_place(
            &mut tensor,
            ReduceOp::Sum,
            r.call().algorithm(Algorithm::TwoShotPull),
        )
        .unwrap();
        assert_eq!(r.read::<i32>(&new, &tensor, 1000), sum_of_patterns(1000, 0..2));
    });
}

#[test]
fn a_slot_past_4_gib_is_reached() {
    if cfg!(feature = "unstable-tsan") {
        return eprintln!("SKIPPED: too large for the sanitizer's shadow memory");
    }
    job::<Host, _>(1, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(256 << 20, 17)));
        crate::pipeline::pass_round_the_ring(r, &buffer, 100, 17, 2);
    });
}

// Handles can be shared between threads.
const _: fn() = || {
    fn shared<T: Send + Sync>() {}
    shared::<(Group, ElasticBuffer<Cuda>, Symmetric<f32, Cuda>, SendSlot<'_, f32, Host>, Error)>();
};

fn a_freed_heap_range_waits_for_the_buffer_that_borrowed_it<B: Target>() {
    job::<B, _>(2, |r| {
        let borrower = r.build(r.builder().pipeline(Pipeline::new(1024, 1)));
        let alone = r.group.split(r.rank, 0).unwrap();
        let (owner, message) =
            (r.build(ElasticBuffer::builder(&alone).heap(1024)), r.tensor(&[7u8]));
        for suspends in [false, true] {
            let mut tensor = owner.alloc::<u8>(1).unwrap();
            r.host_sync();
            if r.rank == 1 {
                pause(100);
                borrower.pp_send(message, 0, r.call()).unwrap();
            } else {
                borrower.pp_recv(&mut tensor, 1, B::call(&r.other_stream)).unwrap();
                drop(tensor);
                if suspends { owner.suspend(r.call()) } else { owner.alloc::<u8>(1).map(drop) }
                    .unwrap();
                assert_eq!(borrower.completed(Channel::RecvFrom(1)), Ok(1 + u64::from(suspends)));
            }
            r.host_sync();
        }
    });
}

fn the_moes_bytes_are_known_without_a_group<B: Target>() {
    job::<B, _>(3, |r| {
        let moe = Moe::new(100, 14_336).batches(3);
        let [without, with] = [r.builder(), r.builder().moe(moe)].map(|it| it.size_hint().unwrap());
        let rounding = with.device_bytes - without.device_bytes - 3 * moe.bytes_per_peer().unwrap();
        assert!(rounding < 2 << 20);
    });
    assert_kind!(Moe::new(usize::MAX, 1).bytes_per_peer(), InvalidArgument { .. });
}
