//! Workloads, as JSON. `docs/stress.md` describes the format.

use std::io::Read;
use std::time::Duration;

use elastic_buffer::{Algorithm, DType, ReduceOp};
use jsonc_parser::ParseOptions;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::error::{Error, Result};
use super::fault::Fault;
use super::names::{self, Named};
use super::{size, text};

const FORMAT: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
/// JSON, with comments and trailing commas.
const SYNTAX: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../profiles/", $name, ".json")))),*]
    };
}
const BUILT_IN: [(&str, &str); 9] = built_in!(
    "quick",
    "standard",
    "deepep-pp",
    "all-reduce-matrix",
    "bench",
    "deepseek-v3-decode",
    "deepseek-v3-prefill",
    "qwen3-moe",
    "mixtral"
);

/// A workload. A key that a file leaves out has the value in `Default`, so those values must never
/// change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub(crate) format: u64,
    pub(crate) description: String,
    /// How many ranks to start when nothing else says.
    pub num_ranks: usize,
    pub(crate) seed: u64,
    pub(crate) num_stress_iterations: u64,

    #[serde(deserialize_with = "size::one")]
    pub(crate) num_tokens: usize,
    #[serde(deserialize_with = "size::one")]
    pub(crate) hidden: usize,
    pub(crate) num_max_inflight_tensors: usize,
    pub(crate) num_sends: usize,
    pub(crate) num_sleep_cycles: u64,
    pub(crate) random_sizes: bool,
    pub(crate) bursts: bool,
    pub(crate) slow_receivers: bool,
    pub(crate) mixed_calls: bool,
    pub(crate) graphs: bool,

    pub(crate) num_barriers: usize,

    #[serde(deserialize_with = "size::list")]
    pub(crate) sizes: Vec<usize>,
    #[serde(with = "names::list")]
    pub(crate) dtypes: Vec<DType>,
    /// Empty means all algorithms that the routes allow.
    #[serde(with = "names::list")]
    pub(crate) algos: Vec<Algorithm>,
    #[serde(with = "names::list")]
    pub(crate) reduce_ops: Vec<ReduceOp>,
    pub(crate) num_replays: usize,
    #[serde(deserialize_with = "size::one")]
    pub(crate) workspace_bytes: usize,
    pub(crate) num_collective_cases: usize,
    pub(crate) num_dicts: usize,

    pub(crate) num_experts: usize,
    pub(crate) num_topk: usize,
    pub(crate) num_moe_cases: usize,
    pub(crate) num_faults: u64,
    #[serde(with = "names::list")]
    pub(crate) faults: Vec<Fault>,
    pub(crate) silence_limit_ms: u64,

    /// The pipeline benchmark takes its lengths from `sizes`, instead of `num_tokens` x `hidden`.
    #[serde(skip)]
    pub(crate) messages_have_sizes: bool,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            format: FORMAT,
            description: String::new(),
            num_ranks: 4,
            seed: 0,
            num_stress_iterations: 1,
            num_tokens: 64,
            hidden: 1024,
            num_max_inflight_tensors: 4,
            num_sends: 128,
            num_sleep_cycles: 10_000_000,
            random_sizes: true,
            bursts: true,
            slow_receivers: true,
            mixed_calls: true,
            graphs: true,
            num_barriers: 64,
            sizes: vec![0, 1, 7, 1040, 4099, 65536],
            dtypes: vec![DType::F16, DType::BF16, DType::F32],
            algos: Vec::new(),
            reduce_ops: vec![ReduceOp::Sum],
            num_replays: 2,
            workspace_bytes: 16 << 20,
            num_collective_cases: 48,
            num_dicts: 32,
            num_experts: 64,
            num_topk: 6,
            num_moe_cases: 16,
            num_faults: 16,
            faults: Fault::ALL.to_vec(),
            silence_limit_ms: 2000,
            messages_have_sizes: false,
        }
    }
}

impl Profile {
    /// Reads a built-in profile or a file, and applies `overrides` to its keys.
    pub fn load(name: &str, overrides: &Map<String, Value>) -> Result<Self> {
        let built_in = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let text = built_in.map_or_else(|| read(name), |(_, text)| Ok(text.to_string()));
        text.and_then(|text| Self::parse(&text, overrides))
            .map_err(|reason| Error::Usage(format!("profile {name:?}: {reason}")))
    }

    fn parse(text: &str, overrides: &Map<String, Value>) -> Result<Self, String> {
        let Keys(mut keys) =
            jsonc_parser::parse_to_serde_value(text, &SYNTAX).map_err(|error| error.to_string())?;
        if let Some(format) = keys.get("format").filter(|format| format.as_u64() != Some(FORMAT)) {
            return Err(format!("its format is {format}, but this ebuf reads format {FORMAT}"));
        }
        let reshaped = ["num_tokens", "hidden"].iter().any(|&key| overrides.contains_key(key));
        let messages_have_sizes =
            overrides.contains_key("sizes") || (keys.contains_key("sizes") && !reshaped);
        keys.extend(overrides.clone());
        let profile: Self = serde_path_to_error::deserialize(Value::Object(keys))
            .map_err(|error| error.to_string())?;
        profile.check().map(|()| Self { messages_have_sizes, ..profile })
    }

    fn check(&self) -> Result<(), String> {
        let ranges = [
            ("num_ranks", self.num_ranks, 1, 64),
            ("num_stress_iterations", self.num_stress_iterations as usize, 1, usize::MAX),
            ("num_tokens x hidden", self.num_tokens.saturating_mul(self.hidden), 0, 1 << 34),
            ("num_max_inflight_tensors", self.num_max_inflight_tensors, 1, 1024),
            ("num_sends", self.num_sends, 0, 1 << 22),
            ("num_sleep_cycles", self.num_sleep_cycles as usize, 0, 1 << 40),
            ("num_barriers", self.num_barriers, 0, 1 << 22),
            ("the number of sizes", self.sizes.len(), 1, 256),
            ("the largest of sizes", self.max_size(), 0, 1 << 32),
            ("the number of dtypes", self.dtypes.len(), 1, DType::ALL.len()),
            ("the number of algos", self.algos.len(), 0, Algorithm::ALL.len()),
            ("the number of reduce_ops", self.reduce_ops.len(), 1, ReduceOp::ALL.len()),
            ("num_replays", self.num_replays, 0, 1024),
            ("num_collective_cases", self.num_collective_cases, 0, 1 << 22),
            ("num_dicts", self.num_dicts, 0, 1 << 22),
            ("num_experts", self.num_experts, 1, 1 << 13),
            ("num_topk", self.num_topk, 1, 32),
            ("num_moe_cases", self.num_moe_cases, 0, 1 << 22),
            ("num_faults", self.num_faults as usize, 0, 1 << 22),
            ("the number of faults", self.faults.len(), 1, 64),
            ("silence_limit_ms", self.silence_limit_ms as usize, 100, 3_600_000),
        ];
        match ranges.into_iter().find(|&(_, value, least, most)| !(least..=most).contains(&value)) {
            None => Ok(()),
            Some((name, value, least, _)) if value < least => {
                Err(format!("{name} is {value}; the least is {least}"))
            }
            Some((name, value, _, most)) => Err(format!("{name} is {value}; the most is {most}")),
        }
    }

    /// Checks `num_tokens` and `hidden` against dispatch's limits, which are narrower than the
    /// pipeline's.
    pub(crate) fn check_for_moe(&self) -> Result<()> {
        if self.num_tokens > 1 << 18 || !(1..1 << 18).contains(&self.hidden) {
            return Err(Error::Usage(
                "moe and chaos take up to 262144 tokens, and a hidden size of 1 to 262143".into(),
            ));
        }
        Ok(())
    }

    /// The size of the largest pipeline message: `num_tokens` x `hidden` in bf16.
    pub(crate) fn message_bytes(&self) -> usize {
        self.num_tokens * self.hidden * DType::BF16.size()
    }

    /// The lengths of the pipeline benchmark's messages, in elements.
    pub(crate) fn message_lens(&self) -> Vec<usize> {
        if self.messages_have_sizes {
            self.sizes.clone()
        } else {
            vec![self.num_tokens * self.hidden]
        }
    }

    pub(crate) fn silence_limit(&self) -> Duration {
        Duration::from_millis(self.silence_limit_ms)
    }

    pub(crate) fn max_size(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(0)
    }
}

fn read(path: &str) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            format!(
                "{error}; the built-in profiles are {}",
                BUILT_IN.map(|(name, _)| name).join(", ")
            )
        })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("the file is larger than {MAX_FILE_BYTES} bytes"));
    }
    std::io::read_to_string(text::decode(&bytes[..]))
        .map_err(|_| "the file is not UTF-8 text: save it as UTF-8".into())
}

/// A JSON object whose keys may have any letter case and `-` for `_`, but may not come twice.
struct Keys(Map<String, Value>);

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Keys(Map::new()))
    }
}

impl<'de> Visitor<'de> for Keys {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, Value>()? {
            if self.0.insert(key.trim().to_lowercase().replace('-', "_"), whole(value)).is_some() {
                return Err(serde::de::Error::custom(format!("{key:?} is given twice")));
            }
        }
        Ok(self)
    }
}

/// Reads `1e7` and `4.0` as the integers that they are.
fn whole(value: Value) -> Value {
    match (value.as_f64(), value) {
        (Some(x), value) if value.is_f64() && x.fract() == 0.0 && (0.0..9e15).contains(&x) => {
            (x as u64).into()
        }
        (_, Value::Array(items)) => items.into_iter().map(whole).collect(),
        (_, value) => value,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Profile, String> {
        Profile::parse(text, &Map::new())
    }

    #[test]
    fn deepep_pp_has_deepeps_shape() {
        let p = Profile::load("deepep-pp", &Map::new()).unwrap();
        assert_eq!((p.num_ranks, p.message_bytes(), p.num_max_inflight_tensors), (4, 56 << 20, 4));
        assert_eq!(
            (p.num_sends, p.num_stress_iterations, p.num_sleep_cycles),
            (128, 4, 10_000_000)
        );
    }

    #[test]
    fn every_built_in_profile_loads_and_describes_itself() {
        for (name, _) in BUILT_IN {
            assert!(!Profile::load(name, &Map::new()).unwrap().description.is_empty());
        }
    }

    #[test]
    fn spelling_is_free() {
        let typed = parse(
            "{\r\n\"Num-Sends\": 1e3, \"DTYPES\": [\"BF16\"], \"algos\": [\"ONE_SHOT_PULL\"]}",
        );
        assert_eq!(
            typed,
            parse(r#"{"num_sends": 1000, "dtypes": ["bf16"], "algos": ["one-shot-pull"]}"#)
        );
        assert_eq!(typed.unwrap().num_sends, 1000);
    }

    #[test]
    fn comments_trailing_commas_and_suffixes() {
        let text = r#"// A comment.
            {"description": "a // b", /* another */ "sizes": [7, "4K", "1.5M",],
             "workspace_bytes": "1GiB", "num_tokens": "2k", "hidden": "7K",}"#;
        let p = parse(text).unwrap();
        assert_eq!((&p.description[..], p.sizes), ("a // b", vec![7, 4096, 3 << 19]));
        assert_eq!((p.workspace_bytes, p.num_tokens, p.hidden), (1 << 30, 2048, 7168));
    }

    /// A stored file of format 1 with every key. It must read the same in every later version.
    #[test]
    fn a_stored_profile_keeps_its_values() {
        let text = include_str!("../../tests/data/profile-format-1.json");
        let read = serde_json::to_value(parse(text).unwrap()).unwrap();
        for (key, value) in serde_json::from_str::<Map<_, _>>(text).unwrap() {
            assert_eq!(read[&key], value, "{key}");
        }
    }

    #[test]
    fn errors_name_their_cause() {
        for (text, cause) in [
            (r#"{"num_send": 1}"#, "num_send"),
            (r#"{"seed": 1, "SEED": 2}"#, "twice"),
            (r#"{"hidden": 1.5}"#, "hidden"),
            (r#"{"hidden": -1}"#, "hidden"),
            (r#"{"dtypes": ["fp4"]}"#, "bf16"),
            (r#"{"format": 2, "new_key": 0}"#, "format is 2"),
            (r#"{"num_tokens": 1e12, "hidden": 1e12}"#, "the most is"),
            (r#"{"sizes": []}"#, "sizes"),
            (r#"{"sizes": [1, "16Q"]}"#, "sizes[1]: \"16Q\" is not a size"),
            (r#"{"sizes": [1 024]}"#, "line 1"),
            (r#"{"sizes": [1,024]}"#, "line 1"),
            ("[]", "a JSON object"),
            ("", "line 1"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
