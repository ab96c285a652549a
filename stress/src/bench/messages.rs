//! The dictionary benchmark: round trips between ranks 0 and 1, on the CPU's clock.

use std::time::Instant;

use elastic_buffer::dict::{Array, Dict};
use elastic_buffer::{Backend, Call, DType, ElasticBuffer};

use super::arenas::PERIOD;
use super::context::BenchContext;
use super::table::Row;
use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::reference::data::random_bytes;

const TENSOR_BYTES: usize = 4 << 10;
const TRIPS: usize = 100;

impl BenchContext<'_> {
    pub(super) fn messages(&self) -> Result<()> {
        with_backend!(self.buffer, |buffer, call| self.dict_rows(buffer, call))
    }

    fn dict_rows<B: Backend>(&self, buffer: &ElasticBuffer<B>, call: Call<'_, B>) -> Result<()> {
        let data = random_bytes(self.profile.seed, PERIOD);
        self.arenas.load(self.device, &data, &data)?;
        for tensors in 0..=2 {
            let mut dict = Dict::new();
            dict.insert("step", 7);
            dict.insert("requests", serde_json::json!(["a", "b", {"top_p": 0.9}]));
            for index in 0..tensors {
                let tensor = self
                    .arenas
                    .plain
                    .inputs
                    .part(index * TENSOR_BYTES, TENSOR_BYTES)
                    .tensor(DType::BF16);
                dict.insert(index.to_string(), Array::device(tensor, &[1, TENSOR_BYTES / 2])?);
            }
            let samples = (0..=self.num_samples())
                .map(|_| self.round_trips(buffer, call, &dict, tensors).map(|us| vec![us]));
            // The first sample only warms up.
            let time_us = self.slowest_medians(&samples.collect::<Result<Vec<_>>>()?[1..])?[0];
            let (case, bytes) = (format!("2 values, {tensors} tensors"), tensors * TENSOR_BYTES);
            self.add(Row { op: "dict_trip", case, bytes, time_us, ..Row::default() });
        }
        Ok(())
    }

    /// Returns the microseconds per round trip. Each rank forwards what it received, so the last
    /// dictionary has made every trip.
    fn round_trips<B: Backend>(
        &self,
        buffer: &ElasticBuffer<B>,
        call: Call<'_, B>,
        first: &Dict<B>,
        tensors: usize,
    ) -> Result<f64> {
        let device = self.device;
        let (peer, mut dict) =
            (usize::from(self.rank() == 0 && self.num_ranks() > 1), first.clone());
        self.sync.barrier()?;
        let start = Instant::now();
        for _ in 0..if self.rank() < 2 { TRIPS } else { 0 } {
            if self.rank() == 0 {
                buffer.send_dict(&dict, peer, call)?;
            }
            dict = buffer.recv_dict(peer, call)?;
            if self.rank() == 1 {
                buffer.send_dict(&dict, peer, call)?;
            }
        }
        buffer.synchronize(call)?;
        let time = start.elapsed().as_secs_f64() * 1e6 / TRIPS as f64;
        for (index, array) in
            (0..tensors).filter_map(|index| Some((index, dict.array(&index.to_string())?)))
        {
            // SAFETY: the dictionary outlives `take_result`, which waits for the stream.
            let found = unsafe { Span::new(array.as_ptr().cast(), TENSOR_BYTES, false) };
            device.check(
                found,
                self.arenas.expected.part(index * TENSOR_BYTES, TENSOR_BYTES),
                0,
            )?;
        }
        if device.take_result()?.first_wrong().is_some()
            || format!("{dict:?}") != format!("{first:?}")
        {
            return Err(Error::Failed("wrong data in a dictionary".into()));
        }
        Ok(time)
    }
}
