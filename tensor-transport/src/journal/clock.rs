//! The cheapest clock that the machine has. Its ticks become time only when someone looks.

use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

#[derive(Clone, Copy, Debug)]
pub(super) struct Clock {
    /// Whether it reads the processor's counter. If not, a tick is a nanosecond since the origin.
    has_counter: bool,
    origin: Instant,
    ticks_at_origin: u64,
}

/// One moment, by which earlier ticks are turned into time.
pub(super) struct Moment {
    pub wall: SystemTime,
    ticks: u64,
    nanos_per_tick: f64,
}

impl Clock {
    pub fn get() -> Self {
        static CLOCK: OnceLock<Clock> = OnceLock::new();
        CLOCK.get().copied().unwrap_or_else(|| {
            // Made outside the lock, which a fork meanwhile would leave held in the child.
            let new = Self::new(has_steady_counter());
            *CLOCK.get_or_init(|| new)
        })
    }

    fn new(has_counter: bool) -> Self {
        let mut clock = Self {
            has_counter,
            origin: Instant::now(),
            ticks_at_origin: 0,
        };
        if has_counter {
            (clock.ticks_at_origin, clock.origin) = clock.beside(Instant::now);
        }
        clock
    }

    #[inline]
    pub fn ticks(&self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.has_counter {
            // SAFETY: every x86-64 processor has the instruction.
            return unsafe { std::arch::x86_64::_rdtsc() };
        }
        self.origin.elapsed().as_nanos() as u64
    }

    /// Reads another clock at a known tick. It takes the best of three, as the thread may be preempted.
    fn beside<T>(&self, read: impl Fn() -> T) -> (u64, T) {
        let tries = [(); 3].map(|()| (self.ticks(), read(), self.ticks()));
        let best = tries.into_iter().min_by_key(|it| it.2.wrapping_sub(it.0));
        let (before, value, after) = best.expect("there are three");
        (before.midpoint(after), value)
    }

    pub fn now(&self) -> Moment {
        let (ticks, (now, wall)) = self.beside(|| (Instant::now(), SystemTime::now()));
        let passed = ticks.saturating_sub(self.ticks_at_origin).max(1);
        Moment {
            wall,
            ticks,
            nanos_per_tick: match self.has_counter {
                true => (now - self.origin).as_nanos() as f64 / passed as f64,
                false => 1.0,
            },
        }
    }
}

impl Moment {
    pub fn since(&self, ticks: u64) -> Duration {
        let passed = self.ticks.saturating_sub(ticks);
        Duration::from_nanos((passed as f64 * self.nanos_per_tick) as u64)
    }
}

/// Linux offers the counter as a clock only if it runs at one rate, and alike on all cores.
fn has_steady_counter() -> bool {
    const SOURCES: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
    cfg!(target_arch = "x86_64")
        && std::fs::read_to_string(SOURCES).is_ok_and(|it| it.split(' ').any(|name| name == "tsc"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_become_the_time_that_has_passed() {
        for clock in [Clock::get(), Clock::new(false)] {
            let (outer, ticks, inner) = (Instant::now(), clock.ticks(), Instant::now());
            std::thread::sleep(Duration::from_millis(50));
            let (least, measured) = (inner.elapsed(), clock.now().since(ticks));
            let bounds = least.mul_f64(0.99)..outer.elapsed().mul_f64(1.01);
            assert!(bounds.contains(&measured), "{measured:?}, {bounds:?}");
        }
    }
}
