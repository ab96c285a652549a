//! Buffers leak no descriptor, thread or mapping. This is a program of its own, so that other tests
//! do not disturb the counts.

use elastic_buffer::*;

/// Open descriptors, threads, and mappings of shared memory.
fn usage() -> [usize; 3] {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    [entries("/proc/self/fd"), entries("/proc/self/task"), maps.matches("memfd:").count()]
}

fn make(num_ranks: usize, transport: Transport) -> Vec<ElasticBuffer<Host>> {
    let id = UniqueId::new().unwrap();
    let rank = |rank| {
        let group = Rendezvous::unique_id(rank, num_ranks, &id).join().unwrap();
        let builder =
            ElasticBuffer::builder(&group).collectives(1 << 16).pipeline(Pipeline::new(64, 1));
        let buffer = builder.heap(64).transport(transport).build(Host::new()).unwrap();
        let mut one = [1];
        buffer.all_reduce_in_place(&mut one, ReduceOp::Sum, &HostStream::new()).unwrap();
        assert_eq!(one, [num_ranks as i32]);
        let dict = Some(dict::Dict::from_iter([("one", 1)]));
        buffer.ibroadcast_dict(dict, 0, &HostStream::new()).unwrap().wait().unwrap();
        buffer
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..num_ranks).map(|number| scope.spawn(move || rank(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The bytes of shared memory that this process maps.
fn shared_bytes() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let size = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    maps.lines().filter(|line| line.contains("memfd:")).map(size).sum()
}

fn suspend_keeps_only_what_it_says() {
    let group = Rendezvous::unique_id(0, 1, &UniqueId::new().unwrap()).join().unwrap();
    let builder = ElasticBuffer::builder(&group).collectives(1 << 20).heap(32 << 20);
    let buffer = builder.pipeline(Pipeline::new(1 << 20, 4)).build(Host::new()).unwrap();
    let (before, _tensor) = (usage(), buffer.alloc::<u8>(1).unwrap());
    let held = || buffer.footprint().device_bytes + buffer.footprint().pinned_bytes;
    for _ in 0..20 {
        buffer.suspend(&HostStream::new()).unwrap();
        assert!(shared_bytes() == held() && held() < 3 << 20);
        buffer.resume().unwrap();
        assert!(shared_bytes() == held() && usage() == before);
    }
}

/// Each of the other two ranks may have a folder open while this one counts.
const SCANS: usize = 2;

fn control_does_not_grow_with_groups_and_buffers() {
    let (id, counted) = (UniqueId::new().unwrap(), std::sync::Barrier::new(3));
    let rank = |rank| {
        let group = Rendezvous::unique_id(rank, 3, &id).join().unwrap();
        let control = || {
            counted.wait();
            let [descriptors, threads, _] = usage();
            counted.wait();
            [descriptors, threads]
        };
        let make = |_| {
            let part = group.split(0, 0).unwrap();
            (ElasticBuffer::builder(&part).collectives(1 << 16).build(Host::new()).unwrap(), part)
        };
        let (_one, with_one) = (make(0), control());
        let _more = [0; 8].map(make);
        assert!(control().iter().zip(with_one).all(|(now, before)| *now <= before + SCANS));
    };
    std::thread::scope(|scope| (0..3).for_each(|number| drop(scope.spawn(move || rank(number)))));
}

#[test]
fn groups_come_and_go_and_leave_nothing() {
    // First, since the threads of what follows can stay listed for a moment.
    let before = usage();
    suspend_keeps_only_what_it_says();
    control_does_not_grow_with_groups_and_buffers();
    let mut alive = Vec::new();
    for round in 0..50 {
        for num_ranks in [2, 4, 3] {
            // The previous group goes only once the next is there.
            alive = make(num_ranks, [Transport::Auto, Transport::Proxy, Transport::Tcp][round % 3]);
        }
    }
    assert!(usage().iter().zip(before).all(|(now, before)| *now > before));
    drop(alive);
    // A joined thread can stay listed for a moment.
    for _ in 0..100 {
        if usage() != before {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
    assert_eq!(usage(), before);
}
