//! What it takes to put the host's work in the order of a user's stream.
//!
//! While a stream waits, any CUDA call of the process may block behind it. So the host's side of a
//! wait is only loads and stores.

mod chain;
mod mailbox;

pub use self::chain::Chain;
pub use self::mailbox::{Letter, Mailbox};
