//! A buffer's counters.

use elastic_buffer::moe::*;
use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    calls_and_bytes_are_counted_through_graphs_and_recoveries,
    named_slots_and_moe_calls_count_once,
    a_wait_is_counted_against_the_late_peer,
);

/// The calls and the bytes of collectives, sends, receives and MoE.
fn traffic<B: Target>(r: &Rank<B>, buffer: &ElasticBuffer<B>) -> [(u64, u64); 4] {
    buffer.synchronize(r.call()).unwrap();
    r.host_sync();
    buffer.counters().traffic().map(|(_, traffic)| (traffic.calls, traffic.bytes))
}

fn calls_and_bytes_are_counted_through_graphs_and_recoveries<B: Target>() {
    job::<B, _>(2, |r| {
        let builder = r.builder().collectives(1 << 16).pipeline(Pipeline::new(64, 2));
        let buffer = r.build_for_graphs(builder.first_count(1000));
        let (three, six) = (r.tensor(&[1i32; 3]), r.tensor(&[0i32; 6]));
        let graph = B::capture(&r.stream, || {
            buffer.all_reduce_in_place(six, ReduceOp::Sum, r.call()).unwrap()
        });
        assert_eq!(traffic(r, &buffer), [(0, 0); 4]);

        buffer.barrier(r.call()).unwrap();
        buffer.all_reduce_in_place(three, ReduceOp::Sum, r.call()).unwrap();
        buffer.broadcast(six, 1, r.call()).unwrap();
        graph();
        buffer.pp_send(three, r.next(), r.call()).unwrap();
        let before = traffic(r, &buffer);
        assert_eq!(before, [(4, 36), (1, 12), (0, 0), (0, 0)]);

        // Neither a recovery's barrier counts, nor the message that it sends again.
        buffer.recover().unwrap();
        r.group.job().recover(&Recovery::new()).unwrap();
        buffer.change(&Change::new().collectives(1 << 17)).unwrap();
        assert_eq!((traffic(r, &buffer), buffer.counters().recoveries), (before, 2));
        buffer.pp_recv(three, r.next(), r.call()).unwrap();
        buffer.barrier(r.call()).unwrap();
        assert_eq!(traffic(r, &buffer), [(5, 36), (1, 12), (1, 12), (0, 0)]);

        let before = buffer.counters().traffic();
        r.host_sync();
        buffer.abort();
        assert_kind!(buffer.all_reduce_in_place(three, ReduceOp::Sum, r.call()), Aborted);
        buffer.close();
        assert_eq!(buffer.counters().traffic(), before);
    });
}

fn named_slots_and_moe_calls_count_once<B: Target>() {
    job::<B, _>(2, |r| {
        let pipeline = Pipeline::new(64, 1).named_slots(1);
        let buffer = r.build(r.builder().pipeline(pipeline).moe(Moe::new(4, 32)));
        let routing = Routing::new(2, 2, 1).grouped(1);
        let (x, ids, y) = (r.tensor(&[1f32; 16]), r.tensor(&[0i32, 1]), r.tensor(&[0f32; 16]));
        let handle = r.tensor(&vec![0i32; buffer.moe_handle_len(&routing).unwrap()]);
        let rows = r.tensor(&vec![0f32; 8 * buffer.moe_max_rows(&routing).unwrap()]);
        r.host_sync();

        let (input, output) = (DispatchIn::new(x, 8).ids(ids), DispatchOut::new(rows, 8));
        buffer.dispatch(&routing, handle, input, output, r.call()).unwrap();
        let (input, output) = (CombineIn::new(rows, 8), CombineOut::new(y, 8));
        buffer.combine(&routing, handle, input, output, r.call()).unwrap();
        buffer.pp_acquire::<i32>(0, 5, r.next(), r.call()).unwrap().commit(r.call()).unwrap();
        buffer.pp_wait::<i32>(0, 5, r.next(), r.call()).unwrap().release(r.call()).unwrap();
        assert_eq!(traffic(r, &buffer), [(0, 0), (1, 20), (1, 20), (2, 128)]);
    });
}

fn a_wait_is_counted_against_the_late_peer<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build(r.builder().pipeline(Pipeline::new(64, 1)));
        let word = r.tensor(&[0]);
        r.host_sync();
        let start = std::time::Instant::now();
        std::thread::scope(|scope| {
            if r.rank == 0 {
                let (buffer, stream) = (&buffer, &r.stream);
                scope.spawn(move || buffer.pp_recv(word, 2, B::call(stream)).unwrap());
                eventually(|| (buffer.counters().wait_seconds[2] > 0.1).then_some(()));
            }
            r.host_sync();
            if r.rank == 2 {
                buffer.pp_send(r.tensor(&[7]), 0, r.call()).unwrap();
            }
        });
        buffer.synchronize(r.call()).unwrap();
        let waited = buffer.counters().wait_seconds;
        assert_eq!(waited[..2], [0.0; 2]);
        assert_eq!(waited[2] > 0.0, r.rank == 0);
        // The first sample stands for the interval before it, which is 0.1 s at most.
        assert!(waited[2] < start.elapsed().as_secs_f64() + 0.1, "{waited:?}");
    });
}
