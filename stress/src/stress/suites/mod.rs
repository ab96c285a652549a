//! The stress suites.
//!
//! A suite allocates once, and each round draws its work from the round's seed. Data comes from
//! pools that are uploaded beforehand: each call uses another window of its pool, so stale or
//! misplaced bytes are wrong bytes, and the stream never waits for the host.

mod all_reduce;
mod barrier;
mod collectives;
mod messages;
mod moe;
mod pipeline;
mod pipeline_schedule;

use std::fmt;

use elastic_buffer::{Algorithm, Backend, Builder, Pipeline};

use self::pipeline_schedule::NAMED_SLOTS;
use super::session::Session;
use crate::harness::device::TestDevice;
use crate::harness::error::Result;
use crate::harness::names::Named;
use crate::harness::profile::Profile;
use crate::reference::moe::Limits;

/// A family of operations to stress.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    /// Pipeline messages.
    Pp,
    /// Barriers.
    Barrier,
    /// All-reduce.
    AllReduce,
    /// The other collectives.
    Collectives,
    /// Dictionaries and objects.
    Messages,
    /// Dispatch and combine.
    Moe,
    /// Ranks that die and join, which runs last and only if it is named.
    Chaos,
}

impl Named for Suite {
    const ALL: &'static [Self] = &[
        Self::Pp,
        Self::Barrier,
        Self::AllReduce,
        Self::Collectives,
        Self::Messages,
        Self::Moe,
        Self::Chaos,
    ];
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            ["pp", "barrier", "all-reduce", "collectives", "messages", "moe", "chaos"]
                [*self as usize],
        )
    }
}

/// Runs a round with the given seed.
pub(crate) type Prepared<'s> = Box<dyn Fn(u64) -> Result<()> + 's>;

impl Suite {
    pub(crate) fn prepare<'s, R: TestDevice>(
        self,
        session: &'s Session<'s, R>,
    ) -> Result<Prepared<'s>> {
        match self {
            Self::Pp => pipeline::prepare(session),
            Self::Barrier => barrier::prepare(session),
            Self::AllReduce => all_reduce::prepare(session),
            Self::Collectives => collectives::prepare(session),
            Self::Messages => messages::prepare(session),
            Self::Moe => moe::prepare(session),
            Self::Chaos => unreachable!("it has no rounds, and a buffer of its own"),
        }
    }
}

/// The profile's, or else all that the routes allow.
pub(super) fn algorithms<R: TestDevice>(session: &Session<'_, R>) -> Vec<Algorithm> {
    let all_mapped = session.reporter.report().transports.iter().all(|route| route == "mapped");
    let allowed = |algorithm: &Algorithm| {
        all_mapped || !matches!(algorithm, Algorithm::OneShotPull | Algorithm::TwoShotPull)
    };
    match &session.profile.algos[..] {
        [] => Algorithm::ALL.iter().copied().filter(allowed).collect(),
        chosen => chosen.to_vec(),
    }
}

/// Gives the buffer the room that the suites need.
pub(crate) fn size_buffer<'g, B: Backend>(
    mut builder: Builder<'g, B>,
    suites: &[Suite],
    profile: &Profile,
    num_ranks: usize,
) -> Result<Builder<'g, B>> {
    let mut heap = 0;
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
                builder = builder.pipeline(
                    Pipeline::new(bytes, profile.num_max_inflight_tensors).named_slots(named),
                );
            }
            Suite::Chaos => {}
            Suite::Barrier => heap += barrier::HEAP_BYTES,
            Suite::AllReduce => heap += all_reduce::heap_bytes(profile),
            Suite::Collectives => heap += collectives::heap_bytes(profile),
            Suite::Moe => {
                profile.check_for_moe()?;
                let limits = Limits::new(profile, num_ranks);
                heap += limits.memory_bytes().1.next_multiple_of(256);
                builder = builder.moe(limits.moe());
            }
        }
    }
    let needs_workspace =
        |suite: &Suite| matches!(suite, Suite::AllReduce | Suite::Collectives | Suite::Messages);
    let workspace = if suites.iter().any(needs_workspace) { profile.workspace_bytes } else { 0 };
    Ok(builder.collectives(workspace).heap(heap))
}
