//! The buffers on which a rank runs the suites: one for the whole job, or one for each axis.

use elastic_buffer::{GridGroups, Group};

use super::grid::Axis;
use super::report::Stats;
use super::session::Reporter;
use super::suites;
use crate::harness::buffer::{Buffer, BufferConfig};
use crate::harness::device::TestDevice;
use crate::harness::error::Result;
use crate::harness::host_sync::gather;
use crate::harness::job::JobOptions;
use crate::harness::profile::Profile;
use crate::harness::topology::Topology;

/// A buffer, with its group and its routes.
pub(super) struct Scope<'a> {
    pub axis: Option<Axis>,
    pub group: &'a Group,
    pub buffer: Buffer<'a>,
    pub topology: Topology,
    /// Every group of the axis has only mapped routes.
    pub all_mapped: bool,
}

impl<'a> Scope<'a> {
    /// Builds this rank's buffers, and gives them with the whole job's topology. This is collective.
    pub fn build_all(
        device: &'a dyn TestDevice,
        profile: &Profile,
        reporter: &Reporter<'a>,
        grid: Option<&'a GridGroups>,
    ) -> Result<(Vec<Self>, Topology)> {
        let Reporter { stress, group, .. } = *reporter;
        let config_of = |axis: Option<Axis>, group: &Group| {
            let suites = Vec::from_iter(stress.plain_suites().filter(|suite| suite.runs_on(axis)));
            suites::buffer_config(&suites, profile, group.num_ranks())
        };
        let Some(grid) = grid else {
            let buffer = Buffer::new(device, &stress.job, group, config_of(None, group)?)?;
            let topology = Topology::of(group, &buffer, &stress.job)?;
            let all_mapped = topology.is_all_mapped();
            let scope = Self { axis: None, group, buffer, topology: topology.clone(), all_mapped };
            return Ok((vec![scope], topology));
        };
        let config = |axis: Axis| config_of(Some(axis), axis.group(grid));
        let (buffers, whole) = build_on_grid(device, reporter, grid, &config)?;
        let scope = |(axis, buffer): (Axis, Buffer<'a>)| {
            let topology = Topology::gather(axis.group(grid), &buffer, &stress.job)?;
            Ok(Self {
                axis: Some(axis),
                group: axis.group(grid),
                buffer,
                all_mapped: !gather(group, &topology.is_all_mapped())?.contains(&false),
                topology,
            })
        };
        Ok((Axis::ALL.into_iter().zip(buffers).map(scope).collect::<Result<_>>()?, whole))
    }
}

/// Builds a buffer for each axis, and gives them with the whole job's topology. This is collective.
pub(super) fn build_on_grid<'a>(
    device: &'a dyn TestDevice,
    reporter: &Reporter<'_>,
    grid: &GridGroups,
    config: &dyn Fn(Axis) -> Result<BufferConfig>,
) -> Result<([Buffer<'a>; 2], Topology)> {
    let Reporter { stress, group, .. } = *reporter;
    // Only a buffer of the whole job knows all routes, and how many ranks share each GPU's SMs.
    let empty = BufferConfig { trace_bytes: Some(0), ..Default::default() };
    let whole = Buffer::new(device, &stress.job, group, empty)?;
    let topology = Topology::of(group, &whole, &stress.job)?;
    let job = JobOptions { num_sms: Some(whole.num_sms()), ..stress.job.clone() };
    drop(whole);
    reporter.sync(Stats::default())?;

    // Among threads on one GPU, one group's set-up would wait for another's kernels.
    let in_turns = |axis: Axis| -> Result<Buffer<'a>> {
        let (ours, count) = (axis.across(grid).rank(), axis.across(grid).num_ranks());
        let pass =
            |turns: usize| (0..turns).try_for_each(|_| reporter.sync(Stats::default()).map(drop));
        pass(ours)?;
        let buffer = Buffer::new(device, &job, axis.group(grid), config(axis)?)?;
        pass(count - ours).map(|()| buffer)
    };
    Ok(([in_turns(Axis::Tensor)?, in_turns(Axis::Pipeline)?], topology))
}
