//! The faults of `--inject`, and the timers with which a rank signals itself.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::harness::error::{Error, Result};

/// The value of `--inject`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inject {
    /// Corrupts one byte, to show that the checks can fail.
    Corrupt,
    /// Kills this rank's process.
    Kill(usize),
    /// Stalls this rank.
    Stall(usize),
}

impl Inject {
    /// The rank to kill or stall.
    pub fn victim(self) -> Option<usize> {
        match self {
            Self::Corrupt => None,
            Self::Kill(rank) | Self::Stall(rank) => Some(rank),
        }
    }
}

impl FromStr for Inject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        match text.split_once(':').map(|(fault, rank)| (fault, rank.parse())) {
            None if text == "corrupt" => Ok(Self::Corrupt),
            Some(("kill", Ok(rank))) => Ok(Self::Kill(rank)),
            Some(("stall", Ok(rank))) => Ok(Self::Stall(rank)),
            _ => Err("give corrupt, kill:RANK or stall:RANK".into()),
        }
    }
}

impl fmt::Display for Inject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Corrupt => f.write_str("corrupt"),
            Self::Kill(rank) => write!(f, "kill:{rank}"),
            Self::Stall(rank) => write!(f, "stall:{rank}"),
        }
    }
}

/// The time of day, which the ranks of a host share.
pub(crate) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A timer on which Linux signals this process, even while the process is blocked or stopped.
pub(crate) struct SignalTimer(libc::timer_t);

impl SignalTimer {
    /// Sends `signal` once, at the time of day `when`.
    pub fn set(signal: libc::c_int, when: Duration) -> Result<Self> {
        Self::recurring(signal, when, Duration::ZERO)
    }

    pub fn recurring(signal: libc::c_int, when: Duration, period: Duration) -> Result<Self> {
        // SAFETY: zero is valid for every field, and each call gets what it reads or writes.
        unsafe {
            let (mut event, mut times): (libc::sigevent, libc::itimerspec) = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
            for (field, time) in [(&mut times.it_value, when), (&mut times.it_interval, period)] {
                (field.tv_sec, field.tv_nsec) = (time.as_secs() as _, time.subsec_nanos().into());
            }
            let mut timer = std::ptr::null_mut();
            if libc::timer_create(libc::CLOCK_REALTIME, &mut event, &mut timer) == 0 {
                let alarm = Self(timer);
                if libc::timer_settime(timer, libc::TIMER_ABSTIME, &times, std::ptr::null_mut())
                    == 0
                {
                    return Ok(alarm);
                }
            }
        }
        Err(Error::Failed(format!("cannot set a timer: {}", std::io::Error::last_os_error())))
    }
}

impl Drop for SignalTimer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours.
        unsafe { libc::timer_delete(self.0) };
    }
}
