//! NCCL as a baseline. The types are those of `nccl.h`.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use elastic_buffer::DType;

use super::{Baseline, BaselineChoice};
use crate::bench::dylib::Dylib;
use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::harness::host_sync::HostSync;

type Handle = *mut c_void;
type AllReduce =
    unsafe extern "C" fn(*mut u8, *mut u8, usize, c_int, c_int, Handle, Handle) -> c_int;
type AllGather = unsafe extern "C" fn(*mut u8, *mut u8, usize, c_int, Handle, Handle) -> c_int;
type Transfer = unsafe extern "C" fn(*mut u8, usize, c_int, c_int, Handle, Handle) -> c_int;
type Bracket = unsafe extern "C" fn() -> c_int;
type Release = unsafe extern "C" fn(Handle) -> c_int;

const SUM: c_int = 0;
const INTERNAL_ERROR: c_int = 3;
const UINT8: c_int = 1;
const SYMMETRIC_WINDOW: c_int = 1;
const UNSET: c_int = c_int::MIN;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of NCCL 2.17, the first version with `maxCTAs`. Later versions use defaults for
/// the fields that it lacks.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

pub(crate) struct Nccl {
    library: Dylib,
    version: c_int,
    communicator: Handle,
    stream: Handle,
    windows: RefCell<Vec<Handle>>,
    all_reduce: AllReduce,
    all_gather: AllGather,
    reduce_scatter: AllReduce,
    send: Transfer,
    recv: Transfer,
    group_start: Bracket,
    group_end: Bracket,
}

fn type_code(dtype: DType) -> Option<c_int> {
    let codes = [
        (DType::I32, 2),
        (DType::I64, 4),
        (DType::F16, 6),
        (DType::F32, 7),
        (DType::F64, 8),
        (DType::BF16, 9),
    ];
    codes.into_iter().find(|code| code.0 == dtype).map(|code| code.1)
}

impl Nccl {
    pub fn connect(sync: &HostSync<'_>, stream: Handle, num_sms: usize) -> Result<Self> {
        let (group, mut id) = (sync.group, UniqueId([0; 128]));
        // SAFETY: the signatures are those of the header, and each call writes only its result.
        let mut open = || unsafe {
            let (library, mut version) = (Dylib::open(&["libnccl.so.2"])?, 0);
            library.check(library
                .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(
                &mut version,
            ))?;
            if group.rank() == 0 {
                library
                    .check(library.get::<unsafe extern "C" fn(*mut UniqueId) -> c_int>(
                        "ncclGetUniqueId",
                    )?(&mut id))?;
            }
            Ok(Self {
                version,
                communicator: null_mut(),
                stream,
                windows: RefCell::default(),
                all_reduce: library.get("ncclAllReduce")?,
                all_gather: library.get("ncclAllGather")?,
                reduce_scatter: library.get("ncclReduceScatter")?,
                send: library.get("ncclSend")?,
                recv: library.get("ncclRecv")?,
                group_start: library.get("ncclGroupStart")?,
                group_end: library.get("ncclGroupEnd")?,
                library,
            })
        };
        let mut nccl = sync.all_ok(open())?;
        let ids = group.all_gather(&id.0)?;
        id.0.copy_from_slice(&ids[0]);

        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21_701,
            blocking: UNSET,
            cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: num_sms as c_int,
            net_name: std::ptr::null(),
        };
        type Init = unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
        let (rank, num_ranks) = (group.rank() as c_int, group.num_ranks() as c_int);
        // SAFETY: the signature is that of the header, and the call writes only the communicator.
        let status = unsafe {
            nccl.library.get::<Init>("ncclCommInitRankConfig")?(
                &mut nccl.communicator,
                num_ranks,
                id,
                rank,
                &mut config,
            )
        };
        let joined = nccl.library.check(status).map_err(|error| {
            Error::Usage(format!(
                "{error} at start-up. NCCL_DEBUG=WARN says why; ranks that share a GPU need NCCL 2.30 \
                 or later, with NCCL_MULTI_RANK_GPU_ENABLE=1"
            ))
        });
        sync.all_ok(joined).map(|()| nccl)
    }

    fn reduce(&self, how: AllReduce, input: Span, output: Span, dtype: DType) -> Result<()> {
        let Self { communicator, stream, .. } = *self;
        let (count, code) = (output.bytes / dtype.size(), type_code(dtype).unwrap_or(UNSET));
        // SAFETY: the output holds that many elements, and the input as many as `how` reads.
        self.library.check(unsafe {
            how(input.pointer(), output.pointer(), count, code, SUM, communicator, stream)
        })
    }
}

impl Baseline for Nccl {
    fn name(&self) -> BaselineChoice {
        BaselineChoice::Nccl
    }

    fn version(&self) -> String {
        type Explain = unsafe extern "C" fn(c_int) -> *const c_char;
        // SAFETY: the signature is that of the header, and the function gives a static string.
        let text = unsafe {
            self.library
                .get::<Explain>("ncclGetErrorString")
                .map(|it| CStr::from_ptr(it(INTERNAL_ERROR)))
        };
        let is_ours = text.is_ok_and(|text| text.to_string_lossy().contains("elastic-buffer"));
        format!(
            "{} {}.{}.{}",
            if is_ours { "elastic-buffer's libnccl, as NCCL" } else { "NCCL" },
            self.version / 10_000,
            self.version / 100 % 100,
            self.version % 100
        )
    }

    fn window(&self, bytes: usize) -> Result<Option<Span>> {
        type Alloc = unsafe extern "C" fn(*mut Handle, usize) -> c_int;
        type Register = unsafe extern "C" fn(Handle, Handle, usize, *mut Handle, c_int) -> c_int;
        let (library, mut memory, mut window) = (&self.library, null_mut(), null_mut());
        // SAFETY: the signatures are those of the header. The memory is freed when `self` is
        // dropped.
        unsafe {
            let Ok(register) = library.get::<Register>("ncclCommWindowRegister") else {
                return Ok(None); // before 2.27
            };
            library.check(library.get::<Alloc>("ncclMemAlloc")?(&mut memory, bytes))?;
            self.windows.borrow_mut().push(memory);
            library.check(register(
                self.communicator,
                memory,
                bytes,
                &mut window,
                SYMMETRIC_WINDOW,
            ))?;
            Ok(Some(Span::new(memory.cast(), bytes, false)))
        }
    }

    fn reduces(&self, dtype: DType) -> bool {
        type_code(dtype).is_some()
    }

    fn all_reduce(&self, input: Span, output: Span, dtype: DType) -> Result<()> {
        self.reduce(self.all_reduce, input, output, dtype)
    }

    fn all_gather(&self, input: Span, output: Span) -> Result<()> {
        let Self { communicator, stream, .. } = *self;
        // SAFETY: the output holds every rank's input.
        self.library.check(unsafe {
            (self.all_gather)(
                input.pointer(),
                output.pointer(),
                input.bytes,
                UINT8,
                communicator,
                stream,
            )
        })
    }

    fn reduce_scatter(&self, input: Span, output: Span, dtype: DType) -> Result<()> {
        self.reduce(self.reduce_scatter, input, output, dtype)
    }

    fn send_recv(&self, send: Span, to: usize, recv: Span, from: usize) -> Result<()> {
        let Self { communicator, stream, .. } = *self;
        // SAFETY: each span holds its bytes.
        let statuses = unsafe {
            [
                (self.group_start)(),
                (self.send)(send.pointer(), send.bytes, UINT8, to as c_int, communicator, stream),
                (self.recv)(recv.pointer(), recv.bytes, UINT8, from as c_int, communicator, stream),
                (self.group_end)(),
            ]
        };
        statuses.into_iter().try_for_each(|status| self.library.check(status))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let release = |name, handle: Handle| {
            // SAFETY: both functions take one handle, which is ours and is not used again. An abort
            // needs no peer.
            let _ = unsafe { self.library.get::<Release>(name).map(|release| release(handle)) };
        };
        if !self.communicator.is_null() {
            release("ncclCommAbort", self.communicator);
        }
        self.windows.take().into_iter().for_each(|memory| release("ncclMemFree", memory));
    }
}
