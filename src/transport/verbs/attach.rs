//! Registering a rank's memory with the NICs of its rails, and making links of those.

use std::sync::Arc;

use super::connect::{Fabric, LINK_BYTES};
use super::endpoint::Endpoint;
use super::loopback::Loopback;
use super::nic::{RegionToRegister, Registered, SCRATCH_BYTES};
use super::queue_pair::{Credits, Rail, Target};
use super::recv::{RecvQueue, VerbsReceiver};
use super::send::VerbsSender;
use super::{SEND_SLOTS, SLOT_BYTES};
use crate::base::RankSet;
use crate::memory::Parts;
use crate::transport::link::Links;

/// The keys to a rank's inboxes, each with the peers that use it and the name of its NIC.
pub(crate) type RemoteKeys = Vec<(RankSet, String, u32)>;

impl Fabric {
    fn rail_of_each_nic(&self) -> Vec<&Endpoint> {
        let mut rails = Vec::from_iter(self.all_rails());
        rails.sort_by_key(|rail| &rail.nic.device);
        rails.dedup_by_key(|rail| &rail.nic.device);
        rails
    }

    /// Registers each region with the NICs that lead to its peers, in place of any earlier ones.
    pub fn register(&mut self, regions: &[RegionToRegister<'_>]) -> Result<RemoteKeys, String> {
        self.registered.clear();
        let mut registered = Vec::new();
        for Endpoint { nic, .. } in self.rail_of_each_nic() {
            let leads_to =
                |peer: usize| self.rails[peer].iter().flatten().any(|it| Arc::ptr_eq(&it.nic, nic));
            for region in regions.iter().filter(|region| region.peers.iter().any(leads_to)) {
                let data = nic.register_data(region, self.overrides.relaxed_ordering)?;
                registered.extend(data.map(|data| Registered {
                    peers: region.peers,
                    nic: nic.clone(),
                    data,
                }));
            }
        }
        self.registered = registered;
        let key =
            |it: &Registered| (it.peers, it.nic.device.clone(), it.data.inboxes.mr.remote_key());
        Ok(self.registered.iter().map(key).collect())
    }

    /// One for each NIC with which memory is registered.
    pub fn loopbacks(&self) -> impl Iterator<Item = Result<Loopback, String>> {
        self.rail_of_each_nic().into_iter().filter_map(|rail| {
            let registered = self.registered.iter().find(|it| Arc::ptr_eq(&it.nic, &rail.nic))?;
            Some(Loopback::new(rail, registered.data.clone(), &self.overrides))
        })
    }

    /// Adds the links to `links`, and returns each link's peer and name. `theirs` gives this rank's
    /// parts at a peer, in the peer's address space, and the peer's keys. `gpudirect` is this rank's. No rank may send before
    /// all have attached.
    pub fn attach<'k>(
        self,
        theirs: impl Fn(usize) -> (Parts, &'k RemoteKeys),
        gpudirect: bool,
        links: &mut Links,
    ) -> Result<Vec<(usize, String)>, String> {
        let nics = self.rail_of_each_nic().into_iter().map(|rail| rail.nic.clone()).collect();
        let loopbacks =
            if gpudirect { self.loopbacks().collect::<Result<_, _>>()? } else { Vec::new() };
        let mut receiver = VerbsReceiver::new(nics, loopbacks, self.rails.len());
        let mut names = Vec::new();
        for (peer, endpoints) in self.rails.into_iter().enumerate() {
            let (Ok(endpoints), Some(index), Some(memory)) =
                (endpoints, self.candidate_peers.position(peer), &self.messages)
            else {
                continue;
            };
            let (parts, keys) = theirs(peer);
            let name = |rail: &Endpoint| format!("{} to {}", rail.ports[0], rail.ports[1]);
            names.push((peer, Vec::from_iter(endpoints.iter().map(name)).join(" and ")));
            let rail = |Endpoint { ports: [ours, theirs], nic, qp, info }| {
                let data = self
                    .registered
                    .iter()
                    .find(|it| it.peers.contains(peer) && Arc::ptr_eq(&it.nic, &nic));
                let key = keys.iter().find(|(peers, device, _)| {
                    peers.contains(self.rank) && *device == theirs.device
                });
                let target =
                    Target { scratch: info.common.scratch, remote_key: key.map_or(0, |key| key.2) };
                let data = data.map(|it| it.data.clone());
                Rail::new(
                    Arc::new(qp),
                    nic,
                    ours,
                    data,
                    target,
                    self.overrides.completion_timeout(),
                )
            };
            let rails: Vec<_> = endpoints.into_iter().map(rail).collect();
            let slots = memory.address() + (SCRATCH_BYTES + index * LINK_BYTES) as u64;
            let credits = Arc::new(Credits::default());
            receiver.add(
                peer,
                RecvQueue::new(
                    peer,
                    &rails[0],
                    slots + (SEND_SLOTS * SLOT_BYTES) as u64,
                    credits.clone(),
                ),
            )?;
            links.senders[peer] =
                Some(Box::new(VerbsSender::new(peer, rails, parts, slots, credits)));
        }
        if !names.is_empty() {
            links.receivers.push(Box::new(receiver));
        }
        Ok(names)
    }
}
