//! A training step on the 1F1B schedule, with a pipeline stage on each rank.
//!
//! Stage `s` multiplies by the weight `s + 2`, and the loss is the sum of the last stage's outputs.
//! Each stage checks its weight's gradient against the closed form.

mod common;

use std::collections::VecDeque;

use common::{Outcome, launch, read};
use elastic_buffer::{Backend, Call, ElasticBuffer, Group, Pipeline, Result, Symmetric};

const MICRO_BATCHES: usize = 8;
const HIDDEN: usize = 1024;

fn weight_of(stage: usize) -> f64 {
    (stage + 2) as f64
}

fn micro_batch(number: usize) -> Vec<f64> {
    (0..HIDDEN).map(|index| ((number + index) % 7) as f64).collect()
}

struct Stage<'a, B> {
    buffer: &'a ElasticBuffer<B>,
    call: Call<'a, B>,
    /// Messages in both directions pass through this tensor.
    tensor: Symmetric<f64, B>,
    /// The inputs whose backward pass is still to come.
    saved: VecDeque<Vec<f64>>,
    gradient: f64,
}

impl<B: Backend> Stage<'_, B> {
    fn previous(&self) -> Option<usize> {
        self.buffer.rank().checked_sub(1)
    }

    fn next(&self) -> Option<usize> {
        Some(self.buffer.rank() + 1).filter(|&next| next < self.buffer.num_ranks())
    }

    fn recv(&mut self, from: usize) -> Result<Vec<f64>> {
        self.buffer.pp_recv(&mut self.tensor, from, self.call)?;
        read(self.buffer, &self.tensor, self.call)
    }

    /// Sends `values` times the weight, as both the forward and the backward pass do.
    fn scale_and_send(&mut self, values: &[f64], to: Option<usize>) -> Result<()> {
        let Some(to) = to else { return Ok(()) };
        let weight = weight_of(self.buffer.rank());
        let scaled = Vec::from_iter(values.iter().map(|value| value * weight));
        self.buffer.copy_from_host(&scaled, &mut self.tensor, self.call)?;
        self.buffer.pp_send(&self.tensor, to, self.call)
    }

    fn forward(&mut self, number: usize) -> Result<()> {
        let x = self.previous().map_or_else(|| Ok(micro_batch(number)), |from| self.recv(from))?;
        self.scale_and_send(&x, self.next())?;
        self.saved.push_back(x);
        Ok(())
    }

    fn backward(&mut self) -> Result<()> {
        let dy = self.next().map_or_else(|| Ok(vec![1.0; HIDDEN]), |from| self.recv(from))?;
        let x = self.saved.pop_front().expect("its forward pass came first");
        self.gradient += x.iter().zip(&dy).map(|(x, dy)| x * dy).sum::<f64>();
        self.scale_and_send(&dy, self.previous())
    }
}

fn run<B: Backend>(group: &Group, backend: B, call: Call<'_, B>) -> Outcome {
    let (rank, stages) = (group.rank(), group.num_ranks());
    // No stage gets more messages ahead of its neighbour than there are slots, so no send waits.
    let pipeline = Pipeline::new(HIDDEN * size_of::<f64>(), stages.min(MICRO_BATCHES));
    let buffer = ElasticBuffer::builder(group).pipeline(pipeline).heap(1 << 20).build(backend)?;
    let tensor = buffer.alloc(HIDDEN)?;
    let mut stage = Stage { buffer: &buffer, call, tensor, saved: VecDeque::new(), gradient: 0.0 };

    // The pipeline fills, then each forward pass has a backward pass after it, and then it drains.
    let warm_up = (stages - 1 - rank).min(MICRO_BATCHES);
    for number in 0..MICRO_BATCHES {
        stage.forward(number)?;
        if number >= warm_up {
            stage.backward()?;
        }
    }
    (0..warm_up).try_for_each(|_| stage.backward())?;
    buffer.synchronize(call)?;

    let others: f64 = (0..stages).filter(|&other| other != rank).map(weight_of).product();
    let expected = others * (0..MICRO_BATCHES).flat_map(micro_batch).sum::<f64>();
    assert!((stage.gradient / expected - 1.0).abs() < 1e-9, "{} for {expected}", stage.gradient);
    println!("stage {rank}: the gradient is {expected}, as it should be");
    Ok(())
}

fn main() -> std::process::ExitCode {
    launch(run, run)
}
