//! Waiting threads that leave the driving to another, and sleep until their own key is announced.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Locked;
use crate::engine::WaitKey;

/// A thread that has waited for less would feel the pause before the background thread takes over.
const RECENT: Duration = Duration::from_millis(10);

struct Follower {
    since: Instant,
    /// It is its own, and tells it apart.
    parker: Arc<Parker>,
}

/// A condition variable on the engine's own lock would queue the sleeper for that lock. Who then
/// gets it depends on addresses, which no simulation can replay.
#[derive(Default)]
struct Parker {
    is_notified: Mutex<bool>,
    condition: Condvar,
}

impl Parker {
    fn lock(&self) -> std::sync::MutexGuard<'_, bool> {
        (self.is_notified.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    fn notify(&self) {
        *self.lock() = true;
        self.condition.notify_one();
    }

    fn sleep(&self, time: Duration) {
        let woken = (self.condition).wait_timeout_while(self.lock(), time, |it| !*it);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

#[derive(Default)]
pub(super) struct Followers {
    by_key: std::collections::HashMap<WaitKey, SmallVec<[Follower; 1]>, FixedState>,
    /// None has waited since later than this.
    latest: Option<Instant>,
    spare: Vec<Arc<Parker>>,
}

impl Followers {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn wake(&mut self, key: WaitKey) {
        for follower in self.by_key.remove(&key).into_iter().flatten() {
            follower.parker.notify();
        }
    }

    fn has(&self, key: WaitKey, own: &Arc<Parker>) -> bool {
        let mut followers = self.by_key.get(&key).into_iter().flatten();
        followers.any(|it| Arc::ptr_eq(&it.parker, own))
    }

    fn remove(&mut self, key: WaitKey, own: &Arc<Parker>) {
        if let Some(followers) = self.by_key.get_mut(&key) {
            followers.retain(|it| !Arc::ptr_eq(&it.parker, own));
            if followers.is_empty() {
                self.by_key.remove(&key);
            }
        }
    }

    fn newest(&self) -> Option<(WaitKey, Instant)> {
        let all = self.by_key.iter();
        let all = all.flat_map(|(&key, all)| all.iter().map(move |it| (key, it.since)));
        all.max_by_key(|&(_, since)| since)
    }
}

impl Locked<'_> {
    /// Whether a thread that has waited `since` should drive if no other does, rather than leave
    /// that to the background thread, which a closed node may not have.
    pub(super) fn is_urgent(&self, since: Instant, now: Instant) -> bool {
        now.saturating_duration_since(since) < RECENT
            || self.res.links.is_transferring()
            || self.res.aborts.is_closed()
    }

    /// Sleeps until `key` is announced, this thread is needed to drive, or `until` comes.
    pub(super) fn follow(&mut self, key: WaitKey, since: Instant, until: Option<Instant>) {
        // What this thread has done concerns the others, and not itself.
        self.wake_followers();
        let followers = &mut self.state.followers;
        let own = followers.spare.pop().unwrap_or_default();
        let parker = own.clone();
        followers.latest = followers.latest.max(Some(since));
        (followers.by_key.entry(key).or_default()).push(Follower { since, parker });
        self.res.signals.has_followers = true;
        self.is_dirty = true;
        self.wake_drivers();
        while self.state.followers.has(key, &own) {
            let left = |until: Instant| until.saturating_duration_since(Instant::now());
            match until.map_or(Duration::MAX, left) {
                Duration::ZERO => break,
                time => MutexGuard::unlocked(&mut self.state, || own.sleep(time)),
            }
        }
        self.state.followers.remove(key, &own);
        self.state.followers.spare.push(own);
    }

    pub(super) fn wake_followers(&mut self) {
        let anything = self.has_changed().then_some(WaitKey::Anything);
        let state = &mut *self.state;
        let signals = &mut state.engine.res.signals;
        if signals.has_followers {
            (signals.announced.drain(..).chain(anything)).for_each(|it| state.followers.wake(it));
            signals.has_followers = !state.followers.is_empty();
        }
    }

    /// For the last driver, which is leaving.
    pub(super) fn hand_over(&mut self, now: Instant) {
        if let Some(latest) = self.state.followers.latest
            && self.is_urgent(latest, now)
        {
            let newest = self.state.followers.newest();
            self.state.followers.latest = newest.map(|(_, since)| since);
            if let Some((key, _)) = newest.filter(|&(_, since)| self.is_urgent(since, now)) {
                self.state.followers.wake(key);
            }
        }
    }
}
