//! The allocator behind a PyTorch memory pool, whose segments it cuts from one symmetric tensor.
//!
//! PyTorch tells an allocation function nothing of its pool, so each pool has a function of its own.
//! It frees segments only once their pool is gone, so none is ever reused.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::invalid;
use crate::heap::Allocation;
use crate::waiting::lock;

const MAX_POOLS: usize = 8;

struct Memory {
    unused: Mutex<Range<usize>>,
    _allocation: Allocation,
}

static POOLS: Mutex<[Weak<Memory>; MAX_POOLS]> = Mutex::new([const { Weak::new() }; _]);
/// The segments that PyTorch holds, by address. Each keeps its pool's memory.
static SEGMENTS: Mutex<Vec<(usize, Arc<Memory>)>> = Mutex::new(Vec::new());

#[pyclass(frozen)]
pub struct Pool {
    /// The name of the function that allocates from this pool.
    #[pyo3(get)]
    function: String,
    #[pyo3(get)]
    address: usize,
    _memory: Arc<Memory>,
}

#[pymethods]
impl Buffer {
    fn pool(&self, py: Python<'_>, bytes: usize) -> PyResult<Pool> {
        let allocation = self.alloc(py, bytes, false)?;
        let address = allocation.address();
        let unused = Mutex::new(address..address + bytes);
        let (memory, mut pools) =
            (Arc::new(Memory { unused, _allocation: allocation }), lock(&POOLS));
        let number = pools.iter().position(|pool| pool.strong_count() == 0);
        let number = number
            .ok_or_else(|| invalid(format!("a process has at most {MAX_POOLS} memory pools")))?;
        pools[number] = Arc::downgrade(&memory);
        Ok(Pool { function: format!("ebuf_pool_allocate_{number}"), address, _memory: memory })
    }
}

fn allocate(number: usize, bytes: usize) -> Option<usize> {
    let memory = lock(&POOLS)[number].upgrade()?;
    let mut unused = lock(&memory.unused);
    let address = unused.start;
    // Segments are multiples of 2 MiB, so each is aligned as the heap's tensors and cudaMalloc's are.
    unused.start += Some(bytes).filter(|&bytes| bytes <= unused.len())?;
    lock(&SEGMENTS).push((address, memory.clone()));
    Some(address)
}

macro_rules! allocation_functions {
    ($($name:ident: $number:literal),*) => {$(
        // SAFETY: the name has this project's prefix.
        #[unsafe(no_mangle)]
        extern "C" fn $name(bytes: usize, _gpu: c_int, _stream: *mut c_void) -> *mut c_void {
            with_exposed_provenance_mut(allocate($number, bytes).unwrap_or(0))
        }
    )*};
}

allocation_functions!(
    ebuf_pool_allocate_0: 0, ebuf_pool_allocate_1: 1, ebuf_pool_allocate_2: 2, ebuf_pool_allocate_3: 3,
    ebuf_pool_allocate_4: 4, ebuf_pool_allocate_5: 5, ebuf_pool_allocate_6: 6, ebuf_pool_allocate_7: 7
);

// SAFETY: the name has this project's prefix.
#[unsafe(no_mangle)]
extern "C" fn ebuf_pool_free(
    segment: *mut c_void,
    _bytes: usize,
    _gpu: c_int,
    _stream: *mut c_void,
) {
    // The last segment's drop may wait for the GPU, so it comes after the lock's release.
    let freed = Vec::from_iter(lock(&SEGMENTS).extract_if(.., |it| it.0 == segment.addr()));
    drop(freed);
}
