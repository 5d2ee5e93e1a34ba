//! What the engine asks of the threads that drive it.

use std::collections::VecDeque;
use std::sync::Weak;
use std::task::Waker;

use cm_endpoint::Incarnation;

use super::{Chore, Dial, Engine, Id, Job};
use crate::waker::{Runnable, WakeState};

/// What a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Op(Id),
    Communicator(u64),
    /// Something that no event tells of, so that any work may have brought it about.
    Anything,
}

#[derive(Default)]
pub(crate) struct Signals {
    /// Changes whenever something happens that a thread might be waiting for.
    pub epoch: u64,
    /// Whether any thread sleeps until its own subject has news, and what has had some.
    pub wants_news: bool,
    pub news: Vec<Subject>,
    pub chores: Vec<Chore>,
    pub jobs: Vec<Job>,
    /// Operations and tasks that an executor awaits, so that no thread of the user's drives them.
    pub awaited: usize,
    pub dials: Vec<Dial>,
    /// Those that have been woken, in the order of their polls.
    pub tasks: VecDeque<Weak<dyn Runnable>>,
    pub node: Option<Incarnation>,
}

impl Signals {
    #[inline]
    pub fn announce(&mut self, subject: Subject) {
        self.epoch += 1;
        if self.wants_news {
            self.news.push(subject);
        }
    }

    fn own<'a>(&self, waker: &'a Waker) -> Option<&'a WakeState> {
        WakeState::of(waker).filter(|state| Some(state.node) == self.node)
    }

    /// A clone of `waker`, which must later be given to `wake` or `forget`.
    pub fn keep(&mut self, waker: &Waker) -> Waker {
        self.awaited += usize::from(self.own(waker).is_none());
        waker.clone()
    }

    pub fn wake(&mut self, waker: Waker) {
        match self.own(&waker) {
            Some(state) if state.mark_woken() => self.schedule(state),
            Some(_) => {}
            None => {
                self.awaited -= 1;
                self.chores.push(Chore::Wake(waker));
            }
        }
    }

    pub fn forget(&mut self, waker: Waker) {
        if self.own(&waker).is_none() {
            self.awaited -= 1;
            self.chores.push(Chore::DropWaker(waker));
        }
    }

    /// Has a thread poll a future that has been woken.
    pub fn schedule(&mut self, state: &WakeState) {
        self.tasks.extend(state.task.clone());
        self.announce(Subject::Communicator(state.communicator));
    }
}

impl Engine {
    pub(super) fn communicator_changed(&mut self, communicator: u64) {
        if let Some(mailbox) = self.mailboxes.get_mut(&communicator) {
            mailbox.wake(&mut self.signals);
        }
    }

    /// For a change that may concern any communicator. Operations announce their own ends.
    pub(super) fn changed(&mut self) {
        (self.mailboxes.values_mut()).for_each(|mailbox| mailbox.wake(&mut self.signals));
        self.signals.announce(Subject::Anything);
    }
}
