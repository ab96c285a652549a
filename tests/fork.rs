//! What a forked child can and cannot do. It is a program of its own, since a child would inherit
//! other tests' buffers.

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::*;

const TRANSPORTS: [Transport; 3] = [Transport::Auto, Transport::Proxy, Transport::Tcp];
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Runs `body` in a child with its copy of `owned`. Returns the parent's `owned`, and a function
/// that waits for the child and says whether it passed.
fn fork<T>(owned: T, body: impl FnOnce(T)) -> (T, impl FnOnce() -> bool) {
    // SAFETY: the child ends here, and the alarm ends it if it finds a lock held.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| body(owned))).is_err().into());
        }
        child
    };
    assert!(child > 0);
    (owned, move || {
        let mut status = -1;
        // SAFETY: writes only `status`.
        unsafe { libc::waitpid(child, &mut status, 0) };
        status == 0
    })
}

fn join(rank: usize, num_ranks: usize, id: &UniqueId) -> Group {
    Rendezvous::unique_id(rank, num_ranks, id).join().unwrap()
}

fn build(group: &Group, transport: Transport, host: Host) -> ElasticBuffer<Host> {
    let builder = ElasticBuffer::builder(group).transport(transport).collectives(1 << 16).heap(64);
    builder.pipeline(Pipeline::new(64, 2).named_slots(1)).build(host).unwrap()
}

fn sum(buffer: &ElasticBuffer<Host>, value: i32) -> Result<i32> {
    let mut values = [value];
    buffer.all_reduce_in_place(&mut values, ReduceOp::Sum, &HostStream::new()).map(|()| values[0])
}

fn open_sockets() -> usize {
    let targets = std::fs::read_dir("/proc/self/fd").unwrap();
    let targets = targets.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

fn shared_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:elastic-buffer").count()
}

#[track_caller]
fn assert_forked<T>(outcome: Result<T>) {
    assert_eq!(outcome.map(drop).unwrap_err().kind(), &ErrorKind::Forked);
}

#[test]
fn a_childs_calls_fail_and_its_drops_leave_the_job_alone() {
    let _alone = ONE_AT_A_TIME.lock();
    for transport in TRANSPORTS {
        let (id, stream, host) = (UniqueId::new().unwrap(), &HostStream::new(), Host::new());
        let peer = std::thread::spawn(move || {
            let buffer = build(&join(1, 2, &id), transport, Host::new());
            buffer.alloc::<i32>(1).unwrap();
            let total = sum(&buffer, 2).unwrap();
            buffer.send_dict(&dict::Dict::from_iter([("total", total)]), 0, &HostStream::new())
        });
        let group = join(0, 2, &id);
        let buffer = build(&group, transport, host.clone());
        let mut tensor = buffer.alloc::<i32>(1).unwrap();
        buffer.copy_from_host(&[7], &mut tensor, stream).unwrap();
        let (folder, profiler) = (tempfile::tempdir().unwrap(), Profiler::new());
        let path = folder.path().join("trace.json");
        let recording = profiler.record(&buffer, &path).unwrap();
        std::fs::remove_file(&path).unwrap();
        let pending = buffer.irecv_dict(1, stream).unwrap();

        let slot = buffer.pp_acquire::<u8>(0, 1, 1, stream).unwrap();
        assert!(fork(slot, |slot| assert_forked(slot.commit(stream))).1());

        let annotation = profiler.annotate("step");
        let owned = (group, buffer, tensor, pending, recording, annotation);
        let (owned, passed) = fork(owned, |(group, buffer, tensor, mut pending, _, _)| {
            assert_forked(group.all_gather(&[]));
            assert_forked(group.split(0, 0));
            assert_forked(ElasticBuffer::builder(&group).build(Host::new()));
            assert_forked(buffer.status());
            assert_forked(sum(&buffer, 100));
            assert_forked(buffer.pp_recv(&mut [0], 1, stream));
            assert_forked(buffer.synchronize(stream));
            assert_forked(buffer.completed(Channel::Collectives));
            assert_forked(buffer.copy_to_host(&tensor, &mut [0], stream));
            assert_forked(buffer.adopt::<i32>(1));
            assert_forked(buffer.recover());
            assert_forked(buffer.change(&Change::new()));
            assert_forked(Profiler::new().record(&buffer, &path));
            assert_forked(pending.get("total"));
            assert_forked(pending.wait());
            assert_eq!((buffer.rank(), buffer.num_ranks(), tensor.peer_ptr(1)), (0, 2, None));
            assert_eq!((buffer.footprint().device_bytes, buffer.history().len()), (0, 0));
            // SAFETY: the tensor is alive, and nothing writes it.
            assert_eq!(unsafe { tensor.as_ptr().read() }, 7);
            buffer.set_timeout(Duration::ZERO);
            buffer.refuse("from the child");
            buffer.abort();
            buffer.close();

            let own = build(&join(0, 1, &UniqueId::new().unwrap()), transport, host.clone());
            assert_eq!(sum(&own, 5), Ok(5));
            assert_forked(own.pp_send(&tensor, 0, stream));
            assert_forked(profiler.record(&own, &path));
            assert_eq!(own.destroy(), Ok(()));
        });
        assert!(passed());
        let (owned, passed) = fork(owned, |(_, buffer, _, _, recording, _)| {
            assert_forked(buffer.destroy());
            assert_forked(recording.finish());
        });
        assert!(passed() && !path.exists());

        let (_, buffer, _, mut pending, recording, _) = owned;
        assert_eq!(sum(&buffer, 1), Ok(3));
        assert!(pending.wait().unwrap().get("total").is_some());
        peer.join().unwrap().unwrap();
        recording.finish().unwrap();
        assert!(path.exists());
    }
}

#[test]
fn a_child_waits_for_no_lock_and_keeps_no_socket_or_shared_memory() {
    let _alone = ONE_AT_A_TIME.lock();
    let (id, late, before) = (UniqueId::new().unwrap(), UniqueId::new().unwrap(), open_sockets());
    let rank = move |rank| {
        let group = join(rank, 2, &id);
        (build(&group, Transport::Tcp, Host::new()), group)
    };
    let peer = std::thread::spawn(move || rank(1));
    let ((buffer, group), (peer_buffer, peer_group)) = (rank(0), peer.join().unwrap());
    std::thread::scope(|scope| {
        // These wait for rank 1, holding the group's lock, the lock on epochs, and a listener.
        scope.spawn(|| group.all_gather(&[]).unwrap());
        scope.spawn(|| buffer.change(&Change::new()).unwrap());
        scope.spawn(|| join(0, 2, &late));
        std::thread::sleep(Duration::from_millis(200));
        assert!(open_sockets() > before && shared_mappings() > 0);
        let passed = fork((), |()| {
            assert_forked(group.all_gather(&[]));
            assert_forked(buffer.recover());
            buffer.close();
            assert_eq!((open_sockets(), shared_mappings()), (before, 0));
        })
        .1();
        peer_group.all_gather(&[]).unwrap();
        peer_buffer.change(&Change::new()).unwrap();
        join(1, 2, &late);
        assert!(passed);
    });
}

#[test]
fn a_child_does_not_hide_its_parents_death() {
    let _alone = ONE_AT_A_TIME.lock();
    for transport in TRANSPORTS {
        let id = UniqueId::new().unwrap();
        let ((_, _keeps_it_alive), passed) = fork(std::io::pipe().unwrap(), |(reader, writer)| {
            drop(writer);
            let buffer = build(&join(1, 2, &id), transport, Host::new());
            let _ = fork(reader, |mut reader| drop(reader.read(&mut [0])));
            std::mem::forget(buffer); // the process ends without telling its peer
        });
        let buffer = build(&join(0, 2, &id), transport, Host::new());
        assert!(passed());
        let error = sum(&buffer, 1).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PeerLost { peer: 1, .. }), "{error}");
        assert_eq!(buffer.recover().unwrap().active, [0]);
    }
}
