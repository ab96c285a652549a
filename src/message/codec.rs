//! Encodes and decodes a dictionary's header: everything but its tensors' elements, which follow
//! the header.
//!
//! ```text
//! header = magic, the body's bytes: u64, body
//! body   = count, (text, value) for each
//! value  = a tag, and then: 16 bytes of integer | 8 of float | text | count, values | body |
//!          dtype, on host, count of sizes: a byte each; slice, slices: u16; sizes: u64 |
//!          count, bytes
//! text   = count, UTF-8
//! ```
//!
//! Numbers are little-endian, and a count is a u32. A header is checked whole before anything is
//! allocated for its values.

use super::array::{Array, MAX_DIMENSIONS, Meta, len_of};
use super::limits::{Limits, too_deep, within};
use super::value::{Dict, Object, Value};
use crate::base::{DType, Error, ErrorKind, Result};
use crate::protocol::abi::MAX_RANKS;

const MAGIC: [u8; 8] = *b"ebufdic1";
pub(crate) const PREAMBLE_BYTES: usize = 16;

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INT: u8 = 3;
const FLOAT: u8 = 4;
const STRING: u8 = 5;
const LIST: u8 = 6;
const DICT: u8 = 7;
const ARRAY: u8 = 8;
const OBJECT: u8 = 9;

fn bad(reason: &str) -> Error {
    ErrorKind::BadMessage { reason: reason.into() }.into()
}

struct Writer<'d, B> {
    bytes: Vec<u8>,
    arrays: Vec<&'d Array<B>>,
    limits: Limits,
    unsliced: bool,
}

/// Returns the header, and the tensors in the header's order. With `unsliced`, replicated tensors
/// are described as whole.
pub(crate) fn encode<B>(
    dict: &Dict<B>,
    limits: Limits,
    unsliced: bool,
) -> Result<(Vec<u8>, Vec<&Array<B>>)> {
    let mut writer =
        Writer { bytes: [MAGIC, [0; 8]].concat(), arrays: Vec::new(), limits, unsliced };
    writer.dict(dict, 1)?;
    let Writer { mut bytes, arrays, .. } = writer;
    let body_bytes = (bytes.len() - PREAMBLE_BYTES) as u64;
    bytes[MAGIC.len()..PREAMBLE_BYTES].copy_from_slice(&body_bytes.to_le_bytes());
    // What a receiver with these limits would refuse is refused here, with nothing sent.
    header_bytes(&bytes, limits)?;
    Header::check(&bytes, limits)?;
    Ok((bytes, arrays))
}

impl<'d, B> Writer<'d, B> {
    /// Writes a count of items, each of which will take a byte or more.
    fn count(&mut self, count: usize) -> Result<()> {
        let least = (self.bytes.len() - PREAMBLE_BYTES).saturating_add(count);
        within("bytes or more of keys and values", least, self.limits.max_header_bytes)?;
        self.bytes.extend((count as u32).to_le_bytes());
        Ok(())
    }

    fn counted(&mut self, bytes: &[u8]) -> Result<()> {
        self.count(bytes.len()).map(|()| self.bytes.extend(bytes))
    }

    fn open(&mut self, count: usize, depth: usize) -> Result<()> {
        if depth > self.limits.max_depth {
            return Err(too_deep(self.limits.max_depth as u64));
        }
        self.count(count)
    }

    fn dict(&mut self, dict: &'d Dict<B>, depth: usize) -> Result<()> {
        self.open(dict.len(), depth)?;
        dict.iter().try_for_each(|(key, value)| {
            self.counted(key.as_bytes()).and_then(|()| self.value(value, depth))
        })
    }

    fn tagged(&mut self, tag: u8, bytes: &[u8]) -> &mut Self {
        self.bytes.push(tag);
        self.bytes.extend(bytes);
        self
    }

    fn value(&mut self, value: &'d Value<B>, depth: usize) -> Result<()> {
        match value {
            Value::Null => self.bytes.push(NULL),
            Value::Bool(value) => self.bytes.push(if *value { TRUE } else { FALSE }),
            Value::Int(value) => _ = self.tagged(INT, &value.to_le_bytes()),
            Value::Float(value) => _ = self.tagged(FLOAT, &value.to_le_bytes()),
            Value::String(text) => self.tagged(STRING, &[]).counted(text.as_bytes())?,
            Value::Object(object) => self.tagged(OBJECT, &[]).counted(&object.bytes)?,
            Value::Dict(dict) => self.tagged(DICT, &[]).dict(dict, depth + 1)?,
            Value::List(items) => {
                self.tagged(LIST, &[]).open(items.len(), depth + 1)?;
                items.iter().try_for_each(|item| self.value(item, depth + 1))?;
            }
            Value::Array(array) => {
                let Meta { dtype, on_host, slice, shape } = array.meta();
                let (index, count) = if self.unsliced { (0, 1) } else { *slice };
                self.tagged(ARRAY, &[*dtype as u8, u8::from(*on_host), shape.len() as u8]);
                self.bytes.extend([index, count].iter().flat_map(|&it| (it as u16).to_le_bytes()));
                self.bytes.extend(shape.iter().flat_map(|size| size.to_le_bytes()));
                self.arrays.push(array);
            }
        }
        Ok(())
    }
}

/// The length of the header that begins with `first`.
pub(crate) fn header_bytes(first: &[u8], limits: Limits) -> Result<usize> {
    let preamble = first.strip_prefix(&MAGIC).and_then(|rest| rest.first_chunk());
    let body =
        usize::from_le_bytes(*preamble.ok_or_else(|| bad("it is not a dictionary or an object"))?);
    within("bytes of keys and values", body, limits.max_header_bytes)
        .map(|()| PREAMBLE_BYTES + body)
}

/// A value, or the start of one that holds others.
enum Token<'h> {
    Null,
    Bool(bool),
    Int(i128),
    Float(f64),
    String(&'h str),
    Object(&'h [u8]),
    List(usize),
    Dict(usize),
    /// A tensor, whose `Meta` has an empty shape, and the shape's encoded sizes.
    Array(Meta, &'h [[u8; 8]]),
}

fn sizes(bytes: &[[u8; 8]]) -> impl Iterator<Item = usize> {
    bytes.iter().map(|&size| usize::from_le_bytes(size))
}

struct Reader<'h>(&'h [u8]);

impl<'h> Reader<'h> {
    fn take(&mut self, count: usize) -> Result<&'h [u8]> {
        self.0.split_off(..count).ok_or_else(|| bad("its header ends too soon"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| bytes.as_chunks().0[0])
    }

    fn count(&mut self) -> Result<usize> {
        self.array().map(|bytes| u32::from_le_bytes(bytes) as usize)
    }

    fn counted(&mut self) -> Result<&'h [u8]> {
        self.count().and_then(|count| self.take(count))
    }

    fn text(&mut self) -> Result<&'h str> {
        str::from_utf8(self.counted()?).map_err(|_| bad("it has text that is not UTF-8"))
    }

    fn token(&mut self) -> Result<Token<'h>> {
        Ok(match self.array::<1>()?[0] {
            NULL => Token::Null,
            FALSE => Token::Bool(false),
            TRUE => Token::Bool(true),
            INT => Token::Int(i128::from_le_bytes(self.array()?)),
            FLOAT => Token::Float(f64::from_le_bytes(self.array()?)),
            STRING => Token::String(self.text()?),
            OBJECT => Token::Object(self.counted()?),
            LIST => Token::List(self.count()?),
            DICT => Token::Dict(self.count()?),
            ARRAY => {
                let [dtype, on_host, dimensions] = self.array()?.map(usize::from);
                let [index, count] =
                    [self.array()?, self.array()?].map(|it| u16::from_le_bytes(it).into());
                let max_slices = if on_host == 0 { MAX_RANKS } else { 1 };
                let is_valid = on_host <= 1
                    && index < count
                    && count <= max_slices
                    && dimensions <= MAX_DIMENSIONS;
                let dtype = *DType::ALL
                    .get(dtype)
                    .filter(|_| is_valid)
                    .ok_or_else(|| bad("it has a tensor of no known kind"))?;
                let meta =
                    Meta { dtype, on_host: on_host == 1, slice: (index, count), shape: Vec::new() };
                Token::Array(meta, self.take(8 * dimensions)?.as_chunks().0)
            }
            _ => return Err(bad("it has a value of no known kind")),
        })
    }

    /// Calls `visit` for each of the `count` values at `depth` that come next, and for all in them.
    fn walk(
        &mut self,
        (count, keyed): (usize, bool),
        depth: usize,
        limit: usize,
        visit: &mut impl FnMut(&Token<'h>) -> Result<()>,
    ) -> Result<()> {
        if depth > limit {
            return Err(too_deep(limit as u64));
        }
        for _ in 0..count {
            if keyed {
                self.text()?;
            }
            let token = self.token()?;
            visit(&token)?;
            match token {
                Token::List(count) => self.walk((count, false), depth + 1, limit, visit)?,
                Token::Dict(count) => self.walk((count, true), depth + 1, limit, visit)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// A header that is well formed and within the limits.
#[derive(Clone, Copy)]
pub(crate) struct Header<'h> {
    body: &'h [u8],
    max_depth: usize,
}

impl<'h> Header<'h> {
    /// Checks a header. This allocates nothing, except for an error.
    pub fn check(bytes: &'h [u8], limits: Limits) -> Result<Self> {
        let header = Self {
            body: bytes.get(PREAMBLE_BYTES..).unwrap_or_default(),
            max_depth: limits.max_depth,
        };
        let (mut values, mut tensor_bytes) = (0, 0usize);
        header.walk(|token| {
            values += 1;
            if let Token::Array(meta, shape) = token {
                tensor_bytes = tensor_bytes
                    .saturating_add(len_of(sizes(shape)).saturating_mul(meta.dtype.size()));
            }
            within("values or more", values, limits.max_values)
        })?;
        within("bytes of tensors", tensor_bytes, limits.max_total_tensor_bytes).map(|()| header)
    }

    fn walk(self, mut visit: impl FnMut(&Token<'h>) -> Result<()>) -> Result<()> {
        let mut reader = Reader(self.body);
        let count = reader.count()?;
        reader.walk((count, true), 1, self.max_depth, &mut visit)?;
        if reader.0.is_empty() { Ok(()) } else { Err(bad("its header goes on after its end")) }
    }

    pub fn tensors(self) -> Result<Vec<Meta>> {
        let mut found = Vec::new();
        self.walk(|token| {
            if let Token::Array(meta, shape) = token {
                found.push(Meta { shape: sizes(shape).collect(), ..*meta });
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// Builds the dictionary, taking its tensors from `arrays` in order. An entry for which they
    /// run out is left out.
    pub fn build<B>(self, arrays: impl IntoIterator<Item = Array<B>>) -> Result<Dict<B>> {
        let mut reader = Reader(self.body);
        let count = reader.count()?;
        self.dict(&mut reader, count, &mut arrays.into_iter())
    }

    fn dict<B>(
        self,
        reader: &mut Reader<'h>,
        count: usize,
        arrays: &mut impl Iterator<Item = Array<B>>,
    ) -> Result<Dict<B>> {
        let mut dict = Dict::new();
        for _ in 0..count {
            let key = reader.text()?;
            if self.value(reader, arrays)?.and_then(|value| dict.insert(key, value)).is_some() {
                return Err(bad("it has a key twice"));
            }
        }
        Ok(dict)
    }

    fn value<B>(
        self,
        reader: &mut Reader<'h>,
        arrays: &mut impl Iterator<Item = Array<B>>,
    ) -> Result<Option<Value<B>>> {
        Ok(match reader.token()? {
            Token::Null => Some(Value::Null),
            Token::Bool(value) => Some(value.into()),
            Token::Int(value) => Some(value.into()),
            Token::Float(value) => Some(value.into()),
            Token::String(text) => Some(text.into()),
            Token::Object(bytes) => {
                Some(Object { bytes: bytes.into(), max_depth: self.max_depth }.into())
            }
            Token::Array(..) => arrays.next().map(Value::Array),
            Token::Dict(count) => Some(self.dict(reader, count, arrays)?)
                .filter(|dict| dict.len() == count)
                .map(Value::from),
            Token::List(count) => {
                let items: Vec<_> =
                    (0..count).map(|_| self.value(reader, arrays)).collect::<Result<_>>()?;
                items.into_iter().collect::<Option<_>>().map(Value::List)
            }
        })
    }
}
