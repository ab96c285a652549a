//! Telling a shortage of file descriptors from other failures.

use std::io;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::error::{Error, ErrorKind, Result};

/// The most descriptors that one call into a library is taken to open.
const HEADROOM: usize = 4;

/// The shortage that `cause` reports, if any. It matches the system's text for the error, since C++
/// exceptions and a caller's bootstrap give no errno.
pub(crate) fn shortage(action: &str, cause: &str) -> Option<Error> {
    let cause = cause.to_lowercase();
    let reports = |errno: Errno| {
        let text = io::Error::from(errno).to_string().to_lowercase();
        text.split(" (os error").next().is_some_and(|text| cause.contains(text))
    };
    let limit = if reports(Errno::NFILE) {
        "`sysctl fs.file-max`".into()
    } else if reports(Errno::MFILE) || reports(Errno::TOOMANYREFS) {
        // Descriptors on their way through a socket count against this limit too.
        let limit = getrlimit(Resource::Nofile).current;
        format!("`ulimit -n`, which is {}", limit.unwrap_or(u64::MAX))
    } else {
        return None;
    };
    Some(ErrorKind::TooManyOpenFiles { action: action.into(), limit }.into())
}

/// Fails if `cause` is a shortage. For callers that answer other causes with a fallback or a retry.
pub(crate) fn check_cause(action: &str, cause: &impl ToString) -> Result<()> {
    shortage(action, &cause.to_string()).map_or(Ok(()), Err)
}

/// Fails if next to no descriptors are left. It is for the libraries that would give another
/// reason, or none: the dynamic loader, the resolver, libibverbs and the NVIDIA driver.
pub(crate) fn check(action: &str) -> Result<()> {
    let opened = [(); HEADROOM].map(|()| eventfd(0, EventfdFlags::CLOEXEC));
    let mut errors = opened.iter().filter_map(|file| file.as_ref().err());
    errors.try_for_each(|errno| check_cause(action, errno))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_named_and_other_causes_stay() {
        let message = |errno| Error::system("open a socket", errno).to_string();
        assert!(message(Errno::MFILE).contains("raise `ulimit -n`, which is "));
        assert!(message(Errno::TOOMANYREFS).contains("raise `ulimit -n`"));
        assert!(message(Errno::NFILE).ends_with("raise `sysctl fs.file-max`"));
        assert!(message(Errno::CONNRESET).contains("Connection reset"));
        let from_cpp = Error::system("start", "rxe0 cannot open the device: Too many open files");
        assert!(from_cpp.is_about_open_files());
    }
}
