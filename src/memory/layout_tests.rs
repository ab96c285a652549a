//! Checks that the parts of any layout are aligned, apart and inside their regions.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::CACHE_LINE;
use super::layout::*;
use super::moe_layout::Slabs;
use super::p2p_peers::P2pPeers;
use super::proxy_layout::Block;
use crate::base::RankSet;
use crate::device::Open;
use crate::{Cuda, Host};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn parts_are_aligned_apart_and_inside(
        gpu: bool, gpudirect: bool, pxn: bool, num_ranks in 1..=64usize,
        peers: u64, mapped: u64, active: u64,
        max_tensor_bytes in 0..1usize << 33, max_inflight in 1..=8usize, named in 0..3usize,
        collectives_bytes in 16384..1usize << 28, windows_log in 17..31u32,
    ) {
        let pick = |bits: u64| {
            (0..num_ranks).filter(|rank| bits >> rank & 1 == 1).collect::<RankSet>()
        };
        let tuning = if gpu { Cuda::TUNING } else { Host::TUNING };
        let slots = Slots { max_tensor_bytes, max_inflight, named };
        let sizes = BufferSizes { is_large: false, all_pairs: true,
            tuning,
            num_ranks,
            slots,
            slabs: Slabs { max_top_k: 8, max_arrivals: (num_ranks % 3 == 0 && !pxn).then_some(5), num_ranks,
                max_tokens: max_inflight,
                max_row_bytes: named,
                max_experts: 9,
                batches: 2,
                shared: gpudirect,
            },
            collectives_bytes,
            windows_bytes: 1 << windows_log,
            heap_bytes: 0,
            host_heap_bytes: 0,
            trace_bytes: 0,
            queue_depth: 4,
        };
        let mapped = pick(mapped | 1);
        let (active, proxied) = (pick(active | 1), RankSet::all(num_ranks).without(mapped));
        let ports = P2pPeers::default().grown_for(&pick(peers).to_vec(), 0).unwrap();
        let (linked, all_mapped) = (ports.wanted.and(active), proxied.is_empty());
        let layout = Layout { pad_holders: RankSet::all(num_ranks), rail_neighbours: RankSet::all(num_ranks.min(5)),
            sizes,
            ports,
            active,
            linked,
            mapped: mapped.and(active),
            proxied,
            all_mapped,
            on_host: false,
            gpudirect,
            pxn: gpudirect && pxn,
        };
        let check = |mut spans: Vec<(usize, usize)>, mut end: usize, size: usize| {
            spans.sort();
            for (offset, bytes) in spans.into_iter().filter(|span| span.1 > 0) {
                assert!(offset % CACHE_LINE == 0 && offset >= end && offset + bytes <= size);
                end = offset + bytes;
            }
        };
        let mut proxied = [Vec::new(), Vec::new()];
        for region in PAIR_REGIONS {
            let part = |peer| Some((layout.device_part(region, peer)?, layout.part_bytes(region)));
            let parts = (0..num_ranks).filter_map(part);
            let span = |offset: Option<usize>| Some((offset?, layout.proxied_part_bytes(region)));
            check(parts.collect(), 0, layout.region_bytes(region));
            for peer in 0..num_ranks {
                let spans = [
                    span(layout.inbox_part(region, peer)),
                    span(layout.staging_part(region, peer)),
                ];
                proxied[usize::from(layout.uses_gpudirect(region))]
                    .extend(spans.into_iter().flatten());
                let registered = match layout.pxn_block(peer).filter(|_| layout.pxn) {
                    Some(Block { whole, inboxes }) => {
                        [whole.start + inboxes.start..whole.start + inboxes.end, whole]
                    }
                    None => layout.data_spans(),
                };
                for (span, registered) in spans.into_iter().zip(registered) {
                    let inside = |(offset, bytes)| {
                        bytes == 0 || registered.start <= offset && offset + bytes <= registered.end
                    };
                    prop_assert!(region == Region::Control || span.is_none_or(inside));
                }
            }
        }
        proxied[usize::from(gpudirect)].push((layout.pools().start, layout.pools().len()));
        let [pinned, network] = proxied;
        check(pinned, Layout::command_offset(4), layout.proxy_bytes());
        check(network, 0, layout.region_bytes(Region::Network));
        prop_assert!(layout.cells().1 >= MIN_CELL);
        let budget = collectives_bytes + sizes.windows_bytes;
        prop_assert!(layout.part_bytes(Region::Collectives) * num_ranks <= budget);
        prop_assert!(layout.window_bytes() * num_ranks <= sizes.windows_bytes);
    }
}

/// Rank 0's layout on GPUs, in hosts of eight ranks.
fn large_layout(num_ranks: usize, slabs: Slabs) -> Layout {
    let (active, host) = (RankSet::all(num_ranks), RankSet::all(8));
    let sizes = BufferSizes {
        tuning: Cuda::TUNING,
        num_ranks,
        is_large: true,
        all_pairs: slabs.batches > 0,
        slots: Slots::default(),
        slabs: Slabs { num_ranks, ..slabs },
        collectives_bytes: if slabs.batches > 0 { 0 } else { 16 << 20 },
        windows_bytes: 0,
        heap_bytes: 0,
        host_heap_bytes: 0,
        trace_bytes: 1 << 20,
        queue_depth: 4096,
    };
    Layout {
        sizes,
        ports: P2pPeers::default(),
        active,
        linked: RankSet::default(),
        mapped: host,
        proxied: active.without(host),
        pad_holders: host,
        rail_neighbours: RankSet::default(),
        all_mapped: false,
        on_host: false,
        gpudirect: false,
        pxn: false,
    }
}

#[test]
fn a_large_buffer_has_memory_only_for_its_links_and_its_top_k() {
    let mib = |num_ranks, slabs| {
        let layout = large_layout(num_ranks, slabs);
        (layout.device_bytes() + layout.pinned_bytes()) >> 20
    };
    assert_eq!([72, 1024].map(|num_ranks| mib(num_ranks, Slabs::default())), [22; 2]);
    let decode = Slabs {
        max_tokens: 128,
        max_row_bytes: 2 * 7168,
        max_experts: 4096,
        batches: 2,
        shared: true,
        max_top_k: 8,
        ..Slabs::default()
    };
    let bounded = Slabs { max_arrivals: Some(2048), ..decode };
    assert_eq!(
        [mib(144, decode), mib(144, bounded), mib(512, decode), mib(512, bounded)],
        [591, 164, 1948, 210]
    );
}
