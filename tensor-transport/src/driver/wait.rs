//! Waiting: the thread drives the engine itself, spins briefly, and then sleeps. Of several, the
//! newest does that, and the others [follow](super::followers).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::wakeup::{self, Wakeup};
use super::{Locked, Shared};
use crate::engine::{Engine, WaitKey, earliest};

/// How long to spin between two offers of the core, if there are cores enough.
const SPIN: Duration = Duration::from_micros(20);
/// Looks at a connection between two looks at the clock, which costs as much as several.
const LOOKS: usize = 16;
/// How long to go without work before sleeping. Waking costs both sides about a tenth of this.
const STAY_AWAKE: Duration = Duration::from_micros(250);
/// How often to look, if there is no descriptor left to be woken by.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// Few threads sleep on the connections at once, and each wakeup is a descriptor.
const SPARE_WAKEUPS: usize = 2;

struct Waiter<'a>(&'a Shared);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, Relaxed);
    }
}

impl Locked<'_> {
    fn take_ticket(&mut self) -> u64 {
        self.state.tickets += 1;
        self.state.tickets
    }
}

impl Shared {
    /// Drives the engine until `check` gives a value, in place of what it still waits for. Returns
    /// `None` at `until`, and in a forked child.
    pub fn wait<T>(
        &self,
        until: Option<Instant>,
        mut check: impl FnMut(&mut Engine) -> Result<T, WaitKey>,
    ) -> Option<T> {
        let mut engine = self.lock().ok()?;
        let mut key = match check(&mut engine) {
            Ok(value) => return Some(value),
            Err(key) => key,
        };
        let mut ticket = engine.take_ticket();
        self.waiters.fetch_add(1, Relaxed);
        let _waiter = Waiter(self);
        let mut last_work = Instant::now();
        let (mut now, mut last_yield, mut since) = (last_work, last_work, last_work);
        loop {
            let yields = self.lacks_cores(&engine, 0) || now > last_work.max(last_yield) + SPIN;
            let mut worked = self.pass(&mut engine, now);
            if !(worked || yields || !engine.res.signals.tasks.is_empty()) {
                worked = engine.spin(LOOKS);
                engine.is_dirty |= worked;
            }
            if let Some(task) = engine.res.signals.tasks.pop_front() {
                drop(engine);
                (engine, worked, now) = (self.run_task(task), true, Instant::now());
            }
            let asleep = (!worked && now - last_work > STAY_AWAKE).then(|| engine.arm(now));
            let is_alone = self.waiters.load(Relaxed) == 1;
            match check(&mut engine) {
                Err(next) if until.is_none_or(|until| now < until) => {
                    if std::mem::replace(&mut key, next) != next {
                        since = now;
                    }
                }
                outcome => {
                    engine.is_dirty = true;
                    if is_alone {
                        engine.hand_over(now);
                    }
                    return outcome.ok();
                }
            }
            if ticket != engine.state.tickets && now - since > STAY_AWAKE {
                if !(is_alone && engine.is_urgent(since, now)) {
                    if is_alone {
                        engine.hand_over(now);
                    }
                    self.waiters.fetch_sub(1, Relaxed);
                    engine.follow(key, since, until);
                    self.waiters.fetch_add(1, Relaxed);
                    now = Instant::now();
                    last_work = now;
                }
                ticket = engine.take_ticket();
                continue;
            }
            match asleep {
                Some(wake_at) if wake_at.is_none_or(|at| at > now) => {
                    engine = self.sleep(engine, earliest([wake_at, until]));
                    now = Instant::now();
                    if engine.is_dirty {
                        last_work = now;
                    }
                    continue;
                }
                Some(_) => last_work = now,
                None => {}
            }
            let neighbours = engine.res.links.neighbours();
            drop(engine);
            if !worked && yields {
                now = (self.crowding).offer_core(self.waiters.load(Relaxed), neighbours);
                last_yield = now;
            } else {
                now = Instant::now();
            }
            if worked {
                last_work = now;
            }
            engine = self.lock_quietly();
        }
    }

    /// Whether spinning would hold up another thread, with so many more waiters.
    fn lacks_cores(&self, engine: &Engine, more: usize) -> bool {
        let waiters = self.waiters.load(Relaxed) + more;
        (self.crowding).lacks_cores(waiters, engine.res.links.neighbours())
    }

    /// Whether the last waiter lacked a core of its own.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowding.is_crowded()
    }

    /// How often a thread may look at the one connection that it needs, before it waits as usual.
    pub fn looks_at_one_connection(&self, engine: &Engine) -> usize {
        match self.lacks_cores(engine, 1) || engine.needs_pass(Instant::now()) {
            true => 0,
            false => 4 * LOOKS,
        }
    }

    /// One pass, on behalf of a user's thread.
    pub fn pass(&self, engine: &mut Locked<'_>, now: Instant) -> bool {
        self.passes
            .store(self.passes.load(Relaxed).wrapping_add(1), Relaxed);
        let worked = engine.look_at_fences() | engine.progress(now);
        engine.is_dirty |= worked;
        worked
    }

    /// The engine has been armed.
    fn sleep<'a>(&'a self, mut engine: Locked<'a>, until: Option<Instant>) -> Locked<'a> {
        let spare = engine.state.spare_wakeups.pop();
        let own = spare.or_else(|| Wakeup::new().ok().map(Arc::new));
        if engine.has_changed() {
            // What this thread has done concerns the other sleepers, and not itself.
            engine.wake_sleepers();
            engine.wake_followers();
            (engine.is_dirty, engine.epoch) = (false, engine.res.signals.epoch);
        }
        engine.state.sleepers.extend(own.clone());
        drop(engine);

        let mut fds = [wakeup::readable(&self.watch), wakeup::readable(&self.watch)];
        match &own {
            Some(own) => {
                fds[1] = wakeup::readable(&**own);
                wakeup::sleep(&mut fds, until);
            }
            None => wakeup::sleep(&mut fds, Some(Instant::now() + LOOK_AGAIN)),
        }
        let is_only_notified = wakeup::is_ready(&fds[1]) && !wakeup::is_ready(&fds[0]);

        let mut engine = self.lock_quietly();
        if let Some(own) = own {
            let sleepers = &mut engine.state.sleepers;
            match sleepers.iter().position(|other| Arc::ptr_eq(other, &own)) {
                Some(unnotified) => drop(sleepers.swap_remove(unnotified)),
                None => own.reset(),
            }
            engine.state.spare_wakeups.push(own);
            engine.state.spare_wakeups.truncate(SPARE_WAKEUPS);
        }
        if !is_only_notified {
            engine.service(Instant::now());
            engine.is_dirty = true;
        }
        engine
    }
}
