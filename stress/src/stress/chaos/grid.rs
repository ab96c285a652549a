//! One process of the `chaos` suite on a grid, which is by turns a rank and a spare.

use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::{GridGroups, Group, Profiler, Recovered, Spare};

use super::grid_loop::GridLoop;
use super::queues::Queues;
use super::rank_loop::Exit;
use super::shared_log::{RankStatus, SharedLog};
use super::state::CopiedState;
use super::traffic::{self, Checker, Scratch, Traffic};
use super::watch::watching;
use crate::harness::buffer::{Buffer, BufferConfig};
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Failure, Result};
use crate::harness::profile::Profile;
use crate::stress::grid::{Axis, GridShape};
use crate::stress::inject::{Inject, now};
use crate::stress::options::Stress;
use crate::stress::report::{FinalReport, Report};
use crate::stress::scope::build_on_grid;
use crate::stress::session::Reporter;

/// A process, with the memory that it keeps from one place in the grid to the next.
pub(crate) struct GridChaos<'a> {
    stress: &'a Stress,
    profile: &'a Profile,
    device: &'a dyn TestDevice,
    scratch: Scratch,
    /// The memory for each axis's `CopiedState`.
    states: [Span; 2],
}

/// How a process came by its place.
enum Start {
    Initial(Box<SharedLog>),
    Spare(Recovered),
}

impl<'a> GridChaos<'a> {
    pub fn new(
        stress: &'a Stress,
        profile: &'a Profile,
        device: &'a dyn TestDevice,
        shape: GridShape,
    ) -> Result<Self> {
        profile.check_for_moe()?;
        let scratch = Scratch::new(device, profile, shape.tensor)?;
        let state = || device.alloc(traffic::tensor_bytes(profile));
        Ok(Self { stress, profile, device, scratch, states: [state()?, state()?] })
    }

    /// Runs the suite on an initial rank. `report` has the results of the other suites. Returns
    /// `None` if the job goes on without this process.
    pub fn run_initial(
        &self,
        reporter: &Reporter<'_>,
        grid: &GridGroups,
        mut report: Report,
    ) -> Result<Option<FinalReport>> {
        let config = |axis: Axis| {
            let all = traffic::buffer_config(self.profile, axis.group(grid).num_ranks());
            Ok(match axis {
                Axis::Tensor => all,
                Axis::Pipeline => BufferConfig { moe: None, heap_bytes: 0, ..all },
            })
        };
        let (buffers, topology) = build_on_grid(self.device, reporter, grid, &config)?;
        (report.transports, report.rounds, report.ranks) = (topology.transports(), 0, topology);
        if reporter.group.rank() == 0 && !self.stress.has_spares {
            esay!(
                "no rank will be killed, since only `ebuf stress chaos --grid TxP` starts spares"
            );
        }
        let began = now().saturating_sub(Duration::from_secs_f64(report.seconds));
        let log = SharedLog { version: 1, began, report, injected: None };
        self.run_place(reporter.group, grid, &buffers, Start::Initial(log.into()))
    }

    /// Stands by, and runs the suite in each place that the job gives. Returns `None` after a signal.
    pub fn run_spare(&self, spare: &Spare) -> Result<Option<FinalReport>> {
        let stress = self.stress;
        loop {
            let cancel = || {
                if stress.is_interrupted() {
                    spare.cancel();
                }
            };
            let mut place = match watching(cancel, || self.device.backend().join(spare)) {
                Err(_) if stress.is_interrupted() => return Ok(None),
                place => place?,
            };
            let [tensor, pipeline] =
                Axis::ALL.map(|axis| Buffer::of_place(self.device, &mut place, axis.name()));
            let grid =
                place.take_grid().ok_or_else(|| Error::Failed("a spare got no grid".into()))?;
            let (buffers, start) = ([tensor?, pipeline?], Start::Spare(place.recovered.clone()));
            if let Some(last) = self.run_place(&place.group, &grid, &buffers, start)? {
                return Ok(Some(last));
            }
        }
    }

    /// Runs a `GridLoop`. Returns `None` if this process loses its place.
    fn run_place(
        &self,
        group: &Group,
        grid: &GridGroups,
        buffers: &[Buffer<'_>; 2],
        start: Start,
    ) -> Result<Option<FinalReport>> {
        let Self { stress, profile, device, scratch, .. } = *self;
        let (profiler, job, noticed) = (Profiler::new(), group.job(), Mutex::new(None));
        let record = |axis: Axis| stress.record(&profiler, &buffers[axis as usize], Some(axis));
        let _recordings = [record(Axis::Tensor)?, record(Axis::Pipeline)?];
        let is_spare = matches!(start, Start::Spare(_));
        let state = |axis: Axis| {
            let (index, number) = (axis as usize, axis.across(grid).rank());
            CopiedState::new(device, &buffers[index], self.states[index], (axis, number), is_spare)
        };
        let to_corrupt = (stress.inject == Some(Inject::Corrupt)).into();
        let mut grid_loop = GridLoop {
            stress,
            profile,
            group,
            buffers,
            traffic: Traffic::new(device, &buffers[0], scratch, profile, is_spare)?,
            queues: Queues::new(device, &buffers[1], scratch.messages),
            states: [state(Axis::Tensor)?, state(Axis::Pipeline)?],
            checker: Checker { stats: Default::default(), to_corrupt },
            status: RankStatus::default(),
            steps: 0,
            is_after_recovery: false,
            noticed: &noticed,
            timers: Vec::new(),
            armed_until: Duration::ZERO,
            last_success: now(),
        };
        match start {
            Start::Initial(log) => grid_loop.status.log = *log,
            Start::Spare(recovered) => grid_loop.resume(&recovered, None),
        }
        let poll = || {
            if stress.is_interrupted() {
                job.abort();
            }
            if let Ok(mut noticed) = noticed.lock()
                && job.status().is_err()
            {
                noticed.get_or_insert_with(now);
            }
        };
        let end = watching(poll, || grid_loop.run());
        // The graphs and the symmetric tensors must outlive the work that is queued.
        buffers.iter().for_each(|buffer| drop(buffer.synchronize()));
        let mut report = grid_loop.status.log.report;
        let prints = match end {
            Ok(Exit::Removed) => return Ok(None),
            Ok(Exit::Finished) => group.rank() == 0,
            // The ranks could not exchange their results, so each prints its own.
            Err(error) => {
                report.add(vec![grid_loop.checker.stats]);
                report.fail(Failure::new(&error, group.rank()));
                true
            }
        };
        Ok(Some(FinalReport { report, prints }))
    }
}
