//! Annotations: the spans with which the application marks its own work in a trace.

use rustix_futex_sync::Mutex;
use std::fmt::{self, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tracing::field::{Field, Visit};

use crate::base::{Process, RingBuffer, now_ns, thread_id};

const CAPACITY: usize = 1 << 16;
/// Longer names and values are cut, which bounds an annotation's memory.
const MAX_TEXT_BYTES: usize = 256;

/// Text that is cut at `MAX_TEXT_BYTES`.
#[derive(Default)]
struct Clipped(String);

impl Write for Clipped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let remaining = MAX_TEXT_BYTES - self.0.len();
        let end = (0..=remaining.min(text.len())).rfind(|&end| text.is_char_boundary(end));
        self.0.push_str(&text[..end.unwrap_or(0)]);
        if text.len() > remaining { Err(fmt::Error) } else { Ok(()) }
    }
}

fn clip(text: impl fmt::Display) -> String {
    let mut clipped = Clipped::default();
    let _ = write!(clipped, "{text}");
    clipped.0
}

#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub name: String,
    pub fields: Vec<(&'static str, String)>,
}

impl Label {
    pub fn new(name: impl fmt::Display) -> Self {
        Self { name: clip(name), fields: Vec::new() }
    }
}

impl Visit for Label {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.fields.retain(|(name, _)| *name != field.name());
        self.fields.push((field.name(), clip(format_args!("{value:?}"))));
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub label: Label,
    pub thread: u64,
    pub began: u64,
    pub ended: Option<u64>,
}

/// A profiler's latest spans. They are recorded only between a `listen` and its `unlisten`.
#[derive(Debug)]
pub(crate) struct Annotations {
    pub process: Process,
    listeners: AtomicUsize,
    spans: Mutex<RingBuffer<Span>>,
}

impl Default for Annotations {
    fn default() -> Self {
        Self {
            process: Process::default(),
            listeners: AtomicUsize::new(0),
            spans: Mutex::new(RingBuffer::new(CAPACITY)),
        }
    }
}

impl Annotations {
    pub fn is_on(&self) -> bool {
        self.listeners.load(Relaxed) > 0 && self.process.is_current()
    }

    /// Adds a listener, and returns the position from which it should [`read`](Self::read).
    pub fn listen(&self) -> u64 {
        self.listeners.fetch_add(1, Relaxed);
        self.spans.lock().end()
    }

    pub fn unlisten(&self) {
        self.listeners.fetch_sub(1, Relaxed);
    }

    pub fn read(&self, position: u64) -> RingBuffer<Span> {
        self.spans.lock().since(position)
    }

    /// Begins a span, and returns the position to pass to [`close`](Self::close).
    pub fn open(&self, label: Label) -> u64 {
        let mut spans = self.spans.lock();
        spans.push(Span { label, thread: thread_id(), began: now_ns(), ended: None });
        spans.end() - 1
    }

    pub fn close(&self, position: u64) {
        let now = now_ns();
        if self.process.is_current()
            && let Some(span) = self.spans.lock().get_mut(position)
        {
            span.ended = Some(now);
        }
    }
}
