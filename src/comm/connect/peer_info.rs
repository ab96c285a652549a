//! What ranks tell each other at the start of a set-up, and the check that their settings match.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::{ByRank, Error, ErrorContext, ErrorKind, RankSet, Result};
use crate::bootstrap::Agree;
use crate::coll::LinkSpeed;
use crate::comm::config::{EpochConfig, RankRoutes};
use crate::device::Description;
use crate::group::Group;
use crate::memory::Slots;
use crate::protocol;

/// What a rank tells all others at the start of each epoch's set-up, like NCCL's `ncclPeerInfo`.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub host: String,
    /// The host name that the rank was given in place of its machine's, if any.
    pub alias: Option<String>,
    pub process: u32,
    pub device: Description,
    pub link_speed: Option<LinkSpeed>,
    pub routes: RankRoutes,
    pub slot_config: (u64, Slots),
}

/// Pairs a message with the protocol version, so that a peer can check the version before it parses
/// the message.
pub(crate) fn versioned(message: impl Serialize) -> Result<(u32, Value)> {
    Ok((protocol::VERSION, serde_json::to_value(message).context("write the settings")?))
}

pub(crate) fn read<T: DeserializeOwned>(message: &Value) -> Result<T> {
    T::deserialize(message).context("read a peer's settings")
}

pub(crate) fn backend_name(device: &Description) -> &'static str {
    if device.uuid.is_some() { "cuda" } else { "host" }
}

/// The name and the value of each setting that ranks must share.
fn settings(config: &EpochConfig, device: &Description) -> Vec<(&'static str, String)> {
    let (shared_config, sizes) = (config.shared_config, config.shared_config.sizes);
    vec![
        ("the back end", backend_name(device).into()),
        ("the name", config.name.as_ref().map_or("not set".into(), |name| format!("{name:?}"))),
        ("capacity", sizes.num_ranks.to_string()),
        ("max_tensor_bytes", sizes.slots.max_tensor_bytes.to_string()),
        ("max_inflight_tensors", sizes.slots.max_inflight.to_string()),
        ("named_slots", sizes.slots.named.to_string()),
        ("the MoE's max_tokens", sizes.slabs.max_tokens.to_string()),
        ("the MoE's max_row_bytes", sizes.slabs.max_row_bytes.to_string()),
        ("the MoE's max_experts", sizes.slabs.max_experts.to_string()),
        ("the MoE's batches", sizes.slabs.batches.to_string()),
        ("the MoE's share_slabs", sizes.slabs.shared.to_string()),
        ("the MoE's max_top_k", sizes.slabs.max_top_k.to_string()),
        ("the MoE's max_arrivals", format!("{:?}", sizes.slabs.max_arrivals)),
        ("all_pairs", sizes.all_pairs.to_string()),
        ("collectives", sizes.collectives_bytes.to_string()),
        ("messages", sizes.windows_bytes.to_string()),
        ("heap", sizes.heap_bytes.to_string()),
        ("host_heap", sizes.host_heap_bytes.to_string()),
        ("trace", sizes.trace_bytes.to_string()),
        ("transport", format!("{:?}", shared_config.transport)),
        ("reduction", format!("{:?}", shared_config.reduction)),
        ("silence_limit", format!("{:?}", shared_config.silence_limit)),
        ("first_count", shared_config.first_count.to_string()),
        ("queue_depth", sizes.queue_depth.to_string()),
    ]
}

/// Checks that the initial ranks have the same settings, and have declared each other as pipeline
/// peers.
pub(crate) fn compare_initial_ranks(
    group: &Group,
    ours: Result<(&EpochConfig, &Description)>,
) -> Result<()> {
    let ours = ours.map(|(config, device)| {
        let settings =
            settings(config, device).into_iter().map(|(name, value)| (name.into(), value));
        (Vec::<(String, _)>::from_iter(settings), config.rank_routes[group.rank()].p2p_peers.wanted)
    });
    let all = group.agree(ours.clone())?;
    for (index, (name, _)) in ours?.0.into_iter().enumerate() {
        all.check_setting(&name, |(settings, _)| {
            settings.get(index).map(|pair| pair.1.clone()).unwrap_or_default()
        })?;
    }
    check_mutual(&all, |(_, peers)| *peers)
}

/// Of any two ranks, both or neither must have the other among its pipeline `peers`.
pub(crate) fn check_mutual<T>(all: &ByRank<T>, peers: impl Fn(&T) -> RankSet) -> Result<()> {
    for (rank, ours) in all.iter() {
        let ignores_us =
            |&peer: &usize| all.get(peer).is_some_and(|theirs| !peers(theirs).contains(rank));
        if let Some(other) = peers(ours).iter().find(ignores_us) {
            return Err(Error::from(ErrorKind::UndeclaredPeer { peer: rank }).on(other));
        }
    }
    Ok(())
}
