//! Peers whose connection is gone while they may still write to this process's memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use mr_registry::Quarantine;
use rustix::event::{PollFd, PollFlags, Timespec};

static QUARANTINE: Quarantine<Straggler> = Quarantine::new();

/// A zombie peer, and not a slow rank: one on this host whose connection has ended, but which may
/// be frozen in the middle of a copy. Memory lent to it with
/// [`Rights::ReadWrite`](crate::Rights::ReadWrite) must not be reused until it
/// [`has_left`](Self::has_left).
#[doc(alias = "zombie peer")]
#[derive(Debug)]
pub struct Straggler(
    /// The peer hangs this socket up when it has left.
    pub(crate) Arc<OwnedFd>,
);

impl Straggler {
    /// Whether the peer has exited, or has ended its side of the connection.
    pub fn has_left(&self) -> bool {
        self.wait(Some(&Timespec::default()))
    }

    /// Quarantines `memory` for as long as the peer may write to it. It is dropped when this
    /// process makes a connection after the peer [has left](Self::has_left).
    #[doc(alias = "quarantine")]
    pub fn strand(&self, memory: impl Send + 'static) {
        QUARANTINE.hold(self.share(), memory);
    }

    /// Returns whether the peer has left within `timeout`, and before any signal.
    pub(crate) fn wait(&self, timeout: Option<&Timespec>) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::RDHUP)];
        rustix::event::poll(&mut fds, timeout).is_ok_and(|ready| ready > 0)
    }

    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// Frees the quarantined memory whose peers have left.
    pub(crate) fn sweep() {
        QUARANTINE.sweep(Self::has_left);
    }
}
