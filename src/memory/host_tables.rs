//! Builds the tables that kernels need only between hosts: for hierarchical calls, rails and pools.

use bytemuck::zeroed_box;

use super::device_comm::{fill_subset, head_of};
use super::layout::Region;
use super::mappings::EpochMemory;
use crate::protocol::abi;

impl EpochMemory {
    /// What a host divides its part of an average by. That part is rounded to the tensor's type.
    /// Divided by a power of two, it has the same digits as the sum, and cannot overflow.
    fn headroom(&self) -> f32 {
        self.hosts.most_ranks().next_power_of_two() as f32
    }

    /// `active` is the `DevComm` of the active ranks.
    pub(super) fn fill_hosts(&self, table: &mut abi::Hosts, active: &abi::DevComm) {
        let (hosts, layout) = (&self.hosts, self.layout());
        let (here, local_rank) = hosts.find(self.rank);
        let rail =
            Vec::from_iter(hosts.all.iter().filter_map(|host| host.get(local_rank).copied()));
        let headroom = self.headroom();
        let mut whole_rail = zeroed_box::<abi::SubComm>();
        for (sub_comm, members, divisor) in [
            (&mut table.local, here, headroom),
            (&mut *whole_rail, &rail, active.divisor / headroom),
        ] {
            let indices =
                Vec::from_iter(members.iter().filter_map(|&it| layout.active.position(it)));
            fill_subset(&mut sub_comm.dev_comm, active, &indices);
            sub_comm.dev_comm.divisor = divisor;
            sub_comm.members.iter_mut().zip(indices).for_each(|(to, index)| *to = index as u32);
        }
        table.rail =
            *bytemuck::from_bytes(&bytemuck::bytes_of(&*whole_rail)[..size_of_val(&table.rail)]);
        (table.num_rails, table.count) = (hosts.num_rails() as u64, hosts.count() as u64);
        let num_routes = if self.moe_hierarchical { self.ranks.len() } else { 0 };
        for (peer, route) in table.forward_routes.iter_mut().enumerate().take(num_routes) {
            *route = self.forward_route(peer);
        }
    }

    fn forward_route(&self, peer: usize) -> abi::ForwardRoute {
        let (hosts, rank) = (&self.hosts, self.rank);
        let staging = |owner: usize, peer| self.layouts[owner].staging_part(Region::Moe, peer);
        let first_proxied = self.layout().linked_proxied().first().unwrap_or(0);
        let forwarder = hosts.forwarder(peer, rank);
        let inbox = |region| {
            self.proxied_address(
                forwarder,
                region,
                self.layouts[forwarder].inbox_part(region, peer),
            )
        };
        abi::ForwardRoute {
            our_forwarder: hosts.forwarder(rank, peer) as u32,
            its_forwarder: forwarder as u32,
            slabs: inbox(Region::Moe),
            signal_pad: inbox(Region::Control),
            staging: match staging(rank, peer).zip(staging(rank, first_proxied)) {
                Some((its, first)) => (its - first) as u64,
                None => self.proxied_address(peer, Region::Moe, staging(peer, first_proxied)),
            },
        }
    }

    pub(super) fn fill_rails(&self, rails: &mut abi::Rails, active: &abi::DevComm) {
        let (hosts, layout) = (&self.hosts, self.layout());
        let (num_lanes, half_bytes) = layout.lanes();
        (rails.num_lanes, rails.half_bytes) = (num_lanes as u32, half_bytes as u32);
        rails.num_layers = hosts.most_ranks().div_ceil(hosts.num_rails()) as u32;
        rails.has_unused_headers = layout.links_all().into();
        let here = hosts.all.iter().position(|host| host.contains(&self.rank));
        rails.tree = here.map(|host| hosts.tree_place(host)).unwrap_or_default();
        let mut few = zeroed_box::<abi::DevComm>();
        few.num_ranks = 2;
        rails.pair = head_of(&few);
        (few.num_ranks, few.divisor) = (1, active.divisor / self.headroom());
        rails.share = head_of(&few);
        let members = hosts.all.iter().flatten().filter_map(|&rank| layout.active.position(rank));
        rails.members.iter_mut().zip(members).for_each(|(to, member)| *to = member as u16);
        for (index, host) in hosts.all.iter().enumerate() {
            rails.starts[index + 1] = rails.starts[index] + host.len() as u16;
        }
    }

    pub(super) fn fill_pools(&self, pools: &mut abi::MoePools) {
        let (layout, slabs) = (self.layout(), self.layout().sizes.slabs);
        if !layout.has_pools() {
            return;
        }
        pools.address = self.proxied_address(self.rank, Region::Moe, Some(layout.pools().start));
        let (max_sent, small_bytes) = slabs.small_pool();
        (pools.max_sent, pools.small_bytes) = (max_sent as u32, small_bytes as u64);
        pools.arrivals_bytes = slabs.arrivals_bytes() as u64;
        pools.mapped_offset = (slabs.count() * slabs.head_bytes()) as u64;
        (pools.mapped_bytes, pools.num_slabs) =
            (slabs.records_bytes() as u64, slabs.count() as u32);
        pools.max_arrivals = slabs.max_arrivals.map_or(0, |_| slabs.most_arrivals() as u64);
        for (area, peer) in layout.proxied.iter().enumerate() {
            pools.its_area[peer] = area as u16;
            pools.our_area[peer] =
                self.layouts[peer].proxied.position(self.rank).unwrap_or(0) as u16;
        }
    }
}
