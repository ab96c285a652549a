//! Sizes with a suffix, in flags and in profiles.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::error::Result;

/// Reads `4096`, `16M` or `1.5 GiB`. As in nccl-tests, every suffix is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    // The `parse_size` crate would round `1.5`, and read `1 2` as 12.
    let has_suffix = text.to_lowercase().contains(['k', 'm', 'g', 't']);
    let is_one_number =
        text.split_whitespace().skip(1).all(|word| word.chars().all(char::is_alphabetic));
    let size = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    size.filter(|_| is_one_number && (has_suffix || !text.contains(['.', '-'])))
        .ok_or_else(|| format!("{text:?} is not a size, such as 4096, 16M or 1GiB"))
}

/// A number, or a string for [`parse_size`].
struct Size(usize);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let size = match Value::deserialize(deserializer)? {
            Value::String(text) => parse_size(&text),
            value => value
                .as_u64()
                .ok_or_else(|| format!(r#"{value} is not a size, such as 4096, "16M" or "1GiB""#)),
        };
        size.map(|size| Self(size as usize)).map_err(serde::de::Error::custom)
    }
}

/// Reads one size, for serde's `deserialize_with`.
pub(crate) fn one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    Ok(Size::deserialize(deserializer)?.0)
}

/// Reads a list of sizes, for serde's `deserialize_with`.
pub(crate) fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<usize>, D::Error> {
    Ok(Vec::<Size>::deserialize(deserializer)?.iter().map(|size| size.0).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffixes_are_powers_of_1024_and_nothing_is_guessed() {
        for (text, size) in [
            ("0", 0),
            (" 4099 ", 4099),
            ("4k", 4096),
            ("16M", 16 << 20),
            ("16 MB", 16 << 20),
            ("1.5GiB", 3 << 29),
            ("1e3", 1000),
        ] {
            assert_eq!(parse_size(text), Ok(size), "{text}");
        }
        for text in
            ["", "M", "-1", "1.5", "1.5B", "1e-1", "1.024", "1,024", "1 2", "1 2K", "16Q", "99E"]
        {
            assert!(parse_size(text).unwrap_err().contains("is not a size"), "{text}");
        }
    }
}
