//! The options that override a profile's keys.

use elastic_buffer::{Algorithm, DType, ReduceOp};
use elastic_buffer_stress::{Fault, Named, parse, parse_size};
use serde::Serialize;
use serde_json::{Map, Value};

pub const HEADING: &str = "Workload (flags override the profile)";

/// Each field is the profile's key of that name.
#[derive(clap::Args, Serialize)]
#[command(next_help_heading = HEADING)]
pub struct Workload {
    /// The first round's seed; each later round adds 1
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many rounds
    #[arg(long, value_name = "N")]
    num_stress_iterations: Option<u64>,
    /// moe: the most tokens of a rank; pp: the largest message is tokens x hidden in bf16
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    num_tokens: Option<u64>,
    /// moe and pp: see --num-tokens
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    hidden: Option<u64>,
    /// pp: the slots for each peer
    #[arg(long, value_name = "N")]
    num_max_inflight_tensors: Option<u64>,
    /// pp: messages in a round, over all ranks
    #[arg(long, value_name = "N")]
    num_sends: Option<u64>,
    /// pp and barrier: the sleeps of a round or a sample, in GPU cycles or host nanoseconds
    #[arg(long, value_name = "N")]
    num_sleep_cycles: Option<u64>,
    /// barrier: how many in a round
    #[arg(long, value_name = "N")]
    num_barriers: Option<u64>,
    /// all-reduce and collectives, and pp in bench: lengths in elements, such as 7,4K,16M
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_size)]
    sizes: Option<Vec<u64>>,
    /// all-reduce and collectives: f16, bf16, f32, f64, i32, i64
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',', value_parser = name::<DType>)]
    dtypes: Option<Vec<String>>,
    /// all-reduce and collectives: auto, one-shot-pull, one-shot-push, two-shot-pull, two-shot-push
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = name::<Algorithm>)]
    algos: Option<Vec<String>>,
    /// all-reduce and collectives: sum, min, max, avg
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = name::<ReduceOp>)]
    reduce_ops: Option<Vec<String>>,
    /// Replays of each collective's graph in stress; samples of each row in bench
    #[arg(long, value_name = "N")]
    num_replays: Option<u64>,
    /// collectives: cases in a round
    #[arg(long, value_name = "N")]
    num_collective_cases: Option<u64>,
    /// messages: the dictionaries of a rank in a round
    #[arg(long, value_name = "N")]
    num_dicts: Option<u64>,
    /// moe: how many experts
    #[arg(long, value_name = "N")]
    num_experts: Option<u64>,
    /// moe: the experts of a token
    #[arg(long, value_name = "N")]
    num_topk: Option<u64>,
    /// moe: cases in a round
    #[arg(long, value_name = "N")]
    num_moe_cases: Option<u64>,
    /// chaos: how many faults
    #[arg(long, value_name = "N")]
    num_faults: Option<u64>,
    /// chaos: kill, kill-two, stall, pause, leave, resize
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = name::<Fault>)]
    faults: Option<Vec<String>>,
    /// chaos: the silence after which a rank is unreachable
    #[arg(long, value_name = "N")]
    silence_limit_ms: Option<u64>,
}

fn name<T: Named>(text: &str) -> Result<String, String> {
    parse::<T>(text).map(|value| value.to_string())
}

impl Workload {
    pub fn overrides(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut keys)) = serde_json::to_value(self) else {
            unreachable!("a struct becomes an object");
        };
        keys.retain(|_, value| !value.is_null());
        keys
    }
}
