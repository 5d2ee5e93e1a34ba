//! Lets set-up be written as straight-line `async` code, with one descriptor and no runtime.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create};

use crate::suspension::{THRESHOLD, overslept};

pub(crate) struct Reactor {
    epoll: OwnedFd,
    timer: OwnedFd,
    clock: Mutex<RunClock>,
}

struct RunClock {
    /// When it is next expected to be read.
    due: Instant,
    stopped: Duration,
}

impl Reactor {
    pub fn new() -> crate::Result<Self> {
        let open = || -> io::Result<_> {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            epoll::add(&epoll, &timer, EventData::new_u64(0), EventFlags::IN)?;
            Ok((epoll, timer))
        };
        let (epoll, timer) = open().map_err(crate::Error::system("start a connection"))?;
        let (due, stopped) = (Instant::now(), Duration::ZERO);
        let clock = Mutex::new(RunClock { due, stopped });
        Ok(Self {
            epoll,
            timer,
            clock,
        })
    }

    /// The clock of set-up's deadlines. It stands still while the process does, since the whole job
    /// may have been suspended.
    pub fn now(&self) -> Instant {
        self.now_and_again_in(|_| Duration::ZERO)
    }

    fn now_and_again_in(&self, pause: impl FnOnce(Instant) -> Duration) -> Instant {
        let real = Instant::now();
        let mut clock = self.clock.lock().unwrap_or_else(PoisonError::into_inner);
        let stopped = overslept(clock.due, real);
        clock.stopped += stopped;
        let now = real - clock.stopped;
        clock.due = real + pause(now);
        now
    }

    /// Yields until one of `fds` may be ready or `until` comes. Fails with `TimedOut` if it has come.
    pub async fn wait(
        &self,
        fds: &[(BorrowedFd<'_>, EventFlags)],
        until: Instant,
    ) -> io::Result<()> {
        let mut slice = Duration::ZERO;
        self.now_and_again_in(|now| {
            // A stop shows only as a late end, so no one wait takes all the time.
            let left = until.saturating_duration_since(now);
            slice = (left / 4).max(THRESHOLD).min(left);
            slice
        });
        if slice.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: slice.try_into().map_err(io::Error::other)?,
        };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        for &(fd, flags) in fds {
            epoll::add(&self.epoll, fd, EventData::new_u64(0), flags)?;
        }
        let mut polls = [Poll::Pending].into_iter();
        poll_fn(|_| polls.next().unwrap_or(Poll::Ready(()))).await;
        for (fd, _) in fds {
            epoll::delete(&self.epoll, fd)?;
        }
        Ok(())
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// May return early, as on a signal.
pub(crate) fn sleep_until_readable(fd: BorrowedFd<'_>, until: Option<Instant>) {
    let left = until.map(|until| until.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], left.as_ref());
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn a_deadline_outlasts_stops_in_and_between_waits() {
        let reactor = Reactor::new().unwrap();
        let context = &mut Context::from_waker(Waker::noop());
        let until = reactor.now() + Duration::from_secs(1);
        std::thread::sleep(Duration::from_millis(1100));
        let mut wait = pin!(reactor.wait(&[], until));
        assert!(wait.as_mut().poll(context).is_pending());
        std::thread::sleep(Duration::from_millis(1100));
        assert!(matches!(wait.poll(context), Poll::Ready(Ok(()))));
        assert!(pin!(reactor.wait(&[], until)).poll(context).is_pending());
    }
}
