//! Sockets that a forked child does not inherit.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::ProcessLocal;
use super::resources::{Resources, resources};

/// A socket that is closed in a forked child.
pub(crate) struct CloseOnFork(ProcessLocal<RegisteredSocket>);

struct RegisteredSocket(ManuallyDrop<OwnedFd>);

impl CloseOnFork {
    /// `open` must not block, since a fork waits for it.
    pub fn open<T: Into<OwnedFd>, E: Into<io::Error>>(
        open: impl FnOnce() -> Result<T, E>,
    ) -> io::Result<Self> {
        let mut resources = resources();
        let socket = open().map_err(Into::into)?;
        Ok(Self::register(socket.into(), &mut resources))
    }

    fn register(socket: OwnedFd, resources: &mut Resources) -> Self {
        resources.sockets.push(socket.as_raw_fd());
        Self(ProcessLocal::new(RegisteredSocket(ManuallyDrop::new(socket))))
    }
}

#[cfg(test)]
impl<T: Into<OwnedFd>> From<T> for CloseOnFork {
    fn from(socket: T) -> Self {
        Self::register(socket.into(), &mut resources())
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Drop for RegisteredSocket {
    fn drop(&mut self) {
        let mut resources = resources();
        resources.sockets.retain(|&socket| socket != self.0.as_raw_fd());
        // SAFETY: the descriptor is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
