//! The overhead benchmark: the CPU time of a call, and the SMs that a pending receive takes from
//! compute.

use std::time::Instant;

use elastic_buffer::{Call, Cuda, DType, ElasticBuffer, ReduceOp};

use super::arenas::Memory;
use super::context::BenchContext;
use super::gemm::Gemm;
use super::table::Row;
use crate::harness::buffer::Buffer;
use crate::harness::error::Result;
use crate::reference::reduce::Values;

const SMALL_BYTES: usize = 4 << 10;
/// A message size at which a receive leaves the copy to a second kernel.
pub(super) const MAX_BYTES: usize = 1 << 20;
const CALLS: usize = 200;
const PRODUCTS: usize = 4;
/// cuBLAS runs blocks in pairs, so a waiting warp takes two SMs from it.
const SPARE_SMS: i32 = 2;

impl BenchContext<'_> {
    pub(super) fn overhead(&self) -> Result<()> {
        let (Buffer::Cuda(buffer, _), Some(streams)) = (self.buffer, self.device.raw_streams())
        else {
            self.skip(
                "the overhead rows are about launches and SMs, which the host back end lacks",
            );
            return Ok(());
        };

        let (input, _) = self.problem(DType::BF16, Values::Random).solve(self.rank());
        self.arenas.load(self.device, &input, &input)?;
        let tensors = self.arenas.plain.rotation(SMALL_BYTES, 1);
        let (input, output) =
            (tensors.input(0).tensor(DType::BF16), tensors.output(0).tensor(DType::BF16));
        // SAFETY: both streams are the test device's, and the buffer is on the same GPU.
        let [call, side] = streams.map(|stream| unsafe { Call::<Cuda>::on_raw(stream) });
        let (next, previous) = self.neighbours();
        self.host_call("all_reduce", || {
            Ok(buffer.all_reduce(&input, &mut { output }, ReduceOp::Sum, call)?)
        })?;
        self.host_call("send_recv", || {
            Ok(buffer.send_recv(&input, next, &mut { output }, previous, call)?)
        })?;

        let gemm = (self.rank() == 0).then(|| Gemm::open(streams[0]));
        if let Some(Err(error)) = &gemm {
            self.skip(&format!("the gemm rows need cuBLAS: {error}"));
        }
        let gemm = gemm.and_then(Result::ok);
        if self.sync.all_gather(Ok(gemm.iter().map(|_| 1.0).collect()))?[0].is_empty() {
            return Ok(());
        }
        let cases = [(SMALL_BYTES, 0), (MAX_BYTES, 0), (MAX_BYTES, SPARE_SMS)];
        cases.into_iter().try_for_each(|(bytes, spare)| {
            self.beside_a_receive(gemm.as_ref(), bytes, spare, (buffer, side))
        })
    }

    fn skip(&self, why: &str) {
        if self.rank() == 0 {
            esay!("SKIPPED: {why}");
        }
    }

    /// Times the CPU's side of an eager call on raw tensors. The row's floor is a bare launch.
    fn host_call(&self, name: &str, call: impl Fn() -> Result<()>) -> Result<()> {
        let time = |call: &dyn Fn() -> Result<()>| -> Result<f64> {
            self.sync.barrier()?;
            let start = Instant::now();
            (0..CALLS).try_for_each(|_| call())?;
            let elapsed = start.elapsed();
            self.buffer.synchronize()?;
            Ok(elapsed.as_secs_f64() * 1e6 / CALLS as f64)
        };
        let medians = || {
            let samples = (0..=self.num_samples())
                .map(|_| Ok(vec![time(&call)?, time(&|| self.device.launch_nothing())?]));
            self.slowest_medians(&samples.collect::<Result<Vec<_>>>()?[1..])
        };
        let (plain, (traced, _)) = (medians()?, self.traced(medians)?);
        let (time_us, floor_us, traced_us) = (plain[0], plain[1], Some(traced[0]));
        self.add(Row {
            op: "host_call",
            case: name.into(),
            bytes: SMALL_BYTES,
            time_us,
            floor_us,
            traced_us,
            ..Row::default()
        });
        Ok(())
    }

    /// Times rank 0's matrix product while a receive waits on another stream. The row's floor is
    /// the product alone. The two take turns at going first, since the GPU's clock drops under
    /// load.
    fn beside_a_receive(
        &self,
        gemm: Option<&Gemm>,
        bytes: usize,
        spare: i32,
        (cuda, side): (&ElasticBuffer<Cuda>, Call<'_, Cuda>),
    ) -> Result<()> {
        let BenchContext { device, buffer, arenas, .. } = *self;
        let (next, previous) = self.neighbours();
        let product = || -> Result<f64> {
            let Some(gemm) = gemm else { return Ok(0.0) };
            self.back_to_back(PRODUCTS, |_| {
                gemm.multiply(arenas.plain.inputs, arenas.expected, arenas.plain.outputs)
            })?;
            let stamps = device.stamps()?;
            Ok((stamps[1] - stamps[0]) as f64 / 1000.0 / PRODUCTS as f64)
        };
        let tensors = arenas.of(Memory::Symmetric).0.rotation(bytes, 1);
        let time = |pending: bool| -> Result<f64> {
            gemm.map_or(Ok(()), |gemm| gemm.spare_sms(if pending { spare } else { 0 }))?;
            if pending && self.rank() == 0 {
                cuda.pp_recv(&mut tensors.output(0).tensor(DType::U8), previous, side)?;
            }
            let time = product()?;
            self.sync.barrier()?;
            if pending && next == 0 {
                buffer.pp_send(&tensors.input(0).tensor(DType::U8), next)?;
            }
            buffer.synchronize().and(cuda.synchronize(side))?;
            self.sync.barrier().map(|()| time)
        };
        let sample = |index: usize| {
            let (mut times, first) = (vec![0.0; 2], index % 2);
            times[first] = time(first == 0)?;
            times[1 - first] = time(first == 1)?;
            Ok(times)
        };
        // The first product loads cuBLAS's kernel, which would wait for a pending receive.
        gemm.map_or(Ok(()), |gemm| gemm.spare_sms(spare))?;
        product()?;
        time(false)?;
        let samples = (0..=4 * self.num_samples()).map(sample).collect::<Result<Vec<_>>>()?;
        let medians = self.slowest_medians(&samples[1..])?;
        self.dump(&format!("gemm {bytes} spare {spare}"), || time(true).map(drop))?;
        let case = if spare == 0 {
            "beside pp_recv".into()
        } else {
            format!("the same, {spare} SMs spared")
        };
        self.add(Row {
            op: "gemm",
            case,
            bytes,
            time_us: medians[0],
            floor_us: medians[1],
            ..Row::default()
        });
        Ok(())
    }
}
