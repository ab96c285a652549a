//! How the device header fails. Rank 0 alone launches the kernel.

use std::ffi::c_void;
use std::time::Duration;

use elastic_buffer::*;

use crate::launch::{Arguments, Kernel, Launch};

// SAFETY: this is its signature in `one_hop.cu`.
unsafe extern "C" {
    fn one_hop(_: *const c_void, _: *mut f32, _: u64, _: *mut f32, _: *mut u64);
}

const ONE_HOP: Kernel = Kernel {
    name: "one_hop",
    on_host: one_hop,
    image: include_bytes!(concat!(env!("OUT_DIR"), "/one_hop.fatbin")),
};

/// Runs the kernel after `corrupt` has changed its arguments, and returns the buffer's error.
fn failure<B: Launch>(
    backend: fn() -> B,
    configure: fn(Builder<'_, B>) -> Builder<'_, B>,
    corrupt: fn(&ElasticBuffer<B>, &mut Arguments),
) -> Error {
    let id = UniqueId::new().unwrap();
    let rank = |rank| {
        let group = Rendezvous::unique_id(rank, 2, &id).join().unwrap();
        let builder = configure(ElasticBuffer::builder(&group).heap(4096));
        let buffer = builder.build(backend()).unwrap();
        let (values, hops) = (buffer.alloc::<f32>(24).unwrap(), buffer.alloc::<u64>(1).unwrap());
        if rank == 0 {
            let (own, inbox) = (values.as_ptr(), values.as_ptr().wrapping_add(8));
            let mut arguments = (buffer.device_context(), own, 8, inbox, hops.as_ptr());
            corrupt(&buffer, &mut arguments);
            buffer.set_timeout(Duration::from_millis(100));
            // SAFETY: the header refuses a bad argument before the kernel uses it.
            unsafe { backend().launch(&ONE_HOP, arguments) }.unwrap();
        }
        group.all_gather(&[]).unwrap();
        let error = (0..2000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(5));
            buffer.status().err()
        });
        group.all_gather(&[]).unwrap();
        error.expect("the buffer should fail")
    };
    let (ours, theirs) = std::thread::scope(|scope| {
        let other = scope.spawn(|| rank(1));
        (rank(0), other.join().unwrap())
    });
    assert_eq!((&ours, ours.rank()), (&theirs, Some(0)));
    ours
}

fn misuse_is_an_error_on_all_ranks<B: Launch>(backend: fn() -> B) {
    let says = |error: Error, words| assert!(error.to_string().contains(words), "{error}");
    let silent = failure(backend, |builder| builder, |_, _| ());
    says(silent, "wait_until number 1 timed out waiting for rank 1");

    for corrupt in [
        (|_, arguments| arguments.2 = 1024) as fn(&ElasticBuffer<B>, &mut Arguments),
        |_, arguments| arguments.2 = u64::MAX / 4 + 2,
        |_, arguments| arguments.3 = arguments.1.wrapping_sub(1),
        |_, arguments| arguments.4 = std::ptr::null_mut(),
    ] {
        says(failure(backend, |builder| builder, corrupt), "outside the symmetric heap");
    }

    let proxied = failure(backend, |builder| builder.transport(Transport::Proxy), |_, _| ());
    says(proxied, "rank 1, which is proxied");
    says(failure(backend, |builder| builder.capacity(3), |_, _| ()), "rank 2 is not active");

    let foreign = failure(
        backend,
        |builder| builder,
        |buffer, arguments| {
            // SAFETY: a context begins with the version of its layout, and the stream is the
            // default.
            let (mut version, stream) = unsafe {
                (
                    RawTensor::new(arguments.0.cast_mut(), 1, DType::U64),
                    Call::on_raw(std::ptr::null_mut()),
                )
            };
            buffer.copy_from_host(&[u64::MAX], &mut version, stream).unwrap();
        },
    );
    says(foreign, "another release's device header");
}

#[test]
fn on_the_host() {
    misuse_is_an_error_on_all_ranks(Host::new);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    misuse_is_an_error_on_all_ranks(|| Cuda::new(0).unwrap());
}
