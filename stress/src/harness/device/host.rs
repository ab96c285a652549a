//! The test device on the host back end, where each operation has finished when it returns.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::time::{Duration, Instant};

use cudarc::driver::CudaGraph;
use elastic_buffer::{Call, Host, HostStream};

use super::{AnyBackend, CheckResult, GUARD, NUM_STAMPS, OFFSET_BITS, POISON, Span, TestDevice};
use crate::harness::error::{Error, Result};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code)] [u8; 64]);

pub(crate) struct HostTestDevice {
    host: Host,
    stream: HostStream,
    memory: RefCell<Vec<Vec<Line>>>,
    result: Cell<CheckResult>,
    start: Instant,
    stamps: RefCell<[u64; NUM_STAMPS]>,
}

impl HostTestDevice {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            stream: HostStream::new(),
            memory: RefCell::default(),
            result: Cell::new(CheckResult::CLEAN),
            start: Instant::now(),
            stamps: RefCell::default(),
        }
    }
}

/// The span with its guards.
fn outer(span: Span) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(
        span.pointer().wrapping_sub(span.guard),
        span.bytes + 2 * span.guard,
    )
}

impl TestDevice for HostTestDevice {
    fn name(&self) -> &'static str {
        "host"
    }

    fn past_cache_bytes(&self) -> usize {
        32 << 20
    }

    fn backend(&self) -> AnyBackend<'_> {
        AnyBackend::Host(self.host.clone(), Call::on(&self.stream))
    }

    fn raw_streams(&self) -> Option<[*mut c_void; 2]> {
        None
    }

    fn alloc(&self, bytes: usize) -> Result<Span> {
        let (mut lines, count) = (Vec::new(), bytes.div_ceil(size_of::<Line>()));
        lines
            .try_reserve_exact(count)
            .map_err(|_| Error::Usage(format!("{bytes} bytes do not fit in host memory")))?;
        lines.resize(count, Line([0; 64]));
        // SAFETY: the test device keeps the vector, and touches it only through spans.
        let span = unsafe { Span::new(lines.as_mut_ptr().cast(), bytes, false) };
        self.memory.borrow_mut().push(lines);
        Ok(span)
    }

    fn upload(&self, to: Span, from: &[u8]) -> Result<()> {
        // SAFETY: a span is valid memory that nothing else is using.
        unsafe { &mut *outer(to.part(0, from.len())) }.copy_from_slice(from);
        Ok(())
    }

    fn fill(&self, to: Span, from: Option<Span>) -> Result<()> {
        // SAFETY: as in `upload`; the suites never fill a span from itself.
        let (outer, from) =
            unsafe { (&mut *outer(to), from.map(|from| &*outer(from.part(0, to.bytes)))) };
        let (before, rest) = outer.split_at_mut(to.guard);
        let (inside, after) = rest.split_at_mut(to.bytes);
        before.fill(POISON);
        after.fill(POISON);
        match from {
            Some(from) => inside.copy_from_slice(from),
            None => inside.fill(POISON),
        }
        Ok(())
    }

    fn check(&self, actual: Span, expected: Span, id: usize) -> Result<()> {
        // SAFETY: as in `upload`.
        let (found, expected) =
            unsafe { (&*outer(actual), &*outer(expected.part(0, actual.bytes))) };
        let guard = &[POISON; GUARD][..actual.guard];
        let CheckResult([checked, mut wrong, mut first]) = self.result.get();
        if !(found.starts_with(guard)
            && found.ends_with(guard)
            && found[guard.len()..].starts_with(expected))
        {
            let pairs = found.iter().zip(guard.iter().chain(expected).chain(guard));
            for (offset, _) in (GUARD - guard.len()..).zip(pairs).filter(|(_, (a, b))| a != b) {
                (wrong, first) = (wrong + 1, first.min(((id << OFFSET_BITS) | offset) as u64));
            }
        }
        self.result.set(CheckResult([checked + actual.bytes as u64, wrong, first]));
        Ok(())
    }

    fn corrupt(&self, span: Span) -> Result<()> {
        // SAFETY: as in `upload`.
        unsafe { *span.part(span.bytes / 2, 1).pointer() ^= 1 };
        Ok(())
    }

    /// A cycle counts as a nanosecond. A sleep too short for the scheduler only yields.
    fn sleep(&self, cycles: u64) -> Result<()> {
        match cycles {
            0 => {}
            1..20_000 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_nanos(cycles)),
        }
        Ok(())
    }

    fn take_result(&self) -> Result<CheckResult> {
        Ok(self.result.replace(CheckResult::CLEAN))
    }

    fn memcpy(&self, to: Span, from: Span) -> Result<()> {
        self.fill(to, Some(from))
    }

    fn add_and_normalize(&self, _: Span, _: Span, _: Span, _: f32) -> Result<()> {
        Err(Error::Usage("the separate RMSNorm needs a GPU".into()))
    }

    fn launch_nothing(&self) -> Result<()> {
        Ok(())
    }

    fn stamp(&self, index: usize) -> Result<()> {
        self.stamps.borrow_mut()[index] = self.start.elapsed().as_nanos() as u64;
        Ok(())
    }

    fn stamps(&self) -> Result<[u64; NUM_STAMPS]> {
        Ok(*self.stamps.borrow())
    }

    fn capture(&self, _: &dyn Fn() -> Result<()>) -> Result<Option<CudaGraph>> {
        Ok(None)
    }

    fn replay(&self, _: Option<&CudaGraph>, body: &dyn Fn() -> Result<()>) -> Result<()> {
        body()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_finds_the_first_wrong_byte_and_a_broken_guard() {
        let device = HostTestDevice::new(Host::new());
        let (expected, memory) =
            (device.alloc(100).unwrap(), device.alloc(100 + Span::MARGIN).unwrap());
        let actual = memory.guarded(3, 100);
        let result_after = |corrupted: Option<Span>| {
            device.fill(actual, Some(expected)).unwrap();
            corrupted.into_iter().for_each(|span| device.corrupt(span).unwrap());
            device.check(actual, expected, 9).unwrap();
            device.take_result().unwrap().first_wrong()
        };
        assert_eq!(result_after(None), None);
        assert_eq!(result_after(Some(actual)), Some((9, 50)));
        assert_eq!(result_after(Some(memory.guarded(2, 1))), Some((9, -1)));
        assert_eq!(result_after(Some(memory.guarded(103, 1))), Some((9, 100)));
    }
}
