//! Launching a kernel.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::driver::Checked;
use super::module::{Function, WARP_SIZE};
use super::stream::Event;
use crate::base::Result;
use crate::device::{Grid, Stream};

/// The fewest warps in a block. Fewer, fuller blocks launch sooner, which matters more to a small
/// operation than using more SMs.
const MIN_WARPS: usize = 3;

/// `CUlaunchAttribute`. The bindings for CUDA 12.0 cannot name all that later drivers take.
#[repr(C)]
struct Attribute {
    id: u64,
    value: [u64; 8],
}

const _: () = assert!(size_of::<Attribute>() == size_of::<sys::CUlaunchAttribute>());

impl Attribute {
    const PROGRAMMATIC_STREAM_SERIALIZATION: u64 = 6;
    const LAUNCH_COMPLETION_EVENT: u64 = 12;

    fn new(id: u64, value: u64) -> Self {
        Self { id, value: [value, 0, 0, 0, 0, 0, 0, 0] }
    }
}

impl Function {
    /// `max_blocks` is the device's. The launch records `event`, which needs CUDA 12.3.
    ///
    /// # Safety
    /// As for [`Device::launch`](crate::device::Device::launch), and the context is current.
    pub unsafe fn launch(
        &self,
        args: &[u8],
        (grid, max_blocks): (Grid, usize),
        stream: Stream<'_>,
        event: Option<&Event>,
    ) -> Result<()> {
        let max_blocks = grid.num_sms.min(max_blocks);
        let warps =
            grid.coops.div_ceil(max_blocks).max(MIN_WARPS.min(grid.coops)).min(self.max_warps);
        let (blocks, threads) = (grid.coops.div_ceil(warps).min(max_blocks), warps * WARP_SIZE);
        let event_handle = event.map_or(0, |event| event.handle().expose_provenance() as u64);
        let mut attributes = [
            Attribute::new(Attribute::PROGRAMMATIC_STREAM_SERIALIZATION, 1),
            Attribute::new(Attribute::LAUNCH_COMPLETION_EVENT, event_handle),
        ];
        let attributes =
            &mut attributes[usize::from(!self.starts_early)..1 + usize::from(event.is_some())];
        let config = sys::CUlaunchConfig {
            gridDimX: blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.scratch_bytes.max(grid.table_bytes as u32),
            hStream: std::ptr::with_exposed_provenance_mut(stream.handle),
            attrs: attributes.as_mut_ptr().cast(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameters = [args.as_ptr().cast_mut().cast()];
        // SAFETY: the caller's contract. The driver copies the one parameter before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, self.handle, parameters.as_mut_ptr(), null_mut()) }
            .checked("launch a kernel")
    }
}
