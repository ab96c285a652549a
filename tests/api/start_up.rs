//! How ranks find each other, and what they must agree on.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use elastic_buffer::*;

use crate::harness::*;

/// Runs `body` for each claimed rank, a thread each.
fn threads<T: Send>(ranks: &[usize], body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let body = &body;
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.iter().map(|&rank| scope.spawn(move || body(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn at_address(rank: usize, num_ranks: usize, address: SocketAddr) -> Rendezvous {
    Rendezvous::master(rank, num_ranks, address).unwrap().token("ours")
}

/// The sum of `value` over the group.
fn sum(group: Group, value: i64) -> i64 {
    let buffer = ElasticBuffer::builder(&group).collectives(1 << 16).build(Host::new()).unwrap();
    drop(group);
    let mut tensor = [value];
    buffer.all_reduce_in_place(&mut tensor, ReduceOp::Sum, &HostStream::new()).unwrap();
    tensor[0]
}

#[test]
fn ranks_join_at_an_address_in_any_order_and_twice_on_one_port() {
    let address = free_address();
    let sums = threads(&[0, 1, 2], |rank| {
        pause(60 - 30 * rank as u64);
        [1, 10].map(|value| sum(at_address(rank, 3, address).join().unwrap(), value))
    });
    assert_eq!(sums, [[3, 30]; 3]);
}

#[test]
fn a_brokered_id_serves_one_group_whose_ranks_come_in_any_order() {
    let id = UniqueId::from_bytes(&UniqueId::brokered().unwrap().to_bytes()).unwrap();
    let sums = threads(&[0, 1, 2], |rank| {
        pause([30, 0, 60][rank]);
        sum(Rendezvous::unique_id(rank, 3, &id).join().unwrap(), rank as i64)
    });
    assert_eq!(sums, [3; 3]);
    let late = || Rendezvous::unique_id(1, 3, &id).timeout(Duration::from_millis(50)).join();
    eventually(|| late().unwrap_err().to_string().contains("serves one group").then_some(()));
}

#[test]
fn tokens_that_differ_are_named_on_all_ranks() {
    let address = free_address();
    threads(&[0, 1, 2], |rank| {
        let token = if rank == 2 { "theirs" } else { "ours" };
        let joined =
            at_address(rank, 3, address).token(token).timeout(Duration::from_secs(3)).join();
        let other = if rank == 2 { 0 } else { 2 };
        let error = assert_kind!(joined, TokenMismatch { peer, .. } if *peer == other);
        assert!(error.to_string().contains("EBUF_TOKEN") && !error.to_string().contains("ours"));
    });
}

#[test]
fn two_ids_are_two_jobs() {
    let ids = [(); 2].map(|()| UniqueId::new().unwrap().to_bytes());
    let join = |i: usize| {
        Rendezvous::unique_id(i / 2, 2, &UniqueId::from_bytes(&ids[i % 2]).unwrap()).join().unwrap()
    };
    assert_eq!(threads(&[0, 1, 2, 3], |i| sum(join(i), 1 << i)), [5, 10, 5, 10]);
    assert_kind!(UniqueId::from_bytes(&[0; 128]), InvalidArgument { .. });
    assert_kind!(UniqueId::from_bytes(&ids[0][..127]), InvalidArgument { .. });
}

#[test]
fn an_id_can_carry_an_address() {
    let address = free_address();
    let [id, other] = [(); 2].map(|()| UniqueId::at(address).unwrap().to_bytes());
    let join =
        |rank, id: &[u8]| Rendezvous::unique_id(rank, 2, &UniqueId::from_bytes(id).unwrap()).join();
    let sums = threads(&[0, 1], |rank| {
        if rank == 1 {
            assert_kind!(join(1, &other), AddressInUse { .. });
        }
        sum(join(rank, &id).unwrap(), 3)
    });
    assert_eq!(sums, [6, 6]);
}

#[derive(Clone)]
struct InMemoryBootstrap {
    rank: usize,
    index: usize,
    shared: Arc<(Mutex<[Vec<u8>; 3]>, Barrier)>,
}

impl Bootstrap for InMemoryBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }
    fn num_ranks(&self) -> usize {
        3
    }
    fn all_gather(
        &mut self,
        bytes: &[u8],
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        let (parts, barrier) = &*self.shared;
        parts.lock().unwrap()[self.index] = bytes.to_vec();
        barrier.wait();
        let all = parts.lock().unwrap().to_vec();
        barrier.wait();
        Ok(all)
    }
}

#[test]
fn through_the_callers_bootstrap() {
    let shared = Arc::new((Mutex::default(), Barrier::new(3)));
    let join = |rank, index| {
        Group::from_bootstrap(InMemoryBootstrap { rank, index, shared: shared.clone() })
    };
    assert_eq!(threads(&[0, 1, 2], |rank| sum(join(rank, rank).unwrap(), 2)), [6; 3]);
    threads(&[0, 1, 2], |index| {
        assert_kind!(join(index.min(1), index), DuplicateRank { duplicate: 1, .. })
    });
    threads(&[0, 1, 2], |index| {
        assert_kind!(join(index + 1, index), RankOutOfRange { given: 3, .. })
    });
}

#[test]
fn a_duplicate_rank_fails_everyone() {
    let id = UniqueId::new().unwrap();
    threads(&[0, 1, 1], |rank| {
        assert_kind!(Rendezvous::unique_id(rank, 3, &id).join(), DuplicateRank { duplicate: 1, .. })
    });
}

#[test]
fn unequal_numbers_of_ranks_fail_everyone() {
    let id = UniqueId::new().unwrap();
    threads(&[0, 1], |rank| {
        assert_kind!(
            Rendezvous::unique_id(rank, 2 + rank, &id).join(),
            ConfigMismatch { peer: 1, .. }
        )
    });
}

#[test]
fn a_rank_that_never_starts_is_named() {
    for (present, absent) in [([0, 2], 1), ([1, 2], 0)] {
        let id = UniqueId::new().unwrap();
        threads(&present, |rank| {
            let joined = Rendezvous::unique_id(rank, 3, &id).timeout(Duration::from_secs(1)).join();
            assert_kind!(joined, NeverStarted { missing, .. } if *missing == [absent]);
        });
    }
}

#[test]
fn a_bad_rank_or_address_is_refused_at_once() {
    let id = UniqueId::new().unwrap();
    assert_kind!(
        Rendezvous::unique_id(2, 2, &id).join(),
        RankOutOfRange { given: 2, num_ranks: 2, .. }
    );
    assert_kind!(Rendezvous::unique_id(0, 0, &id).join(), InvalidArgument { .. });
    assert_kind!(Rendezvous::unique_id(0, MAX_JOB_RANKS + 1, &id).join(), InvalidArgument { .. });
    assert_kind!(Rendezvous::master(0, 2, "127.0.0.1:0"), InvalidArgument { .. });
    assert_kind!(Rendezvous::master(0, 2, "no port"), InvalidArgument { .. });
}

#[test]
fn a_port_in_use_is_named() {
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = occupant.local_addr().unwrap();
    threads(&[0, 1], |rank| {
        let joined = at_address(rank, 2, address).timeout(Duration::from_millis(100)).join();
        let error = assert_kind!(joined, AddressInUse { .. });
        assert!(
            error.rank() == Some(rank) && error.to_string().contains(&address.port().to_string())
        );
    });
}

#[test]
fn stray_connections_neither_join_nor_stall() {
    let address = free_address();
    let sums = threads(&[0, 1], |rank| {
        let mut strays = Vec::new();
        for bytes in [
            &b""[..],
            b"GET / HTTP/1.1\r\n\r\n",
            &[200, 0, 0, 0, 0, 0, b'{'],
            &[255, 255, 255, 255, 0, 0],
        ]
        .into_iter()
        .filter(|_| rank == 1)
        {
            let mut stray =
                std::iter::repeat_with(|| TcpStream::connect(address).inspect_err(|_| pause(5)))
                    .flatten()
                    .next()
                    .unwrap();
            stray.write_all(bytes).unwrap();
            strays.push(stray);
        }
        sum(at_address(rank, 2, address).join().unwrap(), 4)
    });
    assert_eq!(sums, [8, 8]);
}

#[test]
fn a_rank_that_leaves_before_the_build_is_named() {
    let id = UniqueId::new().unwrap();
    threads(&[0, 1, 2], |rank| {
        let group = Rendezvous::unique_id(rank, 3, &id).join().unwrap();
        if rank != 2 {
            assert_kind!(
                ElasticBuffer::builder(&group).build(Host::new()),
                PeerLost { peer: 2, .. }
            );
        }
    });
}

#[test]
fn bad_settings_on_one_rank_fail_all_alike() {
    type Change = for<'g> fn(Builder<'g, Host>) -> Builder<'g, Host>;
    let cases: [(&str, Change); 10] = [
        ("max_tensor_bytes is 64 here but 65 on rank 2", |b| b.pipeline(Pipeline::new(65, 2))),
        ("max_inflight_tensors is 2 here but 3 on rank 2", |b| b.pipeline(Pipeline::new(64, 3))),
        ("heap is 0 here but 1 on rank 2", |b| b.heap(1)),
        ("transport is Auto here but Proxy on rank 2", |b| b.transport(Transport::Proxy)),
        ("rank 2: rank 1 is not a pipeline peer", |b| b.pipeline(Pipeline::new(64, 2).peers([3]))),
        ("rank 2: rank 4 is out of range", |b| b.pipeline(Pipeline::new(64, 2).peers([4]))),
        ("rank 2: max_inflight_tensors must be", |b| b.pipeline(Pipeline::new(64, 0))),
        ("rank 2: collectives is 1 bytes", |b| b.collectives(1)),
        ("rank 2: heap is 18446744073709551615 bytes", |b| b.heap(usize::MAX)),
        ("rank 2: num_sms", |b| b.num_sms(0)),
    ];
    job::<Host, _>(4, |r| {
        for (cause, change) in cases {
            let builder = r.builder().pipeline(Pipeline::new(64, 2));
            let message = if r.rank == 2 { change(builder) } else { builder }
                .build(Host::new())
                .unwrap_err()
                .to_string();
            assert!(message.contains(cause), "{message}");
        }
    });
}

#[test]
fn without_a_gpu_cuda_is_an_error_and_not_a_panic() {
    match Cuda::device_count() {
        Ok(1..) => eprintln!("SKIPPED: this machine has a GPU"),
        _ => drop(assert_kind!(Cuda::new(0), Unsupported { .. } | ErrorKind::System { .. })),
    }
}
