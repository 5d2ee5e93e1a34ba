//! The wakers of futures that a node's own threads poll.
//!
//! They are ordinary wakers, which any thread may wake. The engine also recognises them. They run
//! no code of the user's, so it wakes them while it is locked, where any other waker has to wait.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Weak};
use std::task::{RawWaker, RawWakerVTable, Waker};

use cm_endpoint::Incarnation;
use smallvec::SmallVec;

/// Has a woken future polled.
pub(crate) trait Executor: Send + Sync {
    fn schedule(&self, state: &WakeState);
}

/// A future that whichever thread drives the node also polls.
pub(crate) trait Runnable: Send + Sync {
    /// Polls it once, unless it has not been woken or another thread is polling it.
    fn run(&self) -> Option<Polled>;
}

/// What is left to do after a task's poll.
pub(crate) struct Polled {
    pub communicator: u64,
    pub is_woken: bool,
    /// These may poll on the spot and then wait for the task, so they are woken afterwards.
    pub wakers: SmallVec<[Waker; 2]>,
}

/// What the clones of one waker share.
pub(crate) struct WakeState {
    flags: AtomicU8,
    executor: Weak<dyn Executor>,
    pub node: Incarnation,
    pub communicator: u64,
    /// Without one, a blocked thread polls the future. It is weak, because a task holds its node.
    pub task: Option<Weak<dyn Runnable>>,
}

const WOKEN: u8 = 1;
const POLLING: u8 = 2;

// SAFETY: `data` is an `Arc<WakeState>` as a raw pointer, and each waker owns one count of it.
static VTABLE: RawWakerVTable = unsafe {
    RawWakerVTable::new(
        |data| {
            Arc::increment_strong_count(data.cast::<WakeState>());
            RawWaker::new(data, &VTABLE)
        },
        |data| Arc::from_raw(data.cast::<WakeState>()).wake(),
        |data| (*data.cast::<WakeState>()).wake(),
        |data| drop(Arc::from_raw(data.cast::<WakeState>())),
    )
};

/// A waker, with its state.
pub(crate) struct NodeWaker {
    pub state: Arc<WakeState>,
    pub waker: Waker,
}

impl NodeWaker {
    pub fn new(
        executor: Weak<dyn Executor>,
        node: Incarnation,
        communicator: u64,
        task: Option<Weak<dyn Runnable>>,
    ) -> Self {
        let state = Arc::new(WakeState {
            flags: AtomicU8::new(0),
            executor,
            node,
            communicator,
            task,
        });
        // SAFETY: the pointer is what the table expects, and the state is `Send` and `Sync`.
        let waker = unsafe { Waker::new(Arc::into_raw(state.clone()).cast(), &VTABLE) };
        Self { state, waker }
    }
}

impl WakeState {
    /// The state behind `waker`, if it is some node's.
    #[inline]
    pub fn of(waker: &Waker) -> Option<&Self> {
        // SAFETY: a waker with this table holds a count of an `Arc<WakeState>`.
        std::ptr::eq(waker.vtable(), &VTABLE).then(|| unsafe { &*waker.data().cast() })
    }

    /// Whether `waker` belongs to a thread that is blocked, and so has time to spin.
    #[inline]
    pub fn is_blocking(waker: &Waker) -> bool {
        Self::of(waker).is_some_and(|state| state.task.is_none())
    }

    fn wake(&self) {
        if self.mark_woken()
            && let Some(executor) = self.executor.upgrade()
        {
            executor.schedule(self);
        }
    }

    /// Returns whether the caller must have the future polled. If not, somebody else will.
    #[inline]
    pub fn mark_woken(&self) -> bool {
        self.flags.fetch_or(WOKEN, AcqRel) == 0
    }

    #[inline]
    pub fn is_woken(&self) -> bool {
        self.flags.load(Acquire) & WOKEN != 0
    }

    /// For the only thread that polls the future, before a poll that needs no wake-up.
    #[inline]
    pub fn begin_first_poll(&self) {
        self.flags.store(POLLING, Release);
    }

    /// Takes the right to poll, if the future has been woken and no other thread has that right.
    #[inline]
    pub fn begin_poll(&self) -> bool {
        (self.flags.compare_exchange(WOKEN, POLLING, AcqRel, Acquire)).is_ok()
    }

    /// Returns whether the future was woken during the poll, so that the caller must see to the next.
    #[inline]
    pub fn end_poll(&self) -> bool {
        self.flags.fetch_and(!POLLING, AcqRel) & WOKEN != 0
    }
}
