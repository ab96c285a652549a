//! Telling a shortage of file descriptors from other failures.

use rustix::event::{EventfdFlags, eventfd};

use super::error::{Result, descriptor_shortage};

/// The most descriptors that one call into a library is taken to open.
const HEADROOM: usize = 4;

/// Fails if `cause` is a shortage. For callers that answer other causes with a fallback or a retry.
pub(crate) fn check_cause(action: &str, cause: &impl ToString) -> Result<()> {
    descriptor_shortage(action, &cause.to_string()).map_or(Ok(()), Err)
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
    use rustix::io::Errno;

    use crate::base::Error;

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
