//! The default timeout, which counts time with no progress.

use std::time::{Duration, Instant};

use cm_endpoint::suspension::overslept;

/// A timeout is counted in so many ticks.
const TICKS: u32 = 40;

/// Its owner says at each tick whether anything has advanced, so progress itself reads no clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IdleTimer {
    timeout: Duration,
    due: Instant,
    idle_ticks: u32,
}

impl IdleTimer {
    /// `None` if the timeout is too long ever to pass.
    #[inline]
    pub fn start(timeout: Duration, now: Instant) -> Option<Self> {
        Some(Self {
            timeout,
            due: now.checked_add(timeout / TICKS)?,
            idle_ticks: 0,
        })
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn interval(&self) -> Duration {
        self.timeout / TICKS
    }

    /// When to call [`tick`](Self::tick).
    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn tick(&mut self, now: Instant, has_advanced: bool) {
        // A process that was stopped sleeps through ticks. The whole job may have, so they do not count.
        let was_stopped = overslept(self.due, now) > self.interval();
        self.idle_ticks = match has_advanced {
            true => 0,
            false => self.idle_ticks + u32::from(!was_stopped),
        };
        self.due = if was_stopped { now } else { self.due } + self.interval();
    }

    /// Whether nothing has advanced for one `part`th of the timeout.
    pub fn has_idled_for(&self, part: u32) -> bool {
        self.idle_ticks * part >= TICKS
    }

    pub fn has_expired(&self) -> bool {
        self.has_idled_for(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(40);

    /// The second in which it expires, if it advances until one second, and is stopped for some.
    fn expiry(advances_until: u64, stopped: std::ops::Range<u64>) -> u64 {
        let start = Instant::now();
        let mut timer = IdleTimer::start(TIMEOUT, start).unwrap();
        let mut expires = |&second: &u64| {
            let now = start + Duration::from_secs(second);
            while timer.due() <= now {
                timer.tick(now, second <= advances_until);
            }
            timer.has_expired()
        };
        (1..)
            .filter(|it| !stopped.contains(it))
            .find(|it| expires(it))
            .unwrap()
    }

    #[test]
    fn it_counts_from_the_last_progress_and_not_while_stopped() {
        assert_eq!(expiry(0, 0..0), 40);
        assert_eq!(expiry(100, 0..0), 140);
        assert_eq!(expiry(0, 39..500), 502);
    }
}
