//! Waiting for the writes that prove the rails, and remembering which pairs of ports are dead.
//!
//! A dead pair, such as two NICs of a storage fabric, answers nothing, so each trial of it takes
//! seconds. The process leaves it out for an hour, unless a peer has no other pair that works.

use rustix_futex_sync::Mutex;
use std::time::{Duration, Instant};

use super::endpoint::ProbeResult;
use super::ports::Port;
use crate::base::Deadline;

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
/// How much longer a peer's other probes get once one has worked. With the default timeout, a NIC
/// sends each again in that time.
const GRACE: Duration = Duration::from_millis(1500);
const POLL_PERIOD: Duration = Duration::from_micros(200);
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

/// Pairs of ports, ours and then theirs, by their names and addresses.
pub(super) type DeadPairs = Vec<[String; 2]>;

static DEAD: Mutex<Vec<([String; 2], Instant)>> = Mutex::new(Vec::new());

pub(super) fn names(ports: [&Port; 2]) -> [String; 2] {
    ports.map(|port| format!("{port} {}", port.queue_pair))
}

pub(super) fn dead_pairs() -> DeadPairs {
    let mut dead = DEAD.lock();
    dead.retain(|(_, found)| found.elapsed() < REMEMBERED_FOR);
    dead.iter().map(|(names, _)| names.clone()).collect()
}

pub(super) fn remember(ports: [&Port; 2], is_dead: bool) {
    let (mut dead, names) = (DEAD.lock(), names(ports));
    dead.retain(|(known, _)| *known != names);
    dead.extend(is_dead.then(|| (names, Instant::now())));
}

/// Waits for the probe of each endpoint, and replaces those that fail with the reason.
pub(super) fn wait_for_all(results: &mut [Vec<ProbeResult>]) {
    let whole = Deadline::after(TIMEOUT);
    let mut grace: Vec<Option<Deadline>> = vec![None; results.len()];
    let all = results.iter_mut().enumerate();
    let mut waiting =
        Vec::from_iter(all.flat_map(|(peer, row)| row.iter_mut().map(move |it| (peer, it))));
    loop {
        waiting.retain_mut(|(peer, result)| {
            let Ok(endpoint) = result else { return false };
            let is_late = grace[*peer].iter().chain([&whole]).any(|it| it.remaining().is_none());
            match endpoint.has_completed() {
                Ok(true) => grace[*peer] = grace[*peer].or(Some(Deadline::after(GRACE))),
                Ok(false) if !is_late => return true,
                Ok(false) => **result = Err(endpoint.no_answer()),
                Err(reason) => **result = Err(reason),
            }
            false
        });
        if waiting.is_empty() {
            return;
        }
        std::thread::sleep(POLL_PERIOD);
    }
}
