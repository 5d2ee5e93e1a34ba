//! Asking operations' fences. That is the user's code, and may call the node.

use parking_lot::MutexGuard;

use super::Locked;
use crate::engine::Id;
use crate::tensor::Fences;

impl Locked<'_> {
    /// Says whether any operation has stopped waiting.
    #[inline]
    pub(super) fn look_at_fences(&mut self) -> bool {
        let mut any = false;
        for _ in 0..self.fences().len() {
            let next = self.fences().pop_front();
            any |= next.is_some_and(|next| self.look_at(next));
        }
        any
    }

    /// For an operation that has just started, whose fences may have passed long ago.
    #[inline]
    pub fn look_at_newest_fence(&mut self) {
        if let Some(newest) = self.fences().pop_back() {
            self.look_at(newest);
        }
    }

    #[inline(never)]
    fn look_at(&mut self, (id, fences): (Id, Fences)) -> bool {
        let is_running = self.ops.running(id).is_some();
        let looked = MutexGuard::unlocked(&mut self.state, || {
            match is_running.then(|| fences.are_passed()) {
                Some(Ok(false)) => Err(fences),
                result => {
                    drop(fences);
                    Ok(result.unwrap_or(Ok(true)))
                }
            }
        });
        let has_ended = looked.is_ok();
        match looked {
            Ok(result) => self.fences_ended(id, result.map(drop)),
            Err(fences) => self.fences().push_back((id, fences)),
        }
        has_ended
    }
}
