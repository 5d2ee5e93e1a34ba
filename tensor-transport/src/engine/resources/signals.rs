//! What the engine asks of the threads that drive it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::Waker;

use cm_endpoint::{Incarnation, Span};

use crate::engine::{Id, LocalMemory, Prepared};
use crate::waker::{Runnable, WakeState};

/// What a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WaitKey {
    Op(Id),
    Communicator(u64),
    /// Something that no event tells of, so that any work may have brought it about.
    Anything,
}

/// What must wait until the engine is unlocked, because it can run the user's code: a waker may poll
/// its task on the spot, and memory may have an owner whose destructor calls the node.
#[expect(dead_code, reason = "most are only there to be dropped")]
pub(crate) enum Deferred {
    Wake(Waker),
    DropWaker(Waker),
    DropMemory(LocalMemory),
    DropSpan(Span),
    DropOwner(Arc<dyn Send + Sync>),
}

impl Deferred {
    pub fn run(self) {
        let run = move || {
            if let Self::Wake(waker) = self {
                waker.wake();
            }
        };
        // This thread may be the one that every other operation depends on.
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            tracing::error!("a waker or a destructor panicked");
        }
    }
}

/// Slow work on so many bytes, for a thread that does not hold the engine.
pub(crate) struct MemoryJob {
    pub bytes: usize,
    pub run: Box<dyn FnOnce() -> Prepared + Send>,
}

#[derive(Default)]
pub(crate) struct Signals {
    node: Option<Incarnation>,
    /// Changes whenever something happens that a thread might be waiting for.
    pub epoch: u64,
    /// Whether any thread sleeps until its own key is announced, and the keys that have been.
    pub has_followers: bool,
    pub announced: Vec<WaitKey>,
    pub deferred: Vec<Deferred>,
    pub jobs: Vec<MemoryJob>,
    /// Operations and tasks that an executor awaits, so that no thread of the user's drives them.
    pub awaited: usize,
    /// Those that have been woken, in the order of their polls.
    pub tasks: VecDeque<Weak<dyn Runnable>>,
}

impl Signals {
    pub fn of(node: Incarnation) -> Self {
        Self {
            node: Some(node),
            ..Self::default()
        }
    }

    #[inline]
    pub fn announce(&mut self, key: WaitKey) {
        self.epoch += 1;
        if self.has_followers {
            self.announced.push(key);
        }
    }

    #[inline]
    pub fn defer(&mut self, action: Deferred) {
        self.deferred.push(action);
    }

    pub fn run_in_background(
        &mut self,
        bytes: usize,
        run: impl FnOnce() -> Prepared + Send + 'static,
    ) {
        let run = Box::new(run);
        self.jobs.push(MemoryJob { bytes, run });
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
                self.defer(Deferred::Wake(waker));
            }
        }
    }

    pub fn forget(&mut self, waker: Waker) {
        if self.own(&waker).is_none() {
            self.awaited -= 1;
            self.defer(Deferred::DropWaker(waker));
        }
    }

    /// Has a thread poll a future that has been woken.
    pub fn schedule(&mut self, state: &WakeState) {
        self.tasks.extend(state.task.clone());
        self.announce(WaitKey::Communicator(state.communicator));
    }
}
