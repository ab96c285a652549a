//! The limits on what one dictionary or object may hold, and their errors.

use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorKind, Result};
use crate::memory::MAX_BYTES;

/// The most that one dictionary or object may hold. A rank refuses to send or to receive more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Limits {
    pub(super) max_header_bytes: usize,
    pub(super) max_total_tensor_bytes: usize,
    pub(super) max_values: usize,
    pub(super) max_depth: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_header_bytes: 16 << 20,
            max_total_tensor_bytes: 16 << 30,
            max_values: 1 << 20,
            max_depth: 64,
        }
    }
}

impl Limits {
    /// The bytes of keys, values and objects together: 16 MiB by default, and up to 2 GiB.
    pub fn max_header_bytes(self, max_header_bytes: usize) -> Self {
        Self { max_header_bytes, ..self }
    }

    /// The bytes of all tensors together: 16 GiB by default.
    pub fn max_total_tensor_bytes(self, max_total_tensor_bytes: usize) -> Self {
        Self { max_total_tensor_bytes, ..self }
    }

    /// How many values, at any depth: 1,048,576 by default. An object is one.
    pub fn max_values(self, max_values: usize) -> Self {
        Self { max_values, ..self }
    }

    /// How deep dictionaries and lists nest, and likewise each object: 64 by default, and up to
    /// 256.
    pub fn max_depth(self, max_depth: usize) -> Self {
        Self { max_depth, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, most) in [
            ("max_header_bytes", self.max_header_bytes, 2 << 30),
            ("max_total_tensor_bytes", self.max_total_tensor_bytes, MAX_BYTES),
            ("max_depth", self.max_depth, 256),
        ] {
            if value > most {
                return Err(Error::invalid(format!(
                    "the messages' {name} is {value}; the most is {most}"
                )));
            }
        }
        Ok(())
    }
}

pub(super) fn within(what: &str, found: usize, limit: usize) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    Err(ErrorKind::OverLimit { what: what.into(), found: found as u64, limit: limit as u64 }.into())
}

pub(super) fn too_deep(limit: u64) -> Error {
    ErrorKind::OverLimit { what: "levels or more".into(), found: limit + 1, limit }.into()
}
