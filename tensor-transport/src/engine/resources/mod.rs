//! What the protocols share. Each part owns its state, and none knows of any protocol.

mod aborts;
mod connections;
mod exposures;
mod signals;
mod windows;

use std::time::Instant;

use cm_endpoint::VecPool;
use mr_registry::Pool;

use self::aborts::Aborts;
use self::connections::Connections;
pub use self::connections::LinkReport;
pub(crate) use self::connections::{Dial, FlushMarks, Watch};
use self::exposures::Exposures;
pub(crate) use self::exposures::Permission;
use self::signals::Signals;
pub(crate) use self::signals::{Deferred, MemoryJob, WaitKey};
use self::windows::Windows;
use crate::Peer;

pub(crate) struct Resources {
    pub own: Peer,
    pub pool: Pool,
    /// The latest time that the engine has been handed.
    pub now: Instant,
    pub links: Connections,
    pub exposures: Exposures,
    pub windows: Windows,
    pub aborts: Aborts,
    pub signals: Signals,
    /// So that messages cost no allocation.
    pub buffers: VecPool<u8>,
}

impl Resources {
    pub fn new(own: Peer, pool: Pool, watch: Watch, now: Instant) -> Self {
        Self {
            own,
            pool,
            now,
            links: Connections::new(watch),
            exposures: Exposures::default(),
            windows: Windows::default(),
            aborts: Aborts::default(),
            signals: Signals::of(own.incarnation),
            buffers: VecPool::new(0),
        }
    }
}
