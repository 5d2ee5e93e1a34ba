//! What must wait until the engine is unlocked, because it can run the user's code: a waker may poll
//! its task on the spot, and memory may have an owner whose destructor calls the node.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use cm_endpoint::Span;
use smallvec::SmallVec;

use super::Memory;
use super::loans::Keep;

#[expect(dead_code, reason = "most are only there to be dropped")]
pub(crate) enum Chore {
    Wake(Waker),
    DropWaker(Waker),
    DropMemory(Memory),
    DropLoan(Span, Option<Keep>),
    DropKeep(Keep),
}

/// Does its chores when dropped.
#[derive(Default)]
pub(crate) struct Chores(pub SmallVec<[Chore; 4]>);

impl Drop for Chores {
    fn drop(&mut self) {
        for chore in self.0.drain(..) {
            let run = move || {
                if let Chore::Wake(waker) = chore {
                    waker.wake();
                }
            };
            // This thread may be the one that every other operation depends on.
            if catch_unwind(AssertUnwindSafe(run)).is_err() {
                tracing::error!("a waker or a destructor panicked");
            }
        }
    }
}
