//! A result that would lack an inactive rank's shard is an error, unless the caller allows it.

use elastic_buffer::*;

use crate::harness::*;
use crate::recovery::drop_and_recover;
use crate::workload::Topology;

on_both_back_ends!(a_missing_shard_fails_calls_and_graphs, an_empty_shard_may_be_missing);

/// Joins the first `len` elements of each of three ranks' inputs.
type Join<B> = fn(&ElasticBuffer<B>, [RawTensor; 2], usize, Call<'_, B>) -> Result<()>;

fn joins<B: Target>() -> [Join<B>; 5] {
    [
        |b, [x, mut y], len, call| b.all_gather(&x.slice(0..len)?, &mut y, Along::flat(), call),
        |b, [x, y], len, call| {
            let (sizes, mut y) = ([len, len, 1], y.slice(0..2 * len + 1)?);
            b.all_gather(&x.slice(0..len)?, &mut y, Along::flat().uneven(&sizes), call)
        },
        |b, [x, mut y], len, call| b.gather(&x.slice(0..len)?, &mut y, 0, call),
        |b, [x, mut y], _, call| b.all_to_all(&x, &mut y, call),
        |b, [x, y], len, call| {
            let (lens, all) = ([len, len, 1], 0..2 * len + 1);
            b.all_to_all_uneven(&x.slice(all.clone())?, &lens, &mut y.slice(all)?, &lens, call)
        },
    ]
}

fn a_missing_shard_fails_calls_and_graphs<B: Target>() {
    for (topology, len) in [(Topology::Mapped, 4), (Topology::Mapped, 9000), (Topology::Proxy, 4)] {
        job::<B, _>(3, |r| {
            let buffer = topology.init(r);
            let tensors = [7, 0].map(|it| raw::<B, i32>(r.tensor(&vec![it; 3 * len]), 0, 3 * len));
            let graphs = joins::<B>().map(|join| {
                let capture = || join(&buffer, tensors, len, r.call()).unwrap();
                (r.rank < 2).then(|| B::capture(&r.stream, capture))
            });
            r.host_sync();
            let Some((buffer, _)) = drop_and_recover(r, buffer, &[2]) else { return };
            let output = || r.peek::<i32>(&buffer, &tensors[1], 3 * len)[..=2 * len].to_vec();
            for (join, graph) in joins::<B>().into_iter().zip(graphs) {
                assert_kind!(join(&buffer, tensors, len, r.call()), Inactive { peer: 2, .. });
                buffer.recover().unwrap();

                buffer.copy_from_host(&vec![0; 3 * len], &mut { tensors[1] }, r.call()).unwrap();
                join(&buffer, tensors, len, r.call().allow_absent()).unwrap();
                // Its status may be that of the other rank's replay below.
                drop(buffer.barrier_blocking(r.call()));
                assert!(r.rank == 1 || output() == [vec![7; 2 * len], vec![0]].concat());

                graph.unwrap()();
                assert_kind!(buffer.synchronize(r.call()), Inactive { peer: 2, .. });
                assert!(r.rank == 1 || output() == vec![-1; 2 * len + 1]);
                buffer.recover().unwrap();
            }
        });
    }
}

fn an_empty_shard_may_be_missing<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = Topology::Mapped.init(r);
        let [x, y] = [7, 0].map(|it| raw::<B, i32>(r.tensor(&[it; 3]), 0, 3));
        let gather = |buffer: &ElasticBuffer<B>| {
            buffer.all_gather(&x, &mut { y }, Along::flat().uneven(&[3, 0]), r.call()).unwrap()
        };
        let graph = (r.rank == 0).then(|| B::capture(&r.stream, || gather(&buffer)));
        r.host_sync();
        let Some((buffer, _)) = drop_and_recover(r, buffer, &[1]) else { return };
        graph.unwrap()();
        assert_eq!(r.read::<i32>(&buffer, &y, 3), [7; 3]);
        gather(&buffer);
        buffer.synchronize(r.call()).unwrap();
    });
}
