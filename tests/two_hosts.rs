//! Jobs on two hosts, which are the network namespaces of `scripts/netns-lab`. Each test starts
//! itself again in there, with a thread for each rank.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Barrier;
use std::time::Duration;

use elastic_buffer::*;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, eth, socket_with, sockopt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const INSIDE: &str = "EBUF_TEST_IN_LAB";

/// False outside the lab, once the calling test has passed inside it.
fn is_in_lab() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let lab = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/netns-lab"))
        .args(["timeout", "120"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[lab.stdout, lab.stderr].concat()).into_owned();
    assert!(lab.status.success() && text.contains("1 passed"), "{text}");
    false
}

/// Moves this thread, and the threads that it starts, to a host.
fn move_to(host: usize) {
    if host == 1 {
        let namespace = File::open("/run/netns/host1").unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }
}

/// Makes this thread's host reset all connections with the other, or stop doing so.
fn set_firewall(on: bool) {
    let rules = "add table ip t; add chain ip t i { type filter hook input priority 0; }
        add rule ip t i iifname cable ip protocol tcp reject with tcp reset";
    let status = Command::new("nft").arg(if on { rules } else { "delete table ip t" }).status();
    assert!(status.unwrap().success());
}

/// Runs a rank on each of `hosts`. `firewall(on)` is collective.
fn job(hosts: &[usize], body: impl Fn(Job, ElasticBuffer<Host>, &dyn Fn(bool)) + Sync) {
    let id = UniqueId::at(format!("10.9.0.{}:29500", hosts[0] + 1)).unwrap();
    let barrier = Barrier::new(hosts.len());
    let rank = |rank: usize| {
        move_to(hosts[rank]);
        let group = Rendezvous::unique_id(rank, hosts.len(), &id).join().unwrap();
        let builder = ElasticBuffer::builder(&group).silence_limit(Duration::from_secs(1));
        let buffer = builder.pipeline(Pipeline::new(64, 1)).collectives(1 << 16).build(Host::new());
        body(group.job(), buffer.unwrap(), &|on| {
            barrier.wait();
            if rank == 0 {
                set_firewall(on);
            }
            barrier.wait();
        });
    };
    std::thread::scope(|scope| (0..hosts.len()).for_each(|it| drop(scope.spawn(move || rank(it)))));
}

fn await_kind(status: impl Fn() -> Result<()>, is_wanted: impl Fn(&ErrorKind) -> bool) {
    while !status().is_err_and(|error| is_wanted(error.kind())) {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn count_ranks(buffer: &ElasticBuffer<Host>) -> i32 {
    let mut count = [1];
    buffer.all_reduce_in_place(&mut count, ReduceOp::Sum, &HostStream::new()).unwrap();
    count[0]
}

#[test]
fn in_namespaces_halves_that_were_reset_go_on_together() {
    if !is_in_lab() {
        return;
    }
    job(&[0, 0, 1, 1], |job, buffer, firewall| {
        let (rank, stream, mut word) = (job.rank(), HostStream::new(), [9]);
        buffer.pp_send(&[rank as i32], (rank + 1) % 4, &stream).unwrap();
        firewall(true);
        await_kind(|| buffer.status(), |_| true);
        let error = job.recover(&Recovery::new()).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::NoMajority { .. }), "{error}");
        firewall(false);
        let recovered =
            std::iter::repeat_with(|| job.recover(&Recovery::new())).find_map(Result::ok);
        assert!(recovered.unwrap().lost.is_empty());
        buffer.pp_recv(&mut word, (rank + 3) % 4, &stream).unwrap();
        assert_eq!((word, count_ranks(&buffer)), ([(rank as i32 + 3) % 4], 4));
    });
}

#[test]
fn in_namespaces_a_rank_that_was_cut_off_learns_that_it_is_evicted() {
    if !is_in_lab() {
        return;
    }
    // The higher rank of a pair is the one that dials.
    for (hosts, alone) in [([0, 1, 1], 0), ([0, 0, 1], 2)] {
        job(&hosts, |job, buffer, firewall| {
            firewall(true);
            await_kind(|| buffer.status(), |_| true);
            if job.rank() != alone {
                await_kind(|| job.status(), |_| true);
                assert_eq!(
                    (buffer.recover().unwrap().lost, count_ranks(&buffer)),
                    (vec![alone], 2)
                );
            }
            firewall(false);
            if job.rank() == alone {
                await_kind(|| job.status(), |kind| *kind == ErrorKind::Evicted);
                assert_eq!(*buffer.recover().unwrap_err().kind(), ErrorKind::Evicted);
            }
            firewall(true);
            firewall(false);
        });
    }
}

#[test]
fn in_namespaces_a_spare_on_another_host_outlives_its_contact() {
    if !is_in_lab() {
        return;
    }
    let id = UniqueId::at("10.9.0.1:29600").unwrap();
    let spare = std::thread::spawn(move || {
        move_to(1);
        let mut place = Spare::new(&id).join(Host::new()).unwrap();
        assert_eq!((place.group.rank(), count_ranks(&place.take_buffer(None).unwrap())), (0, 4));
    });
    let is_waiting = Barrier::new(4);
    job(&[0, 0, 1, 1], |job, buffer, _| {
        if job.rank() == 0 {
            job.accept_spares(&id).unwrap();
        }
        while job.num_spares() == 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
        job.accept_spares(&id).unwrap();
        is_waiting.wait();
        if job.rank() == 0 {
            return job.crash();
        }
        await_kind(|| job.status(), |_| true);
        let recovered = job.recover(&Recovery::new().wait_for_spares(Duration::from_secs(60)));
        assert_eq!((recovered.unwrap().joined, count_ranks(&buffer)), (vec![0], 4));
    });
    spare.join().unwrap();
}

/// Whether a tensor, and the text of a control message, can be read on the cable.
fn are_readable_on_the_cable() -> [bool; 2] {
    const TEXTS: [&str; 2] = ["a tensor's bytes", "the reason for a refusal"];
    let tap =
        socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, Some(eth::ALL));
    let tap = tap.unwrap();
    sockopt::set_socket_recv_buffer_size(&tap, 8 << 20).unwrap();
    let has_arrived = Barrier::new(2);
    job(&[0, 1], |_, buffer, _| {
        let mut tensor = TEXTS[0].as_bytes().to_vec();
        buffer.broadcast(&mut tensor, 0, &HostStream::new()).unwrap();
        has_arrived.wait();
        if buffer.rank() == 0 {
            buffer.refuse(TEXTS[1]);
        }
        await_kind(|| buffer.status(), |kind| kind.to_string().contains(TEXTS[1]));
    });
    let (mut all, mut packet) = (String::new(), vec![0; 1 << 17]);
    while let Ok((count, _)) = rustix::net::recv(&tap, &mut packet[..], RecvFlags::DONTWAIT) {
        all += &String::from_utf8_lossy(&packet[..count]);
    }
    TEXTS.map(|text| all.contains(text))
}

#[test]
fn in_namespaces_nothing_crosses_in_the_clear_unless_encryption_is_off() {
    if is_in_lab() {
        assert_eq!(are_readable_on_the_cable(), [false; 2]);
        // SAFETY: in the lab only this test runs, and it has dropped its job.
        unsafe { std::env::set_var("EBUF_ENCRYPTION", "off") };
        assert_eq!(are_readable_on_the_cable(), [true; 2]);
    }
}
