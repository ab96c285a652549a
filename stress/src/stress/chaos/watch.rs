//! A thread that polls beside a rank's loop, for a signal or for the time at which a loss shows.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(1);

/// Runs `body`, while another thread calls `poll` again and again.
pub(super) fn watching<T>(poll: impl Fn() + Send, body: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_running, over) = mpsc::channel::<()>();
        scope.spawn(move || {
            while over.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                poll();
            }
        });
        body()
    })
}
