//! Dictionaries, and what they hold.

use std::fmt;

use indexmap::IndexMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::array::Array;
use super::limits::{Limits, too_deep};
use crate::base::{Error, ErrorKind, Result};

/// Values by name, in the order of their insertion. A clone shares the tensors.
pub struct Dict<B>(pub(crate) IndexMap<String, Value<B>>);

/// What a [`Dict`] holds.
#[non_exhaustive]
pub enum Value<B> {
    /// Nothing.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer, wide enough for any `i64` or `u64`.
    Int(i128),
    /// A float, which keeps its bits.
    Float(f64),
    /// Text.
    String(String),
    /// Values in order.
    List(Vec<Value<B>>),
    /// Values by name.
    Dict(Box<Dict<B>>),
    /// A tensor, on the device or the host.
    Array(Array<B>),
    /// Any serde value.
    Object(Object),
}

/// A serde value as it travels, in CBOR.
#[derive(Clone, PartialEq, Eq)]
pub struct Object {
    pub(crate) bytes: Vec<u8>,
    pub(crate) max_depth: usize,
}

impl Object {
    /// Serialises a value.
    pub fn new(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes)
            .map_err(|error| Error::invalid(format!("the object cannot be serialised: {error}")))?;
        Ok(Self { bytes, max_depth: Limits::default().max_depth })
    }

    /// Deserialises the value, within the depth that the receiving buffer's [`Limits`] allow.
    pub fn get<T: DeserializeOwned>(&self) -> Result<T> {
        use ciborium::de::{Error, from_reader_with_recursion_limit};
        let limit = self.max_depth as u64;
        from_reader_with_recursion_limit(&self.bytes[..], self.max_depth).map_err(|error| {
            match error {
                Error::RecursionLimitExceeded => too_deep(limit),
                error => {
                    let reason =
                        format!("its object is no {}: {error}", std::any::type_name::<T>());
                    ErrorKind::BadMessage { reason }.into()
                }
            }
        })
    }
}

impl<B> Dict<B> {
    /// An empty dictionary.
    pub fn new() -> Self {
        Self(IndexMap::new())
    }

    /// Adds a value at the end. If the key is there already, replaces its value and returns the old
    /// one.
    pub fn insert(
        &mut self,
        key: impl Into<String>,
        value: impl Into<Value<B>>,
    ) -> Option<Value<B>> {
        self.0.insert(key.into(), value.into())
    }

    /// A key's value.
    pub fn get(&self, key: &str) -> Option<&Value<B>> {
        self.0.get(key)
    }

    /// A key's value, if it is a tensor.
    pub fn array(&self, key: &str) -> Option<&Array<B>> {
        match self.get(key)? {
            Value::Array(array) => Some(array),
            _ => None,
        }
    }

    /// Takes a value out, and leaves the others in their order.
    pub fn remove(&mut self, key: &str) -> Option<Value<B>> {
        self.0.shift_remove(key)
    }

    /// The entries, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value<B>)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// How many entries there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<B, K: Into<String>, V: Into<Value<B>>> FromIterator<(K, V)> for Dict<B> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

macro_rules! conversions {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl<B> From<$type> for Value<B> {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

conversions! {
    Bool: bool;
    Int: i32, u32, i64, u64, i128;
    Float: f32, f64;
    String: String, &str;
    List: Vec<Value<B>>;
    Dict: Dict<B>;
    Array: Array<B>;
    Object: Object;
}

impl<B> From<usize> for Value<B> {
    fn from(value: usize) -> Self {
        Self::Int(value as i128)
    }
}

impl<B> From<serde_json::Value> for Value<B> {
    fn from(value: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match value {
            Json::Null => Self::Null,
            Json::Bool(value) => value.into(),
            Json::Number(number) => number
                .as_i128()
                .map_or_else(|| number.as_f64().unwrap_or(f64::NAN).into(), Self::Int),
            Json::String(text) => text.into(),
            Json::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Json::Object(entries) => Dict::from_iter(entries).into(),
        }
    }
}

// Deriving these traits would require them of the back end `B` too.
impl<B> Default for Dict<B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> Clone for Dict<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> Clone for Value<B> {
    fn clone(&self) -> Self {
        match self {
            Self::Null => Self::Null,
            Self::Bool(value) => Self::Bool(*value),
            Self::Int(value) => Self::Int(*value),
            Self::Float(value) => Self::Float(*value),
            Self::String(text) => Self::String(text.clone()),
            Self::List(items) => Self::List(items.clone()),
            Self::Dict(dict) => Self::Dict(dict.clone()),
            Self::Array(array) => Self::Array(array.clone()),
            Self::Object(object) => Self::Object(object.clone()),
        }
    }
}

impl<B> fmt::Debug for Dict<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<B> fmt::Debug for Value<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
            Self::String(text) => text.fmt(f),
            Self::List(items) => items.fmt(f),
            Self::Dict(dict) => dict.fmt(f),
            Self::Array(array) => array.fmt(f),
            Self::Object(object) => object.fmt(f),
        }
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an object of {} bytes", self.bytes.len())
    }
}
