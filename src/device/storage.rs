//! Memory that a received tensor owns.

use cudarc::driver::{CudaSlice, CudaStream};

use super::cuda::Cuda;
use super::tensor::{Origin, RawTensor, Read, TensorRef, Write};
use crate::base::{DType, ErrorKind, Result};

pub(crate) enum TensorStorage {
    /// Stored as words, which suit every element's alignment.
    Host(Vec<u64>),
    Gpu(CudaSlice<u8>),
}

impl TensorStorage {
    pub fn on_host(bytes: usize) -> Result<Self> {
        let (mut words, count) = (Vec::new(), bytes.div_ceil(size_of::<u64>()));
        words
            .try_reserve_exact(count)
            .map_err(|_| ErrorKind::OutOfMemory { bytes, place: "host memory".into() })?;
        words.resize(count, 0);
        Ok(Self::Host(words))
    }

    /// Borrows the memory to be written on `stream`. It may have more bytes than were asked for.
    pub fn borrow_raw_mut<'a>(&'a mut self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
        match self {
            Self::Host(words) => TensorRef::new(as_bytes(&raw mut words[..]), Origin::Host),
            Self::Gpu(slice) => Write::<Cuda>::borrow_raw_mut(slice, stream),
        }
    }
}

fn as_bytes(words: *const [u64]) -> RawTensor {
    let words = RawTensor::of_host(words);
    RawTensor::plain(words.address, words.bytes(), DType::U8)
}

impl<B> Read<B> for TensorStorage {
    fn borrow_raw<'a>(&'a self, stream: Option<&'a CudaStream>) -> TensorRef<'a> {
        match self {
            Self::Host(words) => TensorRef::new(as_bytes(&words[..]), Origin::Host),
            Self::Gpu(slice) => Read::<Cuda>::borrow_raw(slice, stream),
        }
    }
}
