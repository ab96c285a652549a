//! A test hook: graphs on the host, so that replays of old arguments are tested without a GPU.

use std::cell::RefCell;
use std::fmt;

type Launch = Box<dyn Fn() + Send + Sync>;

thread_local! {
    static CAPTURED: RefCell<Option<Vec<Launch>>> = const { RefCell::new(None) };
}

/// The kernels that some calls on one thread would have run.
pub struct HostGraph(Vec<Launch>);

impl HostGraph {
    /// Records the kernels that `body` launches, and runs none.
    pub fn capture(body: impl FnOnce()) -> Self {
        CAPTURED.set(Some(Vec::new()));
        body();
        Self(CAPTURED.take().unwrap_or_default())
    }

    /// Runs the kernels, under the contract of [`allow_capture`](crate::Builder::allow_capture).
    pub fn launch(&self) {
        self.0.iter().for_each(|launch| launch());
    }

    pub(super) fn is_capturing() -> bool {
        CAPTURED.with_borrow(Option::is_some)
    }

    /// Adds a launch to the capture. `run` gets an aligned copy of `args`.
    pub(super) fn record(args: &[u8], run: impl Fn(*const u8) + Send + Sync + 'static) {
        let words: Vec<_> =
            args.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
        let launch = Box::new(move || run(words.as_ptr().cast()));
        CAPTURED.with_borrow_mut(|captured| captured.get_or_insert_default().push(launch));
    }
}

impl fmt::Debug for HostGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostGraph").field(&self.0.len()).finish()
    }
}
