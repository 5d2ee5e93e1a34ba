//! Waiting threads that leave the driving to another, and sleep until their own subject has news.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Locked;
use crate::engine::Subject;

/// A thread that has waited for less would feel the pause before the background thread takes over.
const RECENT: Duration = Duration::from_millis(10);

struct Follower {
    since: Instant,
    /// It is its own, and tells it apart.
    alarm: Arc<Alarm>,
}

/// A condition variable on the engine's own lock would queue the sleeper for that lock. Who then
/// gets it depends on addresses, which no simulation can replay.
#[derive(Default)]
struct Alarm {
    has_rung: Mutex<bool>,
    rings: Condvar,
}

impl Alarm {
    fn ring(&self) {
        *self.has_rung.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.rings.notify_one();
    }

    fn sleep(&self, time: Duration) {
        let has_rung = self.has_rung.lock().unwrap_or_else(PoisonError::into_inner);
        let woken = self.rings.wait_timeout_while(has_rung, time, |it| !*it);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

#[derive(Default)]
pub(super) struct Followers {
    by_subject: std::collections::HashMap<Subject, SmallVec<[Follower; 1]>, FixedState>,
    /// None has waited since later than this.
    latest: Option<Instant>,
    spare: Vec<Arc<Alarm>>,
}

impl Followers {
    pub fn is_empty(&self) -> bool {
        self.by_subject.is_empty()
    }

    pub fn wake(&mut self, subject: Subject) {
        for follower in self.by_subject.remove(&subject).into_iter().flatten() {
            follower.alarm.ring();
        }
    }

    fn has(&self, subject: Subject, own: &Arc<Alarm>) -> bool {
        let mut followers = self.by_subject.get(&subject).into_iter().flatten();
        followers.any(|it| Arc::ptr_eq(&it.alarm, own))
    }

    fn remove(&mut self, subject: Subject, own: &Arc<Alarm>) {
        if let Some(followers) = self.by_subject.get_mut(&subject) {
            followers.retain(|it| !Arc::ptr_eq(&it.alarm, own));
            if followers.is_empty() {
                self.by_subject.remove(&subject);
            }
        }
    }

    fn newest(&self) -> Option<(Subject, Instant)> {
        let all = self.by_subject.iter();
        let all = all.flat_map(|(&subject, all)| all.iter().map(move |it| (subject, it.since)));
        all.max_by_key(|&(_, since)| since)
    }
}

impl Locked<'_> {
    /// Whether a thread that has waited `since` should drive if no other does, rather than leave
    /// that to the background thread, which a closed node may not have.
    pub(super) fn is_urgent(&self, since: Instant, now: Instant) -> bool {
        now.saturating_duration_since(since) < RECENT || self.is_transferring() || self.is_closed()
    }

    /// Sleeps until `subject` has news, this thread is needed to drive, or `until` comes.
    pub(super) fn follow(&mut self, subject: Subject, since: Instant, until: Option<Instant>) {
        // What this thread has done is news to the others, and not to itself.
        self.wake_followers();
        let followers = &mut self.state.followers;
        let own = followers.spare.pop().unwrap_or_default();
        let alarm = own.clone();
        followers.latest = followers.latest.max(Some(since));
        (followers.by_subject.entry(subject).or_default()).push(Follower { since, alarm });
        self.signals.wants_news = true;
        self.stirred = true;
        self.wake_drivers();
        while self.state.followers.has(subject, &own) {
            let left = |until: Instant| until.saturating_duration_since(Instant::now());
            match until.map_or(Duration::MAX, left) {
                Duration::ZERO => break,
                time => MutexGuard::unlocked(&mut self.state, || own.sleep(time)),
            }
        }
        self.state.followers.remove(subject, &own);
        self.state.followers.spare.push(own);
    }

    pub(super) fn wake_followers(&mut self) {
        let state = &mut *self.state;
        let signals = &mut state.engine.signals;
        if signals.wants_news {
            let has_worked = self.stirred || signals.epoch != self.epoch;
            let anything = has_worked.then_some(Subject::Anything);
            (signals.news.drain(..).chain(anything)).for_each(|it| state.followers.wake(it));
            signals.wants_news = !state.followers.is_empty();
        }
    }

    /// For the last driver, which is leaving.
    pub(super) fn hand_over(&mut self, now: Instant) {
        if let Some(latest) = self.state.followers.latest
            && self.is_urgent(latest, now)
        {
            let newest = self.state.followers.newest();
            self.state.followers.latest = newest.map(|(_, since)| since);
            if let Some((subject, _)) = newest.filter(|&(_, since)| self.is_urgent(since, now)) {
                self.state.followers.wake(subject);
            }
        }
    }
}
