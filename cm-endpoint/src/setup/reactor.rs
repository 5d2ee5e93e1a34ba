//! Lets set-up be written as straight-line `async` code, with one descriptor and no runtime.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

pub(crate) struct Reactor {
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self { epoll, timer })
    }

    /// Yields until one of `fds` may be ready or `until` comes. Fails with `TimedOut` if it has come.
    pub async fn wait(
        &self,
        fds: &[(BorrowedFd<'_>, EventFlags)],
        until: Instant,
    ) -> io::Result<()> {
        let left = until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: timespec(left),
        };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        for &(fd, flags) in fds {
            epoll::add(&self.epoll, fd, EventData::new_u64(0), flags)?;
        }
        let mut yielded = false;
        poll_fn(|_| {
            if std::mem::replace(&mut yielded, true) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        Ok(fds
            .iter()
            .try_for_each(|(fd, _)| epoll::delete(&self.epoll, fd))?)
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn timespec(time: Duration) -> Timespec {
    Timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos().into(),
    }
}

/// May return early, as on a signal.
pub(crate) fn sleep_until_readable(fd: BorrowedFd<'_>, until: Option<Instant>) {
    let left = until.map(|until| timespec(until.saturating_duration_since(Instant::now())));
    let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], left.as_ref());
}
