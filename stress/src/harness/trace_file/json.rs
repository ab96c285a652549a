//! Reads a trace's JSON one event at a time, so that a file is never held whole.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};

use flate2::bufread::MultiGzDecoder;
use serde::Deserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::{Map, Value};

use crate::harness::error::Result;
use crate::harness::text;

const MAX_FILE_BYTES: usize = 1 << 30;
/// The largest event, or value in the header.
const MAX_PART_BYTES: usize = 1 << 20;
const HEADER_KEYS: [&str; 4] =
    ["baseTimeNanoseconds", "deviceProperties", "distributedInfo", "elasticBuffer"];

/// Why a file was not read to its end.
pub(super) enum Stop {
    /// The file is JSON so far, but not in the shape of a trace.
    Shape(String),
    /// The file cannot be read, or is not JSON.
    Damage(String),
    /// The error of the caller's `visit`.
    Visit(io::Error),
}

/// Calls `visit` for each of `traceEvents`, and returns the header as far as it was read.
pub(super) fn read<E: DeserializeOwned>(
    file: &File,
    visit: &mut dyn FnMut(E) -> io::Result<()>,
) -> (Map<String, Value>, Result<(), Stop>) {
    let part_bytes = &Cell::new(0);
    let mut document = Document {
        header: Map::new(),
        has_events: false,
        events: Events { visit, error: None, part_bytes },
    };
    let outcome = open(file).map_err(|error| Stop::Damage(error.to_string()));
    let outcome = outcome.and_then(|(bytes, is_gzip)| {
        let mut source = Limited { source: text::decode(bytes), file_bytes: 0, part_bytes };
        let mut parser = serde_json::Deserializer::from_reader(BufReader::new(&mut source));
        let parsed = parser.deserialize_map(&mut document).and_then(|()| parser.end());
        let Err(error) = parsed else { return Ok(()) };
        Err(match document.events.error.take() {
            Some(error) => Stop::Visit(error),
            None if source.file_bytes > MAX_FILE_BYTES => {
                Stop::Damage(format!("it holds more than {MAX_FILE_BYTES} bytes"))
            }
            None if part_bytes.get() > MAX_PART_BYTES => {
                Stop::Shape(format!("one of its values has more than {MAX_PART_BYTES} bytes"))
            }
            None if error.is_data() => Stop::Shape(error.to_string()),
            None => Stop::Damage(match () {
                () if error.is_io() && is_gzip => {
                    format!("its gzip data is damaged or truncated: {error}")
                }
                () if error.is_io() => error.to_string(),
                () if source.file_bytes == 0 => "it is empty".into(),
                () if error.is_eof() => format!("it is truncated: {error}"),
                () => format!("it is not JSON: {error}"),
            }),
        })
    });
    let outcome = outcome.and_then(|()| {
        document.has_events.then_some(()).ok_or(Stop::Shape("it has no traceEvents".into()))
    });
    (document.header, outcome)
}

/// Returns a reader from the file's start, and whether it decompresses gzip.
fn open(mut file: &File) -> io::Result<(Box<dyn Read + '_>, bool)> {
    file.rewind()?;
    let mut file = BufReader::new(file);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    Ok((if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) }, is_gzip))
}

/// A reader that fails once the file, or the current event or header value, is too large.
struct Limited<'a, R> {
    source: R,
    file_bytes: usize,
    /// The bytes of the current event or header value. The visitors reset it where one begins.
    part_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.file_bytes += count;
        self.part_bytes.set(self.part_bytes.get() + count);
        if self.file_bytes > MAX_FILE_BYTES || self.part_bytes.get() > MAX_PART_BYTES {
            return Err(ErrorKind::FileTooLarge.into());
        }
        Ok(count)
    }
}

/// Visits the top-level object.
struct Document<'a, E> {
    header: Map<String, Value>,
    has_events: bool,
    events: Events<'a, E>,
}

impl<'de, E: DeserializeOwned> Visitor<'de> for &mut Document<'_, E> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            self.events.part_bytes.set(0);
            if key == "traceEvents" {
                map.next_value_seed(&mut self.events)?;
                self.has_events = true;
            } else if HEADER_KEYS.contains(&key.as_str()) {
                self.header.insert(key, map.next_value()?);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

/// Visits the list of events.
struct Events<'a, E> {
    visit: &'a mut dyn FnMut(E) -> io::Result<()>,
    error: Option<io::Error>,
    part_bytes: &'a Cell<usize>,
}

impl<'de, E: DeserializeOwned> DeserializeSeed<'de> for &mut Events<'_, E> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de, E: DeserializeOwned> Visitor<'de> for &mut Events<'_, E> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("traceEvents to be a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.part_bytes.set(0);
            if let Err(error) = (self.visit)(event) {
                self.error = Some(error);
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}
