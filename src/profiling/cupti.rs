//! Collects the application's own kernels, through CUPTI's activity interface.
//!
//! CUPTI has one pair of callbacks for the process, and passes them no context, so this file's
//! state is process-wide.

use rustix_futex_sync::Mutex;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use crate::base::{RingBuffer, offset_from};

const CONCURRENT_KERNEL: u32 = 10;
const FLUSH_FORCED: u32 = 1;
const BUFFER_WORDS: usize = 1 << 17;
const CAPACITY: usize = 1 << 17;
const MAX_NAME_CHARS: usize = 512;

/// How every version of `CUpti_ActivityKernel` begins, in CUDA 12 and 13.
#[repr(C)]
struct Activity {
    kind: u32,
    _caches: [u32; 3],
    start: u64,
    end: u64,
    _completed: u64,
    device: u32,
    _context: u32,
    stream: u32,
    grid: [i32; 3],
    block: [i32; 3],
    _memory_and_ids: [u32; 7],
    name: *const c_char,
}
const _: () = assert!(std::mem::offset_of!(Activity, name) == 104);

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

struct Library {
    enable: unsafe extern "C" fn(u32) -> c_int,
    disable: unsafe extern "C" fn(u32) -> c_int,
    register: unsafe extern "C" fn(Request, Complete) -> c_int,
    flush: unsafe extern "C" fn(u32) -> c_int,
    next_record: unsafe extern "C" fn(*mut u8, usize, *mut *mut Activity) -> c_int,
    timestamp: unsafe extern "C" fn(*mut u64) -> c_int,
    _library: libloading::Library,
}

static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
static LISTENERS: Mutex<Vec<Arc<Listener>>> = Mutex::new(Vec::new());
/// Held while CUPTI is switched on or off. The callbacks never take it.
static ENABLE_LOCK: Mutex<()> = Mutex::new(());

fn open(name: &str) -> Result<Library, libloading::Error> {
    // SAFETY: NVIDIA's library, with the signatures of its header.
    unsafe {
        let library = libloading::Library::new(name)?;
        Ok(Library {
            enable: *library.get(b"cuptiActivityEnable")?,
            disable: *library.get(b"cuptiActivityDisable")?,
            register: *library.get(b"cuptiActivityRegisterCallbacks")?,
            flush: *library.get(b"cuptiActivityFlushAll")?,
            next_record: *library.get(b"cuptiActivityGetNextRecord")?,
            timestamp: *library.get(b"cuptiGetTimestamp")?,
            _library: library,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ForeignKernel {
    pub name: String,
    pub span: Range<u64>,
    pub stream: u32,
    pub grid: [i32; 3],
    pub block: [i32; 3],
}

struct Listener {
    device: usize,
    clock_offset: u64,
    kernels: Mutex<RingBuffer<ForeignKernel>>,
}

/// Collects one GPU's kernels until dropped.
pub(crate) struct Cupti {
    library: &'static Library,
    listener: Arc<Listener>,
}

impl Cupti {
    /// Starts to collect. The error says why CUPTI cannot be used.
    pub fn start(device: usize) -> Result<Self, String> {
        let names = ["libcupti.so", "libcupti.so.13", "libcupti.so.12"];
        let library = LIBRARY.get_or_init(|| names.into_iter().find_map(|name| open(name).ok()));
        let library = library.as_ref().ok_or("libcupti is not on the library path")?;
        let _guard = ENABLE_LOCK.lock();
        if LISTENERS.lock().is_empty() {
            // SAFETY: the callbacks keep CUPTI's contract, and last as long as the process.
            let status = match unsafe { (library.register)(request, complete) } {
                // SAFETY: it takes a plain number.
                0 => unsafe { (library.enable)(CONCURRENT_KERNEL) },
                status => status,
            };
            if status != 0 {
                return Err(format!("CUPTI gave error {status}: another profiler may be using it"));
            }
        }
        let clock_offset = offset_from(|| {
            let mut time = 0;
            // SAFETY: writes only `time`.
            unsafe { (library.timestamp)(&mut time) };
            time
        });
        let kernels = Mutex::new(RingBuffer::new(CAPACITY));
        let listener = Arc::new(Listener { device, clock_offset, kernels });
        LISTENERS.lock().push(listener.clone());
        Ok(Self { library, listener })
    }

    /// The kernels that have ended so far.
    pub fn read(&self) -> RingBuffer<ForeignKernel> {
        // SAFETY: it takes a plain number.
        unsafe { (self.library.flush)(FLUSH_FORCED) };
        let mut kernels = self.listener.kernels.lock().clone();
        kernels.items.iter_mut().for_each(|kernel| demangle(&mut kernel.name));
        kernels
    }
}

impl Drop for Cupti {
    fn drop(&mut self) {
        let _guard = ENABLE_LOCK.lock();
        LISTENERS.lock().retain(|listener| !Arc::ptr_eq(listener, &self.listener));
        if LISTENERS.lock().is_empty() {
            // SAFETY: it takes a plain number.
            unsafe { (self.library.disable)(CONCURRENT_KERNEL) };
        }
    }
}

fn demangle(name: &mut String) {
    let symbol = cpp_demangle::Symbol::new(name.as_bytes()).ok().filter(|_| name.starts_with("_Z"));
    if let Some(plain) = symbol.and_then(|symbol| symbol.demangle().ok()) {
        *name = plain;
    }
}

unsafe extern "C" fn request(buffer: *mut *mut u8, bytes: *mut usize, max_records: *mut usize) {
    let words = Box::into_raw(vec![0u64; BUFFER_WORDS].into_boxed_slice());
    // SAFETY: CUPTI passes three pointers to write through.
    unsafe { (*buffer, *bytes, *max_records) = (words.cast(), 8 * BUFFER_WORDS, 0) };
}

unsafe extern "C" fn complete(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, filled: usize) {
    let Some(Some(library)) = LIBRARY.get() else { return };
    let listeners = LISTENERS.lock();
    let mut record = null_mut();
    // SAFETY: the buffer is from `request`, and ours again. A record is at least its kind, a
    // kernel's begins as `Activity` does, and CUPTI keeps its name.
    unsafe {
        while (library.next_record)(buffer, filled, &mut record) == 0 {
            if (*record).kind != CONCURRENT_KERNEL || (*record).name.is_null() {
                continue;
            }
            let Activity { start, end, device, stream, grid, block, name, .. } = *record;
            let name = CStr::from_ptr(name).to_string_lossy();
            // Our kernels keep better records of their own. A kernel that still runs has no end.
            if name.starts_with("ebuf_") || start == 0 || end < start {
                continue;
            }
            for listener in listeners.iter().filter(|listener| listener.device == device as usize) {
                let ours = |time: u64| time.wrapping_add(listener.clock_offset);
                let (name, span) =
                    (name.chars().take(MAX_NAME_CHARS).collect(), ours(start)..ours(end));
                listener.kernels.lock().push(ForeignKernel { name, span, stream, grid, block });
            }
        }
        drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(buffer.cast::<u64>(), BUFFER_WORDS)));
    }
}
