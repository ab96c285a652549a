//! Dispatch and combine that succeed, and `Layer`, which other tests use too.

use elastic_buffer::moe::*;
use elastic_buffer::*;

use crate::harness::*;

on_both_back_ends!(
    idle_ranks_with_null_tensors_still_serve_their_experts,
    a_padding_row_of_nan_with_one_expert_spoils_nothing,
    masked_ids_give_zeros_and_no_traffic,
    unused_ids_read_minus_one,
    every_token_to_one_expert_through_a_tiny_queue,
    top_16_of_896_experts,
    a_routing_gives_the_same_bytes_whoever_is_late,
    two_batches_are_in_flight_at_once,
    the_host_reads_counts_between_the_halves,
    a_slab_past_4_gib_is_reached,
    quantising_has_known_results,
    shared_slabs_halve_the_memory_and_take_turns,
    ends_aligned_offsets_and_kept_ids_follow_the_routing,
);

pub const HIDDEN: usize = 24;
pub const MAX_TOKENS: usize = 300;

pub fn build<B: Target>(r: &Rank<B>, transport: Transport) -> ElasticBuffer<B> {
    r.build(r.builder().moe(Moe::new(MAX_TOKENS, 4 * HIDDEN)).heap(1 << 20).transport(transport))
}

/// Ids that differ with the token and with `salt`, some of them repeated.
pub fn ids(tokens: usize, top_k: usize, experts: usize, salt: usize) -> Vec<i32> {
    pattern(tokens * top_k, salt)
        .iter()
        .map(|&x| ((x as u32).wrapping_mul(x as u32 | 1) >> 9) as i32 % experts as i32)
        .collect()
}

type Leaked<B, T> = &'static mut <B as Target>::Tensor<T>;

/// An MoE layer whose experts change nothing, so each token comes back times its weights' sum.
/// All its numbers are small integers, which are exact.
pub struct Layer<B: Target> {
    pub routing: Routing,
    pub hidden: usize,
    pub handle: Leaked<B, i32>,
    pub x: Leaked<B, f32>,
    pub ids: Leaked<B, i32>,
    pub weights: Leaked<B, f32>,
    pub rows: Leaked<B, f32>,
    pub row_ids: Leaked<B, i32>,
    pub row_weights: Leaked<B, f32>,
    pub y: Leaked<B, f32>,
    pub max_rows: usize,
    pub expected: Vec<f32>,
}

impl<B: Target> Layer<B> {
    pub fn new(
        r: &Rank<B>,
        buffer: &ElasticBuffer<B>,
        ids: &[i32],
        (experts, top_k, hidden): (usize, usize, usize),
    ) -> Self {
        let tokens = ids.len() / top_k;
        let routing = Routing::new(tokens, experts, top_k).grouped(2);
        let max_rows = buffer.moe_max_rows(&routing).unwrap().min(5000);
        let x: Vec<_> = (0..tokens * hidden).map(|i| ((i * 7 + r.rank) % 251) as f32).collect();
        let weights: Vec<_> = (0..ids.len()).map(|i| (i % 5 + 1) as f32).collect();
        let factor = |token: usize| {
            (token * top_k..(token + 1) * top_k)
                .filter(|&i| ids[i] >= 0)
                .fold(0.0, |sum, i| sum + weights[i])
        };
        Self {
            expected: x.iter().enumerate().map(|(i, x)| x * factor(i / hidden)).collect(),
            handle: r.tensor(&vec![-7; buffer.moe_handle_len(&routing).unwrap()]),
            y: r.tensor(&vec![-1.0; x.len()]),
            x: r.tensor(&x),
            ids: r.tensor(ids),
            weights: r.tensor(&weights),
            rows: r.tensor(&vec![f32::NAN; max_rows * hidden]),
            row_ids: r.tensor(&vec![1; max_rows]),
            row_weights: r.tensor(&vec![f32::NAN; max_rows]),
            routing,
            hidden,
            max_rows,
        }
    }

    pub fn dispatch_send(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Result<()> {
        let input = DispatchIn::new(self.x, self.hidden).ids(self.ids).weights(self.weights);
        buffer.dispatch_send(&self.routing, self.handle, input, r.call())
    }

    pub fn dispatch_recv(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Result<()> {
        let output =
            DispatchOut::new(self.rows, self.hidden).ids(self.row_ids).weights(self.row_weights);
        buffer.dispatch_recv(&self.routing, self.handle, output, r.call())
    }

    pub fn combine_send(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Result<()> {
        let input = CombineIn::new(self.rows, self.hidden).weights(self.row_weights);
        buffer.combine_send(&self.routing, self.handle, input, r.call())
    }

    pub fn combine_recv(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Result<()> {
        buffer.combine_recv(
            &self.routing,
            self.handle,
            CombineOut::new(self.y, self.hidden),
            r.call(),
        )
    }

    pub fn dispatch(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Result<()> {
        self.dispatch_send(r, buffer).and_then(|()| self.dispatch_recv(r, buffer))
    }

    pub fn run(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Result<()> {
        self.dispatch(r, buffer)?;
        self.combine_send(r, buffer).and_then(|()| self.combine_recv(r, buffer))
    }

    pub fn result(&self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Vec<f32> {
        r.read(buffer, self.y, self.expected.len())
    }

    #[track_caller]
    pub fn check(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) {
        self.run(r, buffer).unwrap();
        assert!(self.result(r, buffer) == self.expected);
    }

    pub fn counts(&mut self, r: &Rank<B>, buffer: &ElasticBuffer<B>) -> Counts {
        buffer.dispatch_counts(&self.routing, self.handle, r.call()).unwrap()
    }
}

fn idle_ranks_with_null_tensors_still_serve_their_experts<B: Target>() {
    for (transport, first_has) in TRANSPORTS.into_iter().flat_map(|t| [(t, 1), (t, 0)]) {
        job::<B, _>(4, |r| {
            let buffer = build(r, transport);
            let ids = &[7, 2][..if r.rank == 0 { 2 * first_has } else { 0 }];
            let mut layer = Layer::new(r, &buffer, ids, (8, 2, HIDDEN));
            if ids.is_empty() {
                // SAFETY: they have no elements.
                let [mut none, no_ids] = [DType::F32, DType::I64]
                    .map(|dtype| unsafe { RawTensor::new(std::ptr::null_mut(), 0, dtype) });
                let input = DispatchIn::new(&none, HIDDEN).ids(&no_ids).weights(&none);
                buffer.dispatch_send(&layer.routing, layer.handle, input, r.call()).unwrap();
                layer
                    .dispatch_recv(r, &buffer)
                    .and_then(|()| layer.combine_send(r, &buffer))
                    .unwrap();
                buffer
                    .combine_recv(
                        &layer.routing,
                        layer.handle,
                        CombineOut::new(&mut none, HIDDEN),
                        r.call(),
                    )
                    .unwrap();
            } else {
                layer.check(r, &buffer);
            }
            let expected = [[0, 0], [first_has, 0], [0, 0], [0, first_has]][r.rank];
            assert_eq!(layer.counts(r, &buffer).for_expert, expected);
            assert_eq!(buffer.completed(Channel::Combine(0)), Ok(1));
        });
    }
}

fn a_padding_row_of_nan_with_one_expert_spoils_nothing<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let mut layer =
            Layer::new(r, &buffer, &[[0, 1, 2, 3], [0, 0, 0, 0]].concat(), (4, 4, HIDDEN));
        let x = [
            r.peek::<f32>(&buffer, layer.x, 2 * HIDDEN)[..HIDDEN].to_vec(),
            vec![f32::NAN; HIDDEN],
        ]
        .concat();
        buffer.copy_from_host(&x, layer.x, r.call()).unwrap();
        layer.run(r, &buffer).unwrap();
        assert_eq!(layer.result(r, &buffer)[..HIDDEN], layer.expected[..HIDDEN]);
        assert_eq!(layer.counts(r, &buffer).for_expert, [[4, 2], [2, 2]][r.rank]);
    });
}

fn masked_ids_give_zeros_and_no_traffic<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let mut layer = Layer::new(r, &buffer, &[-1, -1, 3, -1], (4, 2, HIDDEN));
        layer.check(r, &buffer);
        assert!(layer.expected[..HIDDEN] == [0.0; HIDDEN] && layer.expected[HIDDEN] > 0.0);
        assert_eq!(layer.counts(r, &buffer).from_rank, [r.rank; 2]);
    });
}

fn unused_ids_read_minus_one<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let (x, handle) = (r.tensor(&[1u8; 64]), r.tensor(&[0i32; 1000]));
        let (mut rows, local) = (buffer.alloc::<u8>(128).unwrap(), r.tensor(&[1i64; 256]));
        for tokens in [64, 1] {
            let (input, output) = (
                DispatchIn::new(x, 1).ids(r.tensor(&[1u32, 2].repeat(64))),
                DispatchOut::new(&mut rows, 1).ids(local),
            );
            buffer.dispatch(&Routing::new(tokens, 4, 2), handle, input, output, r.call()).unwrap();
            let used = [[1, -1], [-1, 0]][r.rank].repeat(2 * tokens);
            assert_eq!(
                r.read::<i64>(&buffer, local, 256),
                [used, vec![-1; 256 - 4 * tokens]].concat()
            );
        }
    });
}

fn every_token_to_one_expert_through_a_tiny_queue<B: Target>() {
    job::<B, _>(5, |r| {
        let buffer = r.build(
            r.builder()
                .moe(Moe::new(MAX_TOKENS, 4 * HIDDEN))
                .transport(Transport::Proxy)
                .queue_depth(4),
        );
        let mut layer = Layer::new(r, &buffer, &[5; MAX_TOKENS], (7, 1, HIDDEN));
        (0..3).for_each(|_| layer.check(r, &buffer));
        assert_eq!(layer.counts(r, &buffer).rows, if r.rank == 2 { 5 * MAX_TOKENS } else { 0 });
    });
}

fn top_16_of_896_experts<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = r.build(r.builder().moe(Moe::new(9, 4 * 3584)));
        Layer::new(r, &buffer, &ids(9 - r.rank, 16, 896, r.rank), (896, 16, 3584))
            .check(r, &buffer);
    });
}

fn a_routing_gives_the_same_bytes_whoever_is_late<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = build(r, Transport::Auto);
        let mut layer = Layer::new(r, &buffer, &ids(MAX_TOKENS, 8, 50, r.rank), (50, 8, HIDDEN));
        let mut outputs = std::collections::HashSet::new();
        for delay in ids(20, 1, 3, 9 + r.rank) {
            pause(delay as u64);
            layer.check(r, &buffer);
            let rows: Vec<_> = r
                .read::<f32>(&buffer, layer.rows, layer.max_rows * HIDDEN)
                .iter()
                .map(|x| x.to_bits())
                .collect();
            outputs.insert((rows, r.read::<i32>(&buffer, layer.row_ids, layer.max_rows)));
        }
        assert_eq!(outputs.len(), 1);
    });
}

fn two_batches_are_in_flight_at_once<B: Target>() {
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = &build(r, transport);
            let [mut a, mut b] = [0, 1].map(|batch| {
                Layer::new(r, buffer, &ids(40 + batch, 3, 10, 5 * batch + r.rank), (10, 3, HIDDEN))
            });
            b.routing = b.routing.batch(1);
            for _ in 0..3 {
                a.dispatch_send(r, buffer).and_then(|()| b.dispatch_send(r, buffer)).unwrap();
                a.dispatch_recv(r, buffer).and_then(|()| a.combine_send(r, buffer)).unwrap();
                b.dispatch_recv(r, buffer).and_then(|()| b.combine_send(r, buffer)).unwrap();
                b.combine_recv(r, buffer).and_then(|()| a.combine_recv(r, buffer)).unwrap();
                assert!(a.result(r, buffer) == a.expected && b.result(r, buffer) == b.expected);
            }
        });
    }
}

fn the_host_reads_counts_between_the_halves<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let mut earlier = Layer::new(r, &buffer, &[0, 0, 0], (4, 1, HIDDEN));
        earlier.check(r, &buffer);
        let mut layer = Layer::new(r, &buffer, &[[0, 3, 3], [1, 3, 2]][r.rank], (4, 1, HIDDEN));
        let load = r.tensor(&[1i64 << 40; 2]);
        for _ in 0..2 {
            layer.dispatch_send(r, &buffer).unwrap();
            let Counts { rows, from_rank, for_expert, .. } = layer.counts(r, &buffer);
            assert_eq!(
                (rows, from_rank, for_expert),
                [(4, vec![1, 1], vec![1, 1]), (6, vec![2, 2], vec![1, 3])][r.rank]
            );
            assert_eq!(
                earlier.counts(r, &buffer).rows,
                [6, 0][r.rank],
                "each handle keeps its own"
            );
            let exact = DispatchOut::new(r.tensor(&vec![0f32; rows * HIDDEN]), HIDDEN).load(load);
            buffer.dispatch_recv(&layer.routing, layer.handle, exact, r.call()).unwrap();
        }
        assert_eq!(
            r.read::<i64>(&buffer, load, 2),
            [[2, 2], [2, 6]][r.rank].map(|count| count + (1 << 40))
        );
    });
}

fn a_slab_past_4_gib_is_reached<B: Target>() {
    if cfg!(feature = "unstable-tsan") {
        return eprintln!("SKIPPED: too large for the sanitizer's shadow memory");
    }
    job::<B, _>(1, |r| {
        let buffer = r.build(r.builder().moe(Moe::new(600, 1 << 20).batches(4)));
        let mut layer = Layer::new(r, &buffer, &ids(5, 2, 4, 0), (4, 2, HIDDEN));
        layer.routing = layer.routing.batch(3);
        layer.check(r, &buffer);
    });
}

fn quantising_has_known_results<B: Target>() {
    job::<B, _>(1, |r| {
        let buffer = r.build(r.builder().moe(Moe::new(1, 512)));
        // Ties go to even, 2^-9 is the least subnormal, and a NaN does not count as the largest.
        let values =
            [448.0, -448.0, 1.0, 17.0, 19.0, 0.001_953_125, 0.000_976_562_5, -0.0, f32::NAN];
        let expected = [0x7e, 0xfe, 0x38, 0x58, 0x5a, 0x01, 0x00, 0x80, 0x7f];
        let mut x = [half::bf16::ZERO; 256];
        x.iter_mut().zip(values).for_each(|(x, value)| *x = half::bf16::from_f32(2.0 * value));
        let (rows, scales) = (r.tensor(&[float8::F8E4M3::ZERO; 256]), r.tensor(&[0f32; 2]));
        for (scaling, of_zeros) in
            [(Scaling::Tight, 1e-4 / 448.0), (Scaling::PowerOfTwo, 2f32.powi(-22))]
        {
            let input = DispatchIn::new(r.tensor(&x), 256).ids(r.tensor(&[0i32])).quantize(scaling);
            let output = DispatchOut::new(rows, 256).scales(scales, 2, ScaleOrder::RowMajor);
            buffer
                .dispatch(&Routing::new(1, 1, 1), r.tensor(&[0i32; 100]), input, output, r.call())
                .unwrap();
            assert_eq!(r.read::<f32>(&buffer, scales, 2), [2.0, of_zeros]);
            let bits: Vec<_> =
                r.read::<float8::F8E4M3>(&buffer, rows, 256).iter().map(|x| x.to_bits()).collect();
            assert_eq!(bits, [&expected[..], &[0; 247]].concat());
        }
    });
}

fn shared_slabs_halve_the_memory_and_take_turns<B: Target>() {
    let moe = Moe::new(MAX_TOKENS, 4 * HIDDEN);
    assert_eq!(2 * moe.share_slabs().bytes_per_peer().unwrap(), moe.bytes_per_peer().unwrap());
    for transport in TRANSPORTS {
        job::<B, _>(3, |r| {
            let buffer = r.build(r.builder().moe(moe.share_slabs()).transport(transport));
            let mut layers = [5, MAX_TOKENS]
                .map(|tokens| Layer::new(r, &buffer, &ids(tokens, 2, 6, r.rank), (6, 2, HIDDEN)));
            layers.iter_mut().for_each(|layer| layer.check(r, &buffer));
            r.host_sync();

            let [first, second] = &mut layers;
            let outcome = first
                .dispatch_send(r, &buffer)
                .and_then(|()| second.combine_send(r, &buffer))
                .and_then(|()| buffer.synchronize(r.call()));
            assert!(outcome.unwrap_err().to_string().contains("out of order"));
        });
    }
}

fn ends_aligned_offsets_and_kept_ids_follow_the_routing<B: Target>() {
    job::<B, _>(2, |r| {
        let buffer = build(r, Transport::Auto);
        let (routing, chosen) = (Routing::new(3, 4, 2), [0i32, 3, 0, -1, 1, 0]);
        let handle = r.tensor(&vec![0i32; buffer.moe_handle_len(&routing).unwrap()]);
        let (x, rows) = (r.tensor(&[1f32; 3 * HIDDEN]), r.tensor(&[0f32; 6 * HIDDEN]));
        let (kept, offsets, ends) =
            (r.tensor(&[9i32; 6]), r.tensor(&[9i32; 3]), r.tensor(&[9i32; 2]));
        let input = DispatchIn::new(x, HIDDEN).ids(r.tensor(&chosen)).keep_ids(kept);
        let output = DispatchOut::new(rows, HIDDEN).offsets(offsets).align_offsets(4).ends(ends);
        buffer.dispatch(&routing, handle, input, output, r.call()).unwrap();
        assert_eq!(r.read::<i32>(&buffer, kept, 6), chosen);
        assert_eq!(r.read::<i32>(&buffer, offsets, 3), [[0, 8, 12], [0, 0, 4]][r.rank]);
        assert_eq!(r.read::<i32>(&buffer, ends, 2), [[6, 10], [0, 2]][r.rank]);
    });
}
