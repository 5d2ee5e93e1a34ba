//! Futures that whichever thread drives the engine also polls, a piece at a time.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use smallvec::SmallVec;

use super::{Locked, Shared, State};
use crate::engine::{Chore, Status, Subject, earliest};

/// When a task next needs polling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// Not until it is resumed.
    Nothing,
    /// When its communicator has news, or at this time.
    News(Option<Instant>),
    Now,
}

/// To be woken after a task's turn, because one may poll on the spot and then wait for that task.
pub(crate) type Wakers = SmallVec<[Waker; 2]>;

pub(crate) trait Advance: Send + Sync {
    /// Does a bounded piece of work. The engine is unlocked.
    fn advance(&self) -> (Need, Wakers);
}

/// The tasks that are not idle, in the order of their turns.
#[derive(Default)]
pub(super) struct Tasks(Vec<Entry>);

struct Entry {
    /// Weak, because a task holds its node.
    task: Weak<dyn Advance>,
    need: Need,
    communicator: u64,
    status: Arc<Status>,
    /// The communicator's count of events before the last poll.
    seen: u64,
    is_running: bool,
    /// Whether an executor awaits it.
    is_awaited: bool,
}

impl Entry {
    fn is_due(&self, now: Instant) -> bool {
        let is_late = matches!(self.need, Need::News(Some(at)) if now >= at);
        !self.is_running && (self.need == Need::Now || self.seen != self.status.events() || is_late)
    }
}

impl Tasks {
    fn position(&self, task: &Weak<dyn Advance>) -> Option<usize> {
        self.0.iter().position(|entry| entry.task.ptr_eq(task))
    }

    /// When the first task is due, if the engine does not change.
    pub fn deadline(&self) -> Option<Instant> {
        let waiting = self.0.iter().filter(|entry| !entry.is_running);
        waiting.fold(None, |first, entry| match entry.need {
            Need::News(at) => earliest([first, at]),
            _ => first,
        })
    }
}

/// The right and the duty to poll a task once.
#[must_use]
pub(super) struct Turn(Weak<dyn Advance>);

impl Locked<'_> {
    pub(super) fn has_due_task(&self, now: Instant) -> bool {
        let mut entries = self.state.tasks.0.iter();
        entries.any(|entry| entry.is_due(now))
    }

    pub(super) fn next_turn(&mut self, now: Instant) -> Option<Turn> {
        let entries = &self.state.tasks.0;
        let index = entries.iter().position(|it| it.is_due(now))?;
        Some(self.turn_of(index))
    }

    fn turn_of(&mut self, index: usize) -> Turn {
        let entry = &mut self.state.tasks.0[index];
        (entry.is_running, entry.need, entry.seen) = (true, Need::Nothing, entry.status.events());
        Turn(entry.task.clone())
    }
}

impl Shared {
    /// Polls `task` now, or has the thread that is polling it come back to it.
    pub fn resume(
        &self,
        task: &Arc<impl Advance + 'static>,
        communicator: u64,
        status: &Arc<Status>,
    ) {
        let Ok(mut engine) = self.lock() else {
            return;
        };
        let task = Arc::downgrade(task) as Weak<dyn Advance>;
        let tasks = &mut engine.state.tasks;
        let index = tasks.position(&task).unwrap_or_else(|| {
            tasks.0.push(Entry {
                task,
                need: Need::Now,
                communicator,
                status: status.clone(),
                seen: 0,
                is_running: false,
                is_awaited: false,
            });
            tasks.0.len() - 1
        });
        tasks.0[index].need = Need::Now;
        if !tasks.0[index].is_running {
            let turn = engine.turn_of(index);
            drop(engine);
            drop(self.take_turn(turn));
        }
    }

    /// Has the background thread drive `task` at once, until it is next idle.
    pub fn hurry(&self, task: &Arc<impl Advance + 'static>) {
        let task = Arc::downgrade(task) as Weak<dyn Advance>;
        if let Ok(mut engine) = self.lock()
            && let Some(index) = engine.state.tasks.position(&task)
            && !std::mem::replace(&mut engine.state.tasks.0[index].is_awaited, true)
        {
            engine.signals.awaited += 1;
        }
    }

    /// Returns with the engine locked.
    pub(super) fn take_turn(&self, Turn(task): Turn) -> Locked<'_> {
        let advanced = task.upgrade().map(|task| task.advance());
        let (need, wakers) = advanced.unwrap_or((Need::Nothing, Wakers::new()));
        let mut engine = self.lock_quietly();
        engine
            .signals
            .chores
            .extend(wakers.into_iter().map(Chore::Wake));
        // Sleepers passed over the task while it ran, and may be waiting for what it has done.
        engine.stirred = true;
        let State {
            engine: inner,
            tasks,
            ..
        } = &mut *engine.state;
        if let Some(mut entry) = tasks.position(&task).map(|index| tasks.0.remove(index)) {
            if entry.need != Need::Now {
                entry.need = need;
            }
            entry.is_running = false;
            inner
                .signals
                .announce(Subject::Communicator(entry.communicator));
            match entry.need {
                Need::Nothing => inner.signals.awaited -= usize::from(entry.is_awaited),
                _ => tasks.0.push(entry),
            }
        }
        engine
    }
}
