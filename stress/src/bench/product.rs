//! Timing rank 0's matrix product beside some communication.

use std::ffi::c_void;

use super::context::BenchContext;
use super::gemm::Gemm;
use crate::harness::error::Result;

/// Only rank 0 has cuBLAS open.
pub(super) struct Product(Option<Gemm>);

impl BenchContext<'_> {
    /// `None`, on all ranks, if there is no cuBLAS.
    pub(super) fn open_product(&self, stream: *mut c_void) -> Result<Option<Product>> {
        let gemm = (self.rank() == 0).then(|| Gemm::open(stream));
        if let Some(Err(error)) = &gemm {
            self.skip(&format!("the gemm rows need cuBLAS: {error}"));
        }
        let product = Product(gemm.and_then(Result::ok));
        // The first product loads cuBLAS's kernel, which would wait for a peer's.
        let loaded =
            self.time_products(&product, 1).map(|_| product.0.iter().map(|_| 1.0).collect());
        Ok((!self.sync.all_gather(loaded)?[0].is_empty()).then_some(product))
    }

    /// Rank 0's microseconds for each of `count` products, and 0 on the other ranks.
    pub(super) fn time_products(&self, product: &Product, count: usize) -> Result<f64> {
        let (Some(gemm), arenas) = (&product.0, self.arenas) else { return Ok(0.0) };
        let multiply = || gemm.multiply(arenas.plain.inputs, arenas.expected, arenas.plain.outputs);
        self.device.stamp(0)?;
        (0..count).try_for_each(|_| multiply())?;
        self.device.stamp(1)?;
        let stamps = self.device.stamps()?;
        Ok((stamps[1] - stamps[0]) as f64 / 1000.0 / count as f64)
    }

    /// The medians of `time(true)` and `time(false)`. The two take turns at going first, since the
    /// GPU's clock drops under load.
    pub(super) fn compare_products(&self, time: impl Fn(bool) -> Result<f64>) -> Result<[f64; 2]> {
        let sample = |index: usize| {
            let (mut times, first) = (vec![0.0; 2], index % 2);
            times[first] = time(first == 0)?;
            times[1 - first] = time(first == 1)?;
            Ok(times)
        };
        let samples = (0..=4 * self.num_samples()).map(sample).collect::<Result<Vec<_>>>()?;
        self.slowest_medians(&samples[1..]).map(|medians| [medians[0], medians[1]])
    }
}
