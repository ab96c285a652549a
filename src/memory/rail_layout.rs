//! Which peers a rank is linked to, and the cells of the collectives that go along rails.

use serde::{Deserialize, Serialize};

use super::hosts::Hosts;
use super::layout::{Layout, MIN_CELL};
use crate::base::{MAX_SMALL_RANKS, RankSet};
use crate::protocol::abi::{self, MAX_LANES};

const _: () = assert!(MAX_SMALL_RANKS == abi::MAX_SMALL_RANKS);

/// Two in the ring of hosts, and three in their tree.
pub(super) const MAX_RAIL_NEIGHBOURS: usize = 5;
/// A rank has a part for each of those and for each rank of its host, and so at most about this many.
const PARTS_IN_WORKSPACE: usize = 16;
/// Half of a cell is one message. A lane is added once all have cells of the first size.
const CELL_BYTES: [usize; 2] = [128 << 10, 512 << 10];
/// So few ranks have large enough cells for each peer.
const MAX_RANKS_WITHOUT_RAILS: usize = 4;

/// The sizes by which calls choose between ring, tree and the other methods. They are those of the
/// first epoch, so that a graph and a later call choose alike.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RailPlan {
    pub num_hosts: usize,
    /// The ranks of the smallest host.
    pub num_rails: usize,
    /// See [`Layout::lanes`] and [`Layout::cells`].
    pub lanes: (usize, usize),
    pub cell_bytes: usize,
}

impl RailPlan {
    pub fn new(layout: &Layout, hosts: &Hosts) -> Self {
        let lanes = Some(layout.lanes()).filter(|lanes| lanes.1 > 0);
        Self {
            num_hosts: hosts.count(),
            num_rails: hosts.num_rails(),
            // A change may yet bring a workspace.
            lanes: lanes.unwrap_or((1, CELL_BYTES[0] / 2)),
            cell_bytes: layout.cells().1,
        }
    }
}

impl Layout {
    /// Whether every two ranks are linked.
    pub fn links_all(&self) -> bool {
        self.sizes.all_pairs || self.all_mapped
    }

    /// Whether collectives may go along rails.
    pub fn has_rails(&self) -> bool {
        !self.all_mapped && (self.sizes.is_large || self.sizes.num_ranks > MAX_RANKS_WITHOUT_RAILS)
    }

    /// The proxied ranks that this one has a link to.
    pub fn linked_proxied(&self) -> RankSet {
        let wanted =
            if self.links_all() { self.active } else { self.rail_neighbours.or(self.linked) };
        wanted.and(self.proxied)
    }

    /// The number of lanes, and the bytes of half a cell.
    pub fn lanes(&self) -> (usize, usize) {
        if !self.has_rails() || self.sizes.collectives_bytes == 0 {
            return (1, 0);
        }
        let part = self.sizes.collectives_bytes / PARTS_IN_WORKSPACE;
        let count = (part / CELL_BYTES[0]).clamp(1, MAX_LANES.min(self.sizes.tuning.max_cells));
        let cell = (part / count / MIN_CELL * MIN_CELL).clamp(MIN_CELL, CELL_BYTES[1]);
        (count, cell / 2)
    }
}
