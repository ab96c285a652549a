//! A collective's header: what its ranks must agree on, in four words of 48 bits.
//!
//! | Word | |
//! |--|--|
//! | 0 | an [`OpDescriptor`]; above it a shape's length, and the dimension that is cut |
//! | 1 | the elements of the whole tensor; above them `HEADER_REGISTERED` |
//! | 2 | the heap offset of the tensor that peers use, plus one |
//! | 3 | an all-reduce's output offset likewise, or a shape's leading sizes, or a digest of both |

use std::fmt;

use super::abi;
use super::abi::{HEADER_REGISTERED, HEADER_WORD_BITS, HEADER_WORDS};
use super::algo_proto::AlgoProto;
use super::descriptor::OpDescriptor;
use crate::base::Operation;

use sha2::{Digest, Sha256};

pub(crate) const MAX_DIMENSIONS: usize = 15;
const NO_DIMENSION: usize = MAX_DIMENSIONS;
const OFFSET_BITS: u32 = 45;
/// Marks a digest, which stands for sizes that do not fit.
const DIGEST: u64 = 1 << (HEADER_WORD_BITS - 1);

#[derive(Clone, Copy)]
pub(crate) struct Header(pub [u64; HEADER_WORDS]);

/// A heap offset plus one, or 0 for none.
fn offset_word(offset: Option<u64>) -> u64 {
    offset.map_or(0, |offset| offset + 1)
}

/// A digest of an offset and some sizes. It leaves the bits above an offset free, except `DIGEST`.
fn digest(heap_offset: u64, sizes: &[usize]) -> u64 {
    let hash = Sha256::new().chain_update(heap_offset.to_le_bytes());
    let hash = sizes.iter().fold(hash, |hash, size| hash.chain_update(size.to_le_bytes()));
    let bits = hash.finalize()[..8].iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    DIGEST | (bits % (1 << OFFSET_BITS))
}

/// Packs sizes as digits of three bits, with a fourth that says that more follow. Sizes that do not
/// fit give their digest.
fn pack(sizes: &[usize]) -> u64 {
    let (mut word, mut shift) = (0, 0);
    for mut size in sizes.iter().copied() {
        loop {
            if shift + 4 >= HEADER_WORD_BITS {
                return digest(0, sizes);
            }
            word |= (size as u64 & 7 | u64::from(size > 7) << 3) << shift;
            (size, shift) = (size >> 3, shift + 4);
            if size == 0 {
                break;
            }
        }
    }
    word
}

fn unpack(word: u64, count: usize) -> Option<Vec<u64>> {
    let mut digits = (0..HEADER_WORD_BITS).step_by(4).map(|shift| word >> shift & 15);
    let next = |_| {
        let mut size = 0;
        for (digit, shift) in digits.by_ref().zip((0..).step_by(3)) {
            size |= (digit & 7) << shift;
            if digit < 8 {
                return Some(size);
            }
        }
        None
    };
    (word & DIGEST == 0).then(|| (0..count).map(next).collect())?
}

impl Header {
    pub const BARRIER: Self = Self([abi::OP_BARRIER as u64, 0, 0, 0]);

    pub fn new(what: OpDescriptor, len: usize, offset: Option<u64>) -> Self {
        Self([what.bits(), len as u64, offset_word(offset), 0])
    }

    pub fn with_output(mut self, offset: Option<u64>) -> Self {
        self.0[3] = offset_word(offset);
        self
    }

    pub fn with_registered(mut self, is_registered: bool) -> Self {
        self.0[1] |= HEADER_REGISTERED * u64::from(is_registered);
        self
    }

    /// Adds the elements of a norm's row, which are below 2^20. Offsets leave three bits of a word
    /// free.
    pub fn with_row(mut self, hidden: usize) -> Self {
        self.0[0] |= (hidden as u64 & 0xffff) << 32;
        self.0[2] |= (hidden as u64 >> 16 & 7) << OFFSET_BITS;
        self.0[3] |= (hidden as u64 >> 19) << OFFSET_BITS;
        self
    }

    /// Adds the whole tensor's shape, whose last size follows from the others.
    pub fn with_shape(mut self, shape: &[usize], dim: usize) -> Self {
        self.0[0] |= (shape.len().min(MAX_DIMENSIONS) as u64) << 32 | (dim as u64) << 36;
        self.0[3] = pack(&shape[..shape.len() - 1]);
        self
    }

    /// Adds the shape of a call that cuts no dimension. A shape of one size says no more than the
    /// length, and is left out.
    pub fn with_tensor_shape(self, shape: Option<&[usize]>) -> Self {
        match shape.filter(|shape| shape.len() > 1) {
            None => self,
            Some(shape) if self.0[3] == 0 => self.with_shape(shape, NO_DIMENSION),
            Some(shape) => self.with_digest(shape),
        }
    }

    /// Adds a shape to a header whose last word is in use, as a digest of both.
    pub fn with_digest(mut self, shape: &[usize]) -> Self {
        let heap_offset = self.0[3] % (1 << OFFSET_BITS);
        self.0[3] = (self.0[3] - heap_offset) | digest(heap_offset, shape);
        self
    }

    fn shape(first: u64, len: u64, leading: u64) -> String {
        let (count, dim) = ((first >> 32 & 15) as usize, (first >> 36 & 15) as usize);
        if count < 2 {
            return String::new();
        }
        let known = unpack(leading, count - 1).and_then(|mut sizes| {
            sizes.push(sizes.iter().try_fold(len, |rest, &size| rest.checked_div(size))?);
            Some(format!("the whole shape {sizes:?}"))
        });
        let shape = known.unwrap_or_else(|| format!("a shape with the digest {leading:#x}"));
        match dim {
            NO_DIMENSION => format!(", in {shape}"),
            _ => format!(", along dimension {dim} of {shape}"),
        }
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, len, offset, last] = self.0.map(|word| word & ((1 << HEADER_WORD_BITS) - 1));
        let len = len & !HEADER_REGISTERED;
        let Some(what) = OpDescriptor::read(first) else {
            return write!(f, "an unknown operation ({first:#x})");
        };
        let OpDescriptor { operation, dtype, op, root, uneven, .. } = what;
        if operation == Operation::Barrier {
            return f.write_str("barrier");
        }
        write!(f, "{operation}(")?;
        if what.has_factor {
            f.write_str("pre-multiplied ")?;
        }
        if what.reduces() {
            write!(f, "{op} of ")?;
        }
        match operation {
            Operation::AllToAll if uneven && len == 0 => write!(f, "{dtype}")?,
            Operation::AllToAll if uneven => write!(f, "rows of {len} {dtype}")?,
            _ => write!(f, "{len} {dtype}")?,
        }
        match what.method {
            AlgoProto::Ring => f.write_str(" by ring")?,
            AlgoProto::Tree => f.write_str(" by tree")?,
            _ => write!(f, " by {}", what.algorithm())?,
        }
        if uneven {
            f.write_str(", in uneven shards")?;
        }
        if uneven && what.method.is_along_rails() {
            return write!(f, ", whose sizes and shape have the digest {last:#x})");
        }
        if what.is_rooted() {
            write!(f, ", with root {root}")?;
        }
        let mut show_offset = |tensor: &str, word: u64| {
            let offset = (word % (1 << OFFSET_BITS)).checked_sub(1);
            offset.map_or(Ok(()), |offset| write!(f, ", {tensor} at symmetric offset {offset}"))
        };
        let copied = if operation == Operation::Fetch { "table" } else { "output" };
        show_offset(if what.reduces() { "input" } else { copied }, offset)?;
        let is_norm = operation == Operation::AllReduceRmsNorm;
        match is_norm || (operation == Operation::AllReduce && first >> 32 == 0) {
            true if last & DIGEST == 0 => show_offset("output", last)?,
            true => write!(f, ", with the digest {last:#x} of its shape and its output's offset")?,
            false => f.write_str(&Self::shape(first, len, last))?,
        }
        if is_norm {
            let row = first >> 32 | (offset >> OFFSET_BITS) << 16 | (last >> OFFSET_BITS & 1) << 19;
            write!(f, ", in rows of {row}")?;
        }
        f.write_str(")")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::DType;

    fn show(shape: &[usize]) -> String {
        let what = OpDescriptor::new(Operation::AllGather, DType::F32, AlgoProto::OneShotPush);
        Header::new(what, shape.iter().product(), None).with_shape(shape, 1).to_string()
    }

    #[test]
    fn the_highest_root_is_read_back() {
        let what = OpDescriptor::new(Operation::Broadcast, DType::F32, AlgoProto::Tree);
        let text = Header::new(OpDescriptor { root: 1023, ..what }, 4, None).to_string();
        assert!(text.contains("1023"), "{text}");
    }

    #[test]
    fn a_shape_is_read_back_or_else_told_apart() {
        for shape in [&[1, 1][..], &[7, 8, 9], &[8, 4096, 64, 128], &[(1 << 33) - 1, 2]] {
            assert!(show(shape).contains(&format!("{shape:?}")), "{}", show(shape));
        }
        let long = |at: usize| show(&Vec::from_iter((0..15).map(|i| if i == at { 2 } else { 1 })));
        assert!(long(12).contains("digest") && long(12) != long(13));
    }
}
