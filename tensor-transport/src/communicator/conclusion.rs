//! A communicator's result, which reaches even the members that were away when it was made.

use std::sync::Arc;

use super::Communicator;
use crate::{Result, limits};

impl Communicator {
    /// Makes `bytes` the communicator's conclusion, unless it has one. Every member passes that on
    /// to those it is connected to, and to those that connect later, even after it has left. Members
    /// that conclude must give the same bytes.
    ///
    /// # Errors
    /// If they are more than [`MESSAGE_LIMIT`](Self::MESSAGE_LIMIT).
    pub fn conclude(&self, bytes: &[u8]) -> Result<()> {
        limits::check(
            "a message's length in bytes",
            bytes.len(),
            Self::MESSAGE_LIMIT,
        )?;
        self.with_state(|mut state| state.conclude(bytes));
        Ok(())
    }

    /// What a member has [concluded](Self::conclude). Its arrival is an [event](Self::wake_at).
    pub fn conclusion(&self) -> Option<Arc<[u8]>> {
        let mut engine = self.node.driver().lock().ok()?;
        engine.communicator(self.slot).conclusion()
    }
}
