//! Step 7: the grid of step 6 loses rank 3, and a spare takes its place.

use std::time::Duration;

use elastic_buffer::{
    ElasticBuffer, ErrorKind, Grid, Group, Host, HostStream, Job, Pipeline, Recovery, ReduceOp,
    Result, Spare,
};

use crate::Outcome;

const ROUNDS: u64 = 4;

struct Rank {
    job: Job,
    /// The tensor-parallel group's buffer.
    tp: ElasticBuffer<Host>,
    /// The pipeline's buffer. A rank's number in it is its stage.
    pp: ElasticBuffer<Host>,
    /// Stands for the model, which every rank has and a spare must get.
    weights: [f32; 2],
}

/// The program of the four ranks that the job begins with.
pub fn run(group: &Group) -> Outcome {
    let grid = group.grid(Grid::new().tensor(2).pipeline(2))?;
    let tp = ElasticBuffer::builder(&grid.tensor).collectives(1 << 20).build(Host::new())?;
    let slots = Pipeline::new(1024, 4);
    let pp = ElasticBuffer::builder(&grid.pipeline).pipeline(slots).build(Host::new())?;
    Rank { job: group.job(), tp, pp, weights: [1.0, 2.0] }.run_rounds(0, group.rank() == 3)
}

/// The program of a process that is started as a spare.
pub fn run_as_spare(spare: &Spare) -> Outcome {
    let mut place = spare.join(Host::new())?;
    println!("a spare is rank {}", place.group.rank());
    let (tp, pp) = (place.take_buffer("tensor")?, place.take_buffer("pipeline")?);
    let round = place.recovered.steps.unwrap_or(0);
    Rank { job: place.group.job(), tp, pp, weights: [0.0; 2] }.run_rounds(round, false)
}

impl Rank {
    fn run_rounds(&mut self, mut round: u64, is_victim: bool) -> Outcome {
        let (stream, mut has_recovered) = (HostStream::new(), self.tp.epoch() > 0);
        while round < ROUNDS {
            if is_victim && round == 2 {
                std::process::exit(1); // drops nothing, so to the others it is a kill
            }
            match self.run_round(round, std::mem::take(&mut has_recovered), &stream) {
                Ok(()) => round += 1,
                // Both ranks of a stage are spares, and no recovery would bring the weights back.
                Err(error) if *error.kind() == ErrorKind::NoState => return Err(error.into()),
                Err(_) => {
                    let recovery = Recovery::new()
                        .wait_for_spares(Duration::from_secs(30))
                        .discard_messages()
                        .completed_steps(round);
                    let recovered = self.job.recover(&recovery)?;
                    if !recovered.vacant.is_empty() {
                        return Err("no spare came: start this step with --respawn".into());
                    }
                    (round, has_recovered) = (recovered.steps.unwrap_or(0), true);
                }
            }
        }
        assert!(self.tp.epoch() > 0 && self.job.status().is_ok());
        Ok(())
    }

    /// The forward pass of step 6, on the round's number.
    fn run_round(&mut self, round: u64, has_recovered: bool, stream: &HostStream) -> Result<()> {
        let Self { job, tp, pp, weights } = self;
        if has_recovered {
            tp.copy_state(stream, |state| state.tensor(weights))?;
        }
        let mut x = [round as f32];
        if pp.rank() == 1 {
            pp.pp_recv(&mut x, 0, stream)?;
        }
        x[0] *= weights[tp.rank()];
        tp.all_reduce_in_place(&mut x, ReduceOp::Sum, stream)?;
        if pp.rank() == 0 {
            pp.pp_send(&x, 1, stream)?;
        }
        // The first stage must not finish, and leave, while the second may yet need a round again.
        pp.barrier_blocking(stream)?;
        assert_eq!(x, [round as f32 * [3.0, 9.0][pp.rank()]]);
        if job.rank() == 2 {
            println!("round {round}: the output is {}", x[0]);
        }
        Ok(())
    }
}
