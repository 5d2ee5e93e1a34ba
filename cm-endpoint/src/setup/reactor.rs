//! Lets set-up be written as straight-line `async` code, with one descriptor and no runtime.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// A wait that ends this much after its time was slept through by a process that was stopped.
const STOPPED: Duration = Duration::from_millis(100);

pub(crate) struct Reactor {
    epoll: OwnedFd,
    timer: OwnedFd,
    stopped_millis: AtomicU64,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self {
            epoll,
            timer,
            stopped_millis: AtomicU64::new(0),
        })
    }

    /// The clock of set-up's deadlines. It stands still while the process does, since the whole job
    /// may have been suspended.
    pub fn now(&self) -> Instant {
        Instant::now() - Duration::from_millis(self.stopped_millis.load(Ordering::Relaxed))
    }

    /// Yields until one of `fds` may be ready or `until` comes. Fails with `TimedOut` if it has come.
    pub async fn wait(
        &self,
        fds: &[(BorrowedFd<'_>, EventFlags)],
        until: Instant,
    ) -> io::Result<()> {
        let start = self.now();
        let left = until.saturating_duration_since(start);
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        // A stop shows only as a late end, so no one wait takes all the time.
        let slice = (left / 4).max(STOPPED).min(left);
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: timespec(slice),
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
        let lateness = self.now().saturating_duration_since(start + slice);
        if lateness > STOPPED {
            (self.stopped_millis).fetch_add(lateness.as_millis() as u64, Ordering::Relaxed);
        }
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

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn a_deadline_outlasts_a_stop() {
        let reactor = Reactor::new().unwrap();
        let context = &mut Context::from_waker(Waker::noop());
        let until = reactor.now() + Duration::from_secs(1);
        let mut wait = pin!(reactor.wait(&[], until));
        assert!(wait.as_mut().poll(context).is_pending());
        std::thread::sleep(Duration::from_millis(1100));
        assert!(matches!(wait.poll(context), Poll::Ready(Ok(()))));
        assert!(pin!(reactor.wait(&[], until)).poll(context).is_pending());
    }
}
