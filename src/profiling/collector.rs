//! Switches a buffer's kernel records and launch log on, and reads them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::json;

use super::records::{describe, records_per_op};
use super::timeline::Timeline;
use crate::base::{Deadline, Error, Result, now_ns};
use crate::bootstrap::host_name;
use crate::device::Origin;
use crate::membership::{BufferControl, Id};
use crate::memory::{ChannelRole, PersistentMemory};
use crate::protocol::abi::Record;
use crate::runtime::CallHistory;

const CLOCK_SAMPLES: usize = 8;
/// A GPU that is shared or full may take this long to get to the clock's kernel.
const CLOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// A large message takes two kernels.
const LAUNCHES_PER_RECORD: usize = 2;

/// One moment on the device's clock, and what to add to get the host's.
#[derive(Clone, Copy, Default)]
struct ClockSample {
    device: u64,
    offset: u64,
}

/// One recording of one buffer. It holds only what outlives epochs, so it goes on through a
/// recovery, and may outlive the buffer.
///
/// [`start`](Self::start) begins to record, [`read`](Self::read) gives everything so far and may be
/// called again, and a drop stops the recording.
pub(crate) struct Collector {
    persistent: Arc<PersistentMemory>,
    control: Arc<BufferControl>,
    call_history: Arc<CallHistory>,
    job_id: Id,
    first_epoch: u64,
    began: u64,
    first_sample: ClockSample,
    /// The operations that each channel had completed when the recording began.
    completed: Vec<u64>,
}

impl Collector {
    pub fn start(
        persistent: &Arc<PersistentMemory>,
        control: &Arc<BufferControl>,
        call_history: &Arc<CallHistory>,
        job_id: Id,
    ) -> Result<Self> {
        let layout = persistent.layout().clone();
        let (depth, channels) = (layout.num_records(), layout.num_channels());
        if depth < 2 {
            return Err(Error::invalid(format!(
                "the buffer has no room for a trace: build it with trace({}) or more",
                128 * channels
            )));
        }
        if !call_history.log.start(LAUNCHES_PER_RECORD * depth * channels) {
            return Err(Error::invalid("the buffer is being recorded already"));
        }
        let mut collector = Self {
            persistent: persistent.clone(),
            control: control.clone(),
            call_history: call_history.clone(),
            job_id,
            first_epoch: control.installed().epoch,
            began: now_ns(),
            first_sample: ClockSample::default(),
            completed: Vec::new(),
        };
        collector.first_sample = collector.read_clock()?;
        persistent.set_tracing(true)?;
        collector.completed = layout
            .channels()
            .map(|channel| persistent.progress.channel(channel).sequence.load(Relaxed))
            .collect();
        Ok(collector)
    }

    pub fn failure(&self) -> Option<Error> {
        self.control.failure()
    }

    /// The GPU's ordinal, or `None` on the host back end.
    pub fn gpu(&self) -> Option<usize> {
        match self.persistent.device.origin() {
            Origin::Gpu { ordinal } => Some(ordinal),
            _ => None,
        }
    }

    /// Samples both clocks. The host sees the device's time a little late, so the least offset is
    /// the most accurate. The remaining error, about a microsecond on a GPU, makes kernels seem
    /// later and never earlier.
    fn read_clock(&self) -> Result<ClockSample> {
        let (device, word) = (&self.persistent.device, self.persistent.progress.clock());
        let sample = |_| {
            word.store(0, Relaxed);
            let deadline = Deadline::after(CLOCK_TIMEOUT);
            self.persistent.launch_clock(device.own_stream())?;
            loop {
                match (word.load(Relaxed), now_ns()) {
                    (0, _) if deadline.remaining().is_some() => std::hint::spin_loop(),
                    (0, _) => return Err(Error::system("read the device's clock", "no answer")),
                    (device, host) => {
                        return Ok(ClockSample { device, offset: host.wrapping_sub(device) });
                    }
                }
            }
        };
        let samples: Vec<_> = (0..CLOCK_SAMPLES).map(sample).collect::<Result<_>>()?;
        let lateness = |sample: &&ClockSample| sample.offset.wrapping_sub(samples[0].offset) as i64;
        Ok(*samples.iter().min_by_key(lateness).unwrap_or(&samples[0]))
    }

    /// A timeline without events.
    pub fn header(&self) -> Timeline {
        let (layout, description) =
            (self.persistent.layout().clone(), self.persistent.device.description());
        let (ordinal, label) = (self.gpu().unwrap_or(0), self.control.label());
        let channel_name = |channel| match layout.role(channel) {
            role @ (ChannelRole::Queue { peer, .. } | ChannelRole::Window { peer, .. }) => {
                format!("{role}{}", label.suffix(peer))
            }
            role => role.to_string(),
        };
        Timeline {
            span: self.began..self.began,
            buffer_id: self.control.id,
            job_id: self.job_id,
            process: format!("{}:{}", host_name(), std::process::id()),
            first_epoch: self.first_epoch,
            rank: self.persistent.rank,
            num_ranks: layout.sizes.num_ranks,
            backend: if self.gpu().is_some() { "cuda" } else { "host" },
            device: json!({"id": ordinal, "name": description.name, "numSms": description.num_sms, "uuid": description.uuid}),
            ordinal: ordinal as u64,
            channel_names: layout.channels().map(channel_name).collect(),
            label,
            ..Default::default()
        }
    }

    /// What has been recorded so far. If the device does not answer, its records are left out.
    pub fn read(&self) -> Timeline {
        let mut timeline = self.header();
        if let Err(error) = self.read_device(&mut timeline) {
            timeline.notes.push(format!("the device's records are missing: {error}"));
        }
        timeline.launches = self.call_history.log.snapshot();
        timeline.later_epochs = self.call_history.log.epochs();
        timeline.error = self.failure().map(|error| error.to_string());
        timeline.span.end = now_ns();
        timeline
    }

    fn read_device(&self, timeline: &mut Timeline) -> Result<()> {
        let (layout, first) = (&self.persistent.layout().clone(), self.first_sample);
        let (start, count) =
            (layout.records_offset(), layout.num_records() * layout.num_channels());
        let records: Vec<Record> = self.persistent.read(
            self.persistent.at(start)..self.persistent.at(start + count * size_of::<Record>()),
        )?;
        let last = self.read_clock()?;
        // The two clocks drift apart by some microseconds a second.
        let drift = last.offset.wrapping_sub(first.offset) as i64 as f64;
        let rate = drift / last.device.saturating_sub(first.device).max(1) as f64;
        let time = |device: u64| {
            let correction = (rate * (device - first.device) as f64) as i64;
            device.wrapping_add(first.offset).wrapping_add_signed(correction)
        };
        let rings = records
            .chunks(layout.num_records())
            .zip(layout.channels().map(|channel| layout.role(channel)));
        for (channel, (ring, role)) in rings.enumerate() {
            let ours = || ring.iter().filter(|record| record.began >= first.device);
            let job = (timeline.rank, timeline.num_ranks);
            timeline
                .ops
                .extend(ours().filter_map(|record| describe(role, channel, record, job, time)));
            if ours().count() == ring.len() {
                let oldest =
                    ours().map(|record| record.number.saturating_sub(1)).min().unwrap_or(0);
                timeline.dropped_ops +=
                    oldest.saturating_sub(self.completed[channel] * records_per_op(role));
            }
        }
        Ok(())
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        let _ = self.persistent.set_tracing(false);
        self.call_history.log.stop();
    }
}
