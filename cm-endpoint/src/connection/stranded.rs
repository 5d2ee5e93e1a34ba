//! Memory whose connection is gone while a frozen peer may still write to it.

use mr_registry::Quarantine;

use crate::Straggler;

static STRANDED: Quarantine<Straggler> = Quarantine::new();

impl Straggler {
    /// Keeps `memory` for as long as the peer may write to it. It is dropped when this process
    /// makes a connection after the peer [has left](Self::has_left).
    pub fn strand(&self, memory: impl Send + 'static) {
        STRANDED.hold(self.share(), memory);
    }
}

/// Frees the memory whose peers have left.
pub(super) fn sweep() {
    STRANDED.sweep(Straggler::has_left);
}
