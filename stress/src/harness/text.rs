//! Decodes text files in the encodings that editors save.

use std::io::Read;

/// Converts to UTF-8, from UTF-8 with or without a byte-order mark, or from UTF-16 with one.
pub(crate) fn decode(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytes::new(bytes)
}
