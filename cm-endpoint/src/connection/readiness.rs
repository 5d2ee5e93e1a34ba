//! The one descriptor that a connection's caller sleeps on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Result;

/// Leaving the epoll set and coming back costs as much as being watched for about so many frames.
const PASSES_WATCHED: u32 = 16;

/// An epoll set of the link's descriptor, and of the socket beside the link.
pub(super) struct Readiness {
    epoll: OwnedFd,
    /// What the socket that frames are written to is watched for, if at all.
    interest: Option<EventFlags>,
    /// Those that have found work since the caller last meant to sleep.
    passes: u32,
}

impl Readiness {
    pub fn new<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in fds {
            epoll::add(&epoll, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self {
            epoll,
            interest: Some(EventFlags::IN),
            passes: 0,
        })
    }

    /// A pass has found work on a socket that every pass reads. Each packet wakes the epoll sets
    /// that the socket is in, which is wasted on a caller that spins.
    pub fn note_work(&mut self, socket: BorrowedFd<'_>) {
        self.passes = self.passes.saturating_add(1);
        if self.passes == PASSES_WATCHED && epoll::delete(&self.epoll, socket).is_ok() {
            self.interest = None;
        }
    }

    /// The caller means to sleep until `socket` has bytes, or with `wants_room`, has room.
    pub fn watch(&mut self, socket: BorrowedFd<'_>, wants_room: bool) -> Result<()> {
        let (mut flags, data) = (EventFlags::IN, EventData::new_u64(0));
        flags.set(EventFlags::OUT, wants_room);
        match self.interest {
            None => epoll::add(&self.epoll, socket, data, flags)?,
            Some(old) if old != flags => epoll::modify(&self.epoll, socket, data, flags)?,
            Some(_) => {}
        }
        (self.interest, self.passes) = (Some(flags), 0);
        Ok(())
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
