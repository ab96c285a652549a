//! Open MPI as a baseline. An MPI handle is the address of a variable in the library.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use elastic_buffer::DType;

use super::{Baseline, BaselineChoice};
use crate::bench::dylib::Dylib;
use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::harness::host_sync::HostSync;

type Handle = *mut c_void;
type AllReduce = unsafe extern "C" fn(*mut u8, *mut u8, c_int, Handle, Handle, Handle) -> c_int;
type AllGather =
    unsafe extern "C" fn(*mut u8, c_int, Handle, *mut u8, c_int, Handle, Handle) -> c_int;
#[rustfmt::skip]
type SendRecv = unsafe extern "C" fn(
    *mut u8, c_int, Handle, c_int, c_int, *mut u8, c_int, Handle, c_int, c_int, Handle, Handle,
) -> c_int;

/// MPI has no 16-bit floats.
const TYPES: [(DType, &str); 4] = [
    (DType::F32, "ompi_mpi_float"),
    (DType::F64, "ompi_mpi_double"),
    (DType::I32, "ompi_mpi_int32_t"),
    (DType::I64, "ompi_mpi_int64_t"),
];

pub(crate) struct Mpi {
    library: Dylib,
    world: Handle,
    sum: Handle,
    byte: Handle,
    types: Vec<(DType, Handle)>,
    all_reduce: AllReduce,
    all_gather: AllGather,
    reduce_scatter: AllReduce,
    send_recv: SendRecv,
}

fn count(elements: usize) -> Result<c_int> {
    elements.try_into().map_err(|_| Error::Usage(format!("MPI cannot count to {elements}")))
}

impl Mpi {
    pub fn connect(sync: &HostSync<'_>) -> Result<Self> {
        let size = std::env::var("OMPI_COMM_WORLD_SIZE").ok().and_then(|size| size.parse().ok());
        let library = sync.all_ok(match size == Some(sync.group.num_ranks()) {
            true => Dylib::open(&["libmpi.so.40"]),
            false => {
                Err(Error::Usage("--peer mpi needs ranks that Open MPI's mpirun started".into()))
            }
        })?;
        // SAFETY: the signatures are those of Open MPI's mpi.h, and each rank is a process.
        unsafe {
            library.check(library
                .get::<unsafe extern "C" fn(Handle, Handle) -> c_int>("MPI_Init")?(
                null_mut(),
                null_mut(),
            ))?;
            Ok(Self {
                world: library.get("ompi_mpi_comm_world")?,
                sum: library.get("ompi_mpi_op_sum")?,
                byte: library.get("ompi_mpi_byte")?,
                types: TYPES
                    .iter()
                    .map(|&(dtype, name)| Ok((dtype, library.get(name)?)))
                    .collect::<Result<_>>()?,
                all_reduce: library.get("MPI_Allreduce")?,
                all_gather: library.get("MPI_Allgather")?,
                reduce_scatter: library.get("MPI_Reduce_scatter_block")?,
                send_recv: library.get("MPI_Sendrecv")?,
                library,
            })
        }
    }

    fn reduce(&self, how: AllReduce, input: Span, output: Span, dtype: DType) -> Result<()> {
        let (len, kind) =
            (count(output.bytes / dtype.size())?, self.type_of(dtype).unwrap_or(null_mut()));
        // SAFETY: the output holds that many elements, and the input as many as `how` reads.
        self.library.check(unsafe {
            how(input.pointer(), output.pointer(), len, kind, self.sum, self.world)
        })
    }

    fn type_of(&self, dtype: DType) -> Option<Handle> {
        self.types.iter().find(|known| known.0 == dtype).map(|known| known.1)
    }
}

impl Baseline for Mpi {
    fn name(&self) -> BaselineChoice {
        BaselineChoice::Mpi
    }

    fn version(&self) -> String {
        let (mut text, mut len) = ([0u8; 8192], 0);
        type Get = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
        // SAFETY: the text has room for MPI_MAX_LIBRARY_VERSION_STRING.
        let _ = unsafe {
            self.library
                .get::<Get>("MPI_Get_library_version")
                .map(|get| get(text.as_mut_ptr(), &mut len))
        };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        text.split(',').next().unwrap_or_default().into()
    }

    fn window(&self, _: usize) -> Result<Option<Span>> {
        Ok(None)
    }

    fn reduces(&self, dtype: DType) -> bool {
        self.type_of(dtype).is_some()
    }

    fn all_reduce(&self, input: Span, output: Span, dtype: DType) -> Result<()> {
        self.reduce(self.all_reduce, input, output, dtype)
    }

    fn all_gather(&self, input: Span, output: Span) -> Result<()> {
        let (len, byte) = (count(input.bytes)?, self.byte);
        // SAFETY: the output holds every rank's input.
        self.library.check(unsafe {
            (self.all_gather)(input.pointer(), len, byte, output.pointer(), len, byte, self.world)
        })
    }

    fn reduce_scatter(&self, input: Span, output: Span, dtype: DType) -> Result<()> {
        self.reduce(self.reduce_scatter, input, output, dtype)
    }

    fn send_recv(&self, send: Span, to: usize, recv: Span, from: usize) -> Result<()> {
        let Self { byte, world, .. } = *self;
        let (sent, memory, to, from) =
            (count(send.bytes)?, count(recv.bytes)?, to as c_int, from as c_int);
        // SAFETY: each span holds its bytes, and a null status is MPI_STATUS_IGNORE.
        self.library.check(unsafe {
            (self.send_recv)(
                send.pointer(),
                sent,
                byte,
                to,
                0,
                recv.pointer(),
                memory,
                byte,
                from,
                0,
                world,
                null_mut(),
            )
        })
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // SAFETY: the signature is that of mpi.h, and no MPI call follows.
        let _ = unsafe {
            self.library
                .get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")
                .map(|finalize| finalize())
        };
    }
}
