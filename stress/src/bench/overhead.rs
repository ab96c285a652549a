//! The overhead benchmark: the CPU time of a call, and the SMs that a pending receive takes from
//! compute.

use std::time::Instant;

use elastic_buffer::{Call, Cuda, DType, ElasticBuffer, ReduceOp};

use super::arenas::Memory;
use super::context::BenchContext;
use super::product::Product;
use super::table::Row;
use crate::harness::buffer::Buffer;
use crate::harness::error::Result;
use crate::reference::reduce::Values;

const SMALL_BYTES: usize = 4 << 10;
/// A message size at which a receive leaves the copy to a second kernel.
pub(super) const MAX_BYTES: usize = 1 << 20;
const CALLS: usize = 200;
const PRODUCTS: usize = 4;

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

        let Some(product) = self.open_product(streams[0])? else { return Ok(()) };
        [SMALL_BYTES, MAX_BYTES]
            .into_iter()
            .try_for_each(|bytes| self.beside_a_receive(&product, bytes, (buffer, side)))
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
    /// the product alone.
    fn beside_a_receive(
        &self,
        product: &Product,
        bytes: usize,
        (cuda, side): (&ElasticBuffer<Cuda>, Call<'_, Cuda>),
    ) -> Result<()> {
        let (buffer, (next, previous)) = (self.buffer, self.neighbours());
        let tensors = self.arenas.of(Memory::Symmetric).0.rotation(bytes, 1);
        let time = |pending: bool| -> Result<f64> {
            if pending && self.rank() == 0 {
                cuda.pp_recv(&mut tensors.output(0).tensor(DType::U8), previous, side)?;
            }
            self.time_products(product, 1)?; // raises the GPU's clock
            let time = self.time_products(product, PRODUCTS)?;
            self.sync.barrier()?;
            if pending && next == 0 {
                buffer.pp_send(&tensors.input(0).tensor(DType::U8), next)?;
            }
            buffer.synchronize().and(cuda.synchronize(side))?;
            self.sync.barrier().map(|()| time)
        };
        let [time_us, floor_us] = self.compare_products(time)?;
        self.dump(&format!("gemm {bytes}"), || time(true).map(drop))?;
        let case = "beside pp_recv".into();
        self.add(Row { op: "gemm", case, bytes, time_us, floor_us, ..Row::default() });
        Ok(())
    }
}
