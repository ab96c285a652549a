//! Choices that users give by name, in flags and in profiles.

use std::fmt::Display;

use elastic_buffer::{Algorithm, DType, ReduceOp};
use serde::{Deserialize, Deserializer, Serializer};

use super::error::Result;

/// A small set of values, whose names are what `Display` prints.
pub trait Named: Copy + Display + 'static {
    /// Every value.
    const ALL: &'static [Self];
}

impl Named for DType {
    const ALL: &'static [Self] =
        &[Self::F16, Self::BF16, Self::F32, Self::F64, Self::I32, Self::I64];
}

impl Named for ReduceOp {
    const ALL: &'static [Self] = &[Self::Sum, Self::Min, Self::Max, Self::Avg];
}

impl Named for Algorithm {
    const ALL: &'static [Self] =
        &[Self::Auto, Self::OneShotPull, Self::OneShotPush, Self::TwoShotPull, Self::TwoShotPush];
}

/// Reads a name in any letter case, with `_` or `-`.
pub fn parse<T: Named>(text: &str) -> Result<T, String> {
    let wanted = text.trim().to_lowercase().replace('_', "-");
    T::ALL.iter().copied().find(|value| value.to_string() == wanted).ok_or_else(|| {
        let names: Vec<_> = T::ALL.iter().map(T::to_string).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

/// Serialises a list of `Named` values by name, for serde's `with`.
pub(crate) mod list {
    use super::*;

    pub fn serialize<T: Named, S: Serializer>(
        values: &[T],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(values.iter().map(T::to_string))
    }

    pub fn deserialize<'de, T: Named, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<T>, D::Error> {
        let names = Vec::<String>::deserialize(deserializer)?;
        names.iter().map(|name| parse(name).map_err(serde::de::Error::custom)).collect()
    }
}
