//! The stress suites.
//!
//! A suite allocates once, and each round draws its work from the round's seed. Data comes from
//! pools that are uploaded beforehand, so the stream never waits for the CPU. Each call uses a
//! different offset in its pool, so stale or misplaced bytes are wrong bytes.

mod all_reduce;
mod barrier;
mod batches;
mod collectives;
mod fetch;
mod messages;
mod moe;
mod pipeline;
mod pipeline_schedule;
mod sessions;

use elastic_buffer::Pipeline;

use self::pipeline_schedule::NAMED_SLOTS;
use super::options::Suite;
use super::session::{Prepared, Session};
use crate::harness::buffer::BufferConfig;
use crate::harness::error::Result;
use crate::harness::profile::Profile;
use crate::reference::moe::Limits;

impl Suite {
    pub(crate) fn prepare<'s>(self, session: &'s Session<'s>) -> Result<Prepared<'s>> {
        match self {
            Self::Pp => pipeline::prepare(session),
            Self::Batches => batches::prepare(session),
            Self::Barrier => barrier::prepare(session),
            Self::AllReduce => all_reduce::prepare(session),
            Self::Collectives => collectives::prepare(session),
            Self::Sessions => sessions::prepare(session),
            Self::Fetch => fetch::prepare(session),
            Self::Messages => messages::prepare(session),
            Self::Moe => moe::prepare(session),
            Self::Chaos => unreachable!("it has no rounds, and a buffer of its own"),
        }
    }
}

/// The buffer sizes that the suites need.
pub(crate) fn buffer_config(
    suites: &[Suite],
    profile: &Profile,
    num_ranks: usize,
) -> Result<BufferConfig> {
    let mut config = BufferConfig::default();
    for suite in suites {
        match suite {
            Suite::Pp | Suite::Messages => {
                let has = |suite| suites.contains(&suite);
                let bytes = if has(Suite::Messages) {
                    messages::slot_bytes(profile)
                } else {
                    profile.message_bytes()
                };
                let named = if has(Suite::Pp) && profile.mixed_calls { NAMED_SLOTS } else { 0 };
                config.pipeline =
                    Some(Pipeline::new(bytes, profile.num_max_inflight_tensors).named_slots(named));
            }
            Suite::Batches => config.windows_bytes = profile.workspace_bytes.max(num_ranks << 11),
            Suite::Chaos => {}
            Suite::Barrier => config.heap_bytes += barrier::HEAP_BYTES,
            Suite::AllReduce => config.heap_bytes += all_reduce::heap_bytes(profile),
            Suite::Collectives => config.heap_bytes += collectives::heap_bytes(profile),
            Suite::Sessions => config.heap_bytes += sessions::area_bytes(profile),
            Suite::Fetch => {
                config.heap_bytes += fetch::TABLE_BYTES;
                config.host_heap_bytes = fetch::TABLE_BYTES;
            }
            Suite::Moe => {
                profile.check_for_moe()?;
                let limits = Limits::new(profile, num_ranks);
                config.heap_bytes += limits.memory_bytes().1.next_multiple_of(256);
                config.moe = Some(limits.moe());
            }
        }
    }
    let needs_workspace = |suite: &Suite| {
        use Suite::*;
        matches!(suite, AllReduce | Collectives | Sessions | Fetch | Messages)
    };
    if suites.iter().any(needs_workspace) {
        config.workspace_bytes = profile.workspace_bytes;
    }
    config.all_pairs = suites.iter().any(|suite| {
        use Suite::*;
        matches!(suite, AllReduce | Collectives | Sessions | Fetch)
    });
    Ok(config)
}
