//! Launching a kernel.

use bytemuck::{NoUninit, bytes_of};

use super::Runtime;
use super::launch_log::Launch;
use super::options::CheckedCall;
use crate::base::{Result, now_ns, thread_id};
use crate::device::Grid;
use crate::membership::CallKind;
use crate::protocol::Kernel;
use crate::transport::Proxy;

impl Runtime {
    /// Adds to the buffer's counters, if the call is to move its bytes now.
    #[inline]
    pub fn count_bytes(&self, kind: CallKind, bytes: u64, call: CheckedCall<'_>) {
        if !call.capturing && !call.skipped {
            self.membership.control.meter.add_bytes(kind, bytes);
        }
    }

    /// Queues one of a call's kernels. A failure to launch ends the epoch, since the call has taken
    /// its turn.
    ///
    /// # Safety
    /// `args` is the kernel's argument struct, and its tensors have been checked and are borrowed.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        args: &impl NoUninit,
        coops: usize,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let began = call.now_if_traced();
        // SAFETY: the caller's contract.
        let outcome = unsafe { self.queue(kernel, args, coops, call) };
        self.log_launch(began, &[call]);
        self.check_launch(outcome)
    }

    /// The first step of `launch`, for a kernel that runs several calls.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn queue(
        &self,
        kernel: Kernel,
        args: &impl NoUninit,
        coops: usize,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let table_bytes = if kernel.may_copy_table() { self.layout().table_bytes() } else { 0 };
        let grid = Grid { coops, num_sms: call.num_sms, table_bytes };
        self.proxy.iter().for_each(Proxy::wake);
        let (device, args) = (&self.memory.device, bytes_of(args));
        // SAFETY: the caller's contract; all other addresses are the buffer's own.
        unsafe {
            // With `allow_capture` or a raw stream, the caller has promised that no capture begins
            // during the call. Other callers have not.
            match !self.allow_capture && call.stream.cudarc.is_some() {
                true => device.launch_uncaptured(kernel, args, grid, call.stream),
                false => device.launch(kernel, args, grid, call.stream),
            }
        }
    }

    /// The second step: tells the profiler, if it is on, of the launch that `began` then.
    pub fn log_launch(&self, began: Option<u64>, calls: &[CheckedCall<'_>]) {
        let Some(span) = began.map(|began| began..now_ns()) else { return };
        for &CheckedCall { name, token, capturing, stream, began, .. } in calls {
            self.call_history.log.push(Launch {
                span: span.clone(),
                thread: thread_id(),
                stream: if capturing { None } else { self.memory.device.stream_id(stream) },
                name,
                token,
                call_began: began.unwrap_or(span.start),
            });
        }
    }

    /// The last step. On the host back end the kernel has already run, and may have failed.
    pub fn check_launch(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|error| self.membership.fail(error))?;
        self.membership.check()
    }
}
