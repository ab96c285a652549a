//! Reads settings from environment variables. A blank variable counts as unset.

use std::ops::RangeInclusive;

use super::error::{Error, Result};

pub(crate) fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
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

/// Reads the number in `ours` or, if that is unset, in NCCL's variable, in which -1 means unset too.
pub(crate) fn number_of_either(
    [ours, of_nccl]: [&str; 2],
    range: RangeInclusive<u16>,
) -> Result<Option<u16>> {
    let is_ours = text(ours).is_some() || text(of_nccl).is_none_or(|value| value == "-1");
    number(if is_ours { ours } else { of_nccl }, range)
}

/// Whether `ours` is `off` or, if that is unset, NCCL's variable that disables the same is 1.
pub(crate) fn is_off([ours, of_nccl]: [&str; 2]) -> Result<bool> {
    let chosen = choice(ours, [("on", false), ("off", true)])?;
    Ok(chosen.unwrap_or_else(|| text(of_nccl).is_some_and(|value| value == "1")))
}

/// The meaning of the variable's value, which is one of these words in upper or lower case.
pub(crate) fn choice<T: Copy, const N: usize>(
    name: &str,
    words: [(&str, T); N],
) -> Result<Option<T>> {
    let read = |value: String| {
        let found = words.iter().find(|(word, _)| value.eq_ignore_ascii_case(word));
        found.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let words = words.map(|(word, _)| word);
            let (most, last) = words.split_at(N - 1);
            Error::invalid(format!("{name} is {value:?}: use {} or {}", most.join(", "), last[0]))
        })
    };
    text(name).map(read).transpose()
}
