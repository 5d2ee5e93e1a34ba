//! Looking at a group while it runs.

use tensor_transport::status::{ANSWER_TIMEOUT, Status};

use crate::{Group, Result};

impl Group {
    /// Asks every rank what it is doing, as `tensorverbs status` does. A rank that has not answered
    /// in 2 s counts as frozen.
    ///
    /// It is no collective: any thread may call it at any time, also while a call is stuck, and after
    /// the group has failed.
    ///
    /// # Errors
    /// If the process is out of descriptors, and in a forked child.
    pub fn status(&self) -> Result<Status> {
        Ok(self.shared.communicator.status(ANSWER_TIMEOUT)?)
    }
}
