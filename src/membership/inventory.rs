//! Each rank's list of its groups and buffers. The ranks connected to it keep a copy, from which
//! a spare learns what the rank that it replaces had. The layers above write and read the entries.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::connection::{Encoded, Id, Tag};
use crate::base::{ErrorContext, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::Kind;

/// One rank's entries, as text by id.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Inventory {
    /// How many changes the rank slot's holders have made.
    pub version: u64,
    entries: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum InventoryChange {
    Set(String),
    /// Removes all other entries. A rank sends this only as it makes or recovers something, so what
    /// it drops on its way out stays listed.
    Keep(Vec<Id>),
}

impl InventoryChange {
    pub fn encode(&self, id: Id, version: u64) -> Encoded {
        Tag::of(id).encode(Kind::Inventory, &wire::encode(&(version, self)), 0)
    }
}

impl Inventory {
    pub(super) fn apply(&mut self, id: Id, (version, change): (u64, InventoryChange)) {
        self.version = version;
        match change {
            InventoryChange::Set(entry) => drop(self.entries.insert(hex::encode(id), entry)),
            InventoryChange::Keep(ids) => {
                let kept = Vec::from_iter(ids.iter().map(hex::encode));
                self.entries.retain(|id, _| kept.contains(id));
            }
        }
    }

    /// The frames that make a peer's copy complete.
    pub(super) fn frames(&self) -> impl Iterator<Item = Encoded> {
        self.entries.iter().filter_map(|(id, entry)| {
            let id = hex::decode(id).ok()?.try_into().ok()?;
            Some(InventoryChange::Set(entry.clone()).encode(id, self.version))
        })
    }

    pub(super) fn has(&self, id: Id) -> bool {
        self.entries.contains_key(&hex::encode(id))
    }

    /// The entries of one type.
    pub fn entries<T: serde::de::DeserializeOwned>(&self) -> impl Iterator<Item = T> {
        self.entries.values().filter_map(|entry| wire::decode(entry.as_bytes()).ok())
    }

    pub(super) fn entry(value: &impl Serialize) -> Result<InventoryChange> {
        serde_json::to_string(value).map(InventoryChange::Set).context("list a group or a buffer")
    }
}
