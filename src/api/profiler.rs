//! `Profiler`, and the thread that writes a recording's trace.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use tracing::{Subscriber, span};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::buffer::ElasticBuffer;
use crate::base::{Error, ErrorContext, ErrorKind, ProcessLocal, Result, thread_id};
use crate::device::Backend;
use crate::profiling::{Annotations, Collector, Cupti, Label, Timeline};

/// How often a recording checks whether its buffer has failed.
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// Records buffers as traces for Perfetto, in the format of PyTorch's profiler.
///
/// ```
/// # use elastic_buffer::*;
/// # let group = Rendezvous::unique_id(0, 1, &UniqueId::new()?).join()?;
/// # let buffer = ElasticBuffer::builder(&group).build(Host::new())?;
/// # let stream = HostStream::new();
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("rank0.json");
/// let profiler = Profiler::new();
/// let recording = profiler.record(&buffer, path)?;
/// {
///     let _step = profiler.annotate("step 1");
///     buffer.barrier_blocking(&stream)?;
/// }
/// recording.finish()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It is also a [`Layer`]: give a clone to a `tracing` subscriber, and its spans become
/// annotations.
#[derive(Clone, Debug)]
#[must_use]
pub struct Profiler {
    annotations: Arc<Annotations>,
    cupti: bool,
    hta_names: bool,
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl Profiler {
    /// A profiler that is not recording yet.
    pub fn new() -> Self {
        Self { annotations: Arc::default(), cupti: true, hta_names: false }
    }

    /// Whether to show the process's other kernels, if libcupti can be opened; by default, yes.
    /// CUPTI slows every launch, and serves only one profiler at a time.
    pub fn cupti(self, cupti: bool) -> Self {
        Self { cupti, ..self }
    }

    /// Names kernels and launches so that HolisticTraceAnalysis counts them as communication.
    pub fn hta_names(self, hta_names: bool) -> Self {
        Self { hta_names, ..self }
    }

    /// Starts to record a buffer, including the replays of graphs that were captured earlier. It
    /// involves no other rank. An empty trace is written to `path` at once, so a bad path fails
    /// this call.
    ///
    /// Each buffer needs a recording and a file of its own. `ebuf trace merge` makes one timeline
    /// of the files of all of a job's buffers.
    pub fn record<B: Backend>(
        &self,
        buffer: &ElasticBuffer<B>,
        path: impl Into<PathBuf>,
    ) -> Result<Recording> {
        let start = || {
            self.annotations.process.check()?;
            let comm = buffer.open_comm()?;
            let collector = Collector::start(
                &comm.persistent,
                comm.control(),
                &comm.call_history,
                comm.job_id,
            )?;
            let cupti = collector.gpu().filter(|_| self.cupti).map(Cupti::start);
            let first_annotation = self.annotations.listen();
            let recorder = Recorder {
                profiler: self.clone(),
                collector,
                cupti,
                first_annotation,
                path: path.into(),
            };
            let notes = vec!["all events are missing: the recording did not finish".into()];
            recorder.save(Timeline { notes, ..recorder.collector.header() })?;
            let (stop, stopped) = mpsc::channel();
            let thread = std::thread::Builder::new()
                .name("ebuf-trace".into())
                .spawn(move || recorder.run(&stopped));
            Ok(Recording {
                rank: buffer.rank(),
                running: Some(ProcessLocal::new((
                    stop,
                    thread.context("start the profiler's thread")?,
                ))),
            })
        };
        buffer.report(start())
    }

    /// Marks a span of time on this thread, which ends when the result is dropped. While nothing is
    /// being recorded, it does not even format the name.
    pub fn annotate(&self, name: impl fmt::Display) -> Annotation {
        let open = || (self.annotations.clone(), self.annotations.open(Label::new(name)));
        Annotation(self.annotations.is_on().then(open))
    }
}

/// A span of time that [`Profiler::annotate`] marks.
#[derive(Debug)]
#[must_use = "the annotation ends when this is dropped"]
pub struct Annotation(Option<(Arc<Annotations>, u64)>);

impl Drop for Annotation {
    fn drop(&mut self) {
        self.0.iter().for_each(|(annotations, index)| annotations.close(*index));
    }
}

/// A trace that is being recorded. Its file is written by [`finish`](Self::finish), on a drop, and
/// as soon as the buffer fails. It keeps the buffer's memory mapped.
#[derive(Debug)]
#[must_use = "the recording ends when this is dropped"]
pub struct Recording {
    rank: usize,
    running: Option<ProcessLocal<RecorderThread>>,
}

/// Dropping the sender stops the thread.
type RecorderThread = (mpsc::Sender<()>, JoinHandle<Result<()>>);

impl Recording {
    /// Stops, and writes the trace. It does not wait for queued calls, so synchronize first.
    pub fn finish(mut self) -> Result<()> {
        self.stop()
    }

    fn stop(&mut self) -> Result<()> {
        let Some(running) = self.running.take() else {
            return Ok(());
        };
        let (stop, thread) = running.into_inner().map_err(|error| error.on(self.rank))?;
        drop(stop);
        let outcome =
            thread.join().unwrap_or_else(|_| Err(Error::system("write a trace", "a panic")));
        outcome.map_err(|error| error.on(self.rank))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Err(error) = self.stop()
            && *error.kind() != ErrorKind::Forked
        {
            tracing::warn!(%error, "a trace is lost");
        }
    }
}

/// What the recording's thread owns.
struct Recorder {
    profiler: Profiler,
    collector: Collector,
    cupti: Option<Result<Cupti, String>>,
    first_annotation: u64,
    path: PathBuf,
}

impl Recorder {
    fn run(self, stopped: &mpsc::Receiver<()>) -> Result<()> {
        // Save as soon as the buffer fails, since the launcher may kill this process before the
        // caller can finish the recording.
        let mut saved_for = None;
        while stopped.recv_timeout(POLL_PERIOD) == Err(RecvTimeoutError::Timeout) {
            let failure = self.collector.failure();
            if failure.is_some() && failure != saved_for {
                let _ = self.save(self.read());
            }
            saved_for = failure;
        }
        self.save(self.read())
    }

    fn read(&self) -> Timeline {
        let mut timeline = self.collector.read();
        timeline.annotations = self.profiler.annotations.read(self.first_annotation);
        timeline.hta_names = self.profiler.hta_names;
        match &self.cupti {
            Some(Ok(cupti)) => timeline.foreign = cupti.read(),
            Some(Err(reason)) => {
                timeline.notes.push(format!("other kernels are not shown: {reason}"))
            }
            None => {}
        }
        timeline
    }

    fn save(&self, timeline: Timeline) -> Result<()> {
        timeline.write(&self.path).context(&format!("write {}", self.path.display()))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.profiler.annotations.unlisten();
    }
}

/// The annotations that a `tracing` span has open, each as its profiler's address, its thread and
/// its index.
#[derive(Default)]
struct Entered(Vec<(usize, u64, u64)>);

impl Profiler {
    fn key(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.annotations).addr(), thread_id())
    }
}

/// A span has its fields in the trace if it was made during a recording.
impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Profiler {
    fn on_new_span(
        &self,
        attributes: &span::Attributes<'_>,
        id: &span::Id,
        context: Context<'_, S>,
    ) {
        if let Some(span) = self.annotations.is_on().then(|| context.span(id)).flatten() {
            let mut label = Label::new(span.name());
            attributes.record(&mut label);
            span.extensions_mut().replace(label);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(label) = span.extensions_mut().get_mut::<Label>()
        {
            values.record(label);
        }
    }

    fn on_enter(&self, id: &span::Id, context: Context<'_, S>) {
        if let Some(span) = self.annotations.is_on().then(|| context.span(id)).flatten() {
            let (mut extensions, (profiler, thread)) = (span.extensions_mut(), self.key());
            let label = extensions
                .get_mut::<Label>()
                .map_or_else(|| Label::new(span.name()), |label| label.clone());
            let mut entered = extensions.remove::<Entered>().unwrap_or_default();
            entered.0.push((profiler, thread, self.annotations.open(label)));
            extensions.insert(entered);
        }
    }

    fn on_exit(&self, id: &span::Id, context: Context<'_, S>) {
        if let Some(span) = self.annotations.is_on().then(|| context.span(id)).flatten()
            && let Some(Entered(open)) = span.extensions_mut().get_mut()
            && let Some(last) = open.iter().rposition(|entry| (entry.0, entry.1) == self.key())
        {
            self.annotations.close(open.remove(last).2);
        }
    }
}
