//! Reads settings from environment variables. A blank variable counts as unset.

use std::ops::RangeInclusive;

use super::error::{Error, Result};

pub(crate) fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// A comma-separated list.
pub(crate) fn list(name: &str) -> Option<Vec<String>> {
    let value = text(name)?;
    Some(value.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
}

pub(crate) fn number(name: &str, range: RangeInclusive<u16>) -> Result<Option<u16>> {
    let read = |value: String| {
        value.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = (range.start(), range.end());
            Error::invalid(format!("{name} must be a number from {least} to {most}, not {value:?}"))
        })
    };
    text(name).map(read).transpose()
}
