//! Step 7: the grid of step 6 loses rank 3, and a new process takes over its rank slots.
//!
//! It handles one death at a time: an error during the repair ends the program.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use elastic_buffer::{
    Change, Channel, ElasticBuffer, Grid, Group, Host, HostStream, Pipeline, ReduceOp, Result,
    UniqueId,
};

use crate::Outcome;

const ROUNDS: u64 = 4;

/// A rank's three buffers.
struct Buffers {
    /// Has all ranks, so that all learn of any death and agree on the round to repeat.
    job: ElasticBuffer<Host>,
    /// The tensor-parallel group's.
    tp: ElasticBuffer<Host>,
    /// The pipeline's. A rank's number in it is its stage.
    pp: ElasticBuffer<Host>,
}

/// Where a newcomer waits to be admitted to `job`, `tp` and `pp`.
type Ids = [UniqueId; 3];

/// The program of the four ranks that the launcher starts.
pub fn run(group: &Group) -> Outcome {
    let grid = group.grid(Grid::new().tensor(2).pipeline(2))?;
    let slots = Pipeline::new(1024, 4);
    let buffers = Buffers {
        job: ElasticBuffer::builder(group).build(Host::new())?,
        tp: ElasticBuffer::builder(&grid.tensor).collectives(1 << 20).build(Host::new())?,
        pp: ElasticBuffer::builder(&grid.pipeline).pipeline(slots).build(Host::new())?,
    };
    // A group is of no use once one of its ranks has died, so all take rank 0's ids beforehand.
    let shared_id = || UniqueId::from_bytes(&group.all_gather(&UniqueId::new()?.to_bytes())?[0]);
    let ids = [shared_id()?, shared_id()?, shared_id()?];
    buffers.run_rounds(&ids, group.rank() == 3)
}

/// The program of the process that replaces the job's `rank`. It reads the ids from stdin.
pub fn run_as_newcomer(rank: usize) -> Outcome {
    let read_id = || -> Outcome<UniqueId> {
        let mut bytes = [0; 128];
        std::io::stdin().read_exact(&mut bytes)?;
        Ok(UniqueId::from_bytes(&bytes)?)
    };
    let ids = [read_id()?, read_id()?, read_id()?];
    let buffers = Buffers {
        job: ElasticBuffer::newcomer(rank, &ids[0]).build(Host::new())?,
        tp: ElasticBuffer::newcomer(rank % 2, &ids[1]).build(Host::new())?,
        pp: ElasticBuffer::newcomer(rank / 2, &ids[2]).build(Host::new())?,
    };
    println!("a newcomer is rank {rank}");
    buffers.run_rounds(&ids, false)
}

/// Does a cluster manager's work. The ids are secrets, so they are not given as arguments.
fn start_newcomer(rank: usize, ids: &Ids) -> Outcome<Child> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["7", "replace", &rank.to_string()])
        .stdin(Stdio::piped())
        .spawn()?;
    let mut stdin = child.stdin.take().ok_or("the newcomer has no stdin")?;
    ids.iter().try_for_each(|id| stdin.write_all(&id.to_bytes()))?;
    Ok(child)
}

impl Buffers {
    /// Runs the rounds that the job has not completed. A barrier on `job` ends each.
    fn run_rounds(&self, ids: &Ids, is_victim: bool) -> Outcome {
        let stream = HostStream::new();
        let mut newcomer = None;
        while let round @ ..ROUNDS = self.job.completed(Channel::Collectives)? {
            let outcome = self.forward(round as f32, &stream);
            if is_victim && round == 2 {
                std::process::exit(0); // drops nothing, so to the others it is a kill
            }
            match outcome.and_then(|x| self.job.barrier_blocking(&stream).map(|()| x)) {
                Ok(x) if self.job.rank() == 2 => println!("round {round}: the output is {x}"),
                Ok(_) => {}
                Err(_) => newcomer = self.repair(ids)?,
            }
        }
        assert!(self.job.epoch() > 0 && self.job.ranks().len() == 4);
        if let Some(mut newcomer) = newcomer {
            assert!(newcomer.wait()?.success());
        }
        Ok(())
    }

    /// The forward pass of step 6. Returns this stage's output.
    fn forward(&self, input: f32, stream: &HostStream) -> Result<f32> {
        let Self { job, tp, pp } = self;
        // A recovery keeps every message that was sent, even one of a round that is then repeated.
        // So each message has the job's epoch in front, and the receiver skips older ones.
        let epoch = job.epoch() as f32;
        let mut x = [input];
        if pp.rank() == 1 {
            let mut message = [-1f32; 2];
            while message[0] != epoch {
                pp.pp_recv(&mut message, 0, stream)?;
                pp.synchronize(stream)?;
            }
            x = [message[1]];
        }
        x[0] *= (tp.rank() + 1) as f32;
        tp.all_reduce_in_place(&mut x, ReduceOp::Sum, stream)?;
        tp.synchronize(stream)?;
        if pp.rank() == 0 {
            pp.pp_send(&[epoch, x[0]], 1, stream)?;
            pp.synchronize(stream)?;
        }
        assert_eq!(x, [input * [3.0, 9.0][pp.rank()]]);
        Ok(x[0])
    }

    /// Recovers each buffer, and admits the newcomer to those that have lost a rank. Returns the
    /// newcomer's process on the rank that started it.
    fn repair(&self, ids: &Ids) -> Outcome<Option<Child>> {
        let Self { job, tp, pp } = self;
        // A neighbour may be waiting for this rank in a buffer that has lost nobody.
        tp.abort();
        pp.abort();
        let epochs = [job.recover()?, tp.recover()?, pp.recover()?];

        let mut newcomer = None;
        if let Some(&lost) = epochs[0].lost.first().filter(|_| job.rank() == epochs[0].active[0]) {
            println!("rank {lost} is lost: starting a newcomer");
            newcomer = Some(start_newcomer(lost, ids)?);
        }
        for ((buffer, epoch), id) in [job, tp, pp].into_iter().zip(epochs).zip(ids) {
            if let [lost] = epoch.lost[..] {
                buffer.change(&Change::new().admit(lost, id))?;
            }
        }
        Ok(newcomer)
    }
}
