//! What an epoch is built to, and hands on to the next.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::RankSet;
use crate::coll::{Link, Reduction};
use crate::memory::{Demand, Hosts, Layout, Ports, Slots};
use crate::transport::Transport;

/// The settings that all ranks share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Charter {
    pub demand: Demand,
    pub transport: Transport,
    pub reduction: Reduction,
    pub silence_limit: Duration,
    pub first_count: u64,
    /// How many groups of this size the whole job has.
    pub num_groups: usize,
}

/// What the founders found, and calls are planned by ever after. So an eager call matches a graph
/// on another rank, whenever that was captured.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Habits {
    pub all_mapped: bool,
    pub link: Link,
    pub typical_sms: usize,
    pub hosts: Option<Hosts>,
}

/// What decides the addresses of a place's named slots. Its next rank inherits this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Place {
    pub ports: Ports,
    pub afar: RankSet,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// Random, and the same on all ranks once the founders have met. It is no secret.
    pub id: [u8; 16],
    pub charter: Charter,
    /// `None` until the founders have settled their routes.
    pub habits: Option<Habits>,
    /// The pipeline's slots as they are divided now, after how many divisions.
    pub division: (u64, Slots),
    pub places: Vec<Place>,
    /// The ranks between which the routes in `places` were settled.
    pub members: RankSet,
}

impl Terms {
    /// A rank's layout, with the routes that it had before.
    pub fn layout(&self, rank: usize, active: RankSet) -> Layout {
        let Place { ports, afar } = self.places[rank].clone();
        Layout {
            demand: self.charter.demand,
            linked: ports
                .wanted
                .and(active)
                .filter(|peer| self.places[peer].ports.wanted.contains(rank)),
            mapped: active.without(afar),
            all_mapped: self.habits.as_ref().map_or(afar.len() == 0, |habits| habits.all_mapped),
            direct: false,
            ports,
            active,
            afar,
        }
    }
}
