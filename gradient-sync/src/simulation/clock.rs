//! Virtual time, which passes only when every rank is waiting.

use std::collections::BTreeSet;

use parking_lot::{Condvar, Mutex, MutexGuard};

pub(super) type Tick = u64;

/// The longest that anything takes to reach another rank.
const LONGEST_DELAY: Tick = 4;

pub(super) struct Clock {
    state: Mutex<State>,
    /// One for each rank.
    bells: Vec<Condvar>,
}

struct State {
    now: Tick,
    random: fastrand::Rng,
    running: Option<usize>,
    alarms: BTreeSet<(Tick, usize)>,
    /// The ranks that have yet to run in this tick.
    due: Vec<usize>,
    present: BTreeSet<usize>,
    has_stalled: bool,
}

impl State {
    /// Moves on to the next tick in which something happens.
    fn advance(&mut self) {
        let Some(&(next, _)) = self.alarms.first() else {
            self.has_stalled = true;
            return self.due.extend(&self.present);
        };
        let later = self.alarms.split_off(&(next + 1, 0));
        let ringing = std::mem::replace(&mut self.alarms, later);
        self.now = next;
        self.due.extend(ringing.into_iter().map(|(_, rank)| rank));
        self.random.shuffle(&mut self.due);
    }

    fn next_rank(&mut self) -> Option<usize> {
        while !self.present.is_empty() {
            match self.due.pop() {
                Some(rank) if self.present.contains(&rank) => return Some(rank),
                Some(_) => {}
                None => self.advance(),
            }
        }
        None
    }
}

/// Lets the others go on without a rank that has ended or panicked.
pub(super) struct Presence<'a>(&'a Clock, usize);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.present.remove(&self.1);
        self.0.hand_over(&mut state);
    }
}

impl Clock {
    pub fn new(ranks: usize, seed: u64) -> Self {
        let mut state = State {
            now: 0,
            random: fastrand::Rng::with_seed(seed),
            running: None,
            alarms: (0..ranks).map(|rank| (0, rank)).collect(),
            due: Vec::new(),
            present: (0..ranks).collect(),
            has_stalled: false,
        };
        state.running = state.next_rank();
        Self {
            state: Mutex::new(state),
            bells: (0..ranks).map(|_| Condvar::new()).collect(),
        }
    }

    /// Waits for the rank's first turn.
    pub fn enter(&self, rank: usize) -> Presence<'_> {
        self.await_turn(self.state.lock(), rank);
        Presence(self, rank)
    }

    pub fn now(&self) -> Tick {
        self.state.lock().now
    }

    /// Whether all the ranks have ever waited with nothing on its way.
    pub fn has_stalled(&self) -> bool {
        self.state.lock().has_stalled
    }

    /// When something that leaves now, or at `start` if that is later, reaches `rank` and wakes it.
    pub fn arrival(&self, start: Tick, rank: usize) -> Tick {
        let mut state = self.state.lock();
        let at = state.now.max(start) + state.random.u64(1..=LONGEST_DELAY);
        state.alarms.insert((at, rank));
        at
    }

    /// Lets the other ranks run until something has reached this one.
    pub fn sleep(&self, rank: usize) {
        let mut state = self.state.lock();
        self.hand_over(&mut state);
        self.await_turn(state, rank);
    }

    fn hand_over(&self, state: &mut State) {
        state.running = state.next_rank();
        if let Some(next) = state.running {
            self.bells[next].notify_one();
        }
    }

    fn await_turn(&self, mut state: MutexGuard<'_, State>, rank: usize) {
        self.bells[rank].wait_while(&mut state, |state| state.running != Some(rank));
    }
}
