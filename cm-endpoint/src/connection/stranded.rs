//! Memory whose connection is gone while a frozen peer may still write to it.

use std::mem;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Straggler;

static STRANDED: Mutex<Vec<(Straggler, Box<dyn Send>)>> = Mutex::new(Vec::new());

impl Straggler {
    /// Keeps `memory` for as long as the peer may write to it. It is dropped when this process
    /// makes a connection after the peer [has left](Self::has_left).
    pub fn strand(&self, memory: impl Send + 'static) {
        // A forked child could find the lock held for good, and then keeps the memory for good.
        match STRANDED.try_lock_for(Duration::from_secs(1)) {
            Some(mut stranded) => stranded.push((self.share(), Box::new(memory))),
            None => mem::forget(memory),
        }
    }
}

/// Frees the memory whose peers have left.
pub(super) fn sweep() {
    // A forked child could find the lock held for good.
    let Some(mut stranded) = STRANDED.try_lock() else {
        return;
    };
    let free = Vec::from_iter(stranded.extract_if(.., |(peer, _)| peer.has_left()));
    // An adopted value runs its owner's code when dropped, so the lock goes first.
    drop((stranded, free));
}
