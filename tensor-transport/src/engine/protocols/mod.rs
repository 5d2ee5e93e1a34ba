//! What the kinds of operation say to peers, and what they keep meanwhile.
//!
//! Each protocol owns its state and sees no other's. It is handed an operation and the
//! [resources](super::resources), and returns what has become of the operation.

pub(super) mod communicators;
pub(super) mod exports;
pub(super) mod fetches;
mod keyed_queues;
pub(super) mod launch_queue;
pub(super) mod matching;
pub(super) mod pairs;
pub(super) mod publications;
pub(super) mod topics;
