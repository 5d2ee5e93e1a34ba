//! The threads that grow the pool and register memory. Each lasts for one job.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Shared;
use crate::engine::MemoryJob;

/// Jobs from this size have a queue of their own, so that no short one waits behind them.
const LONG_BYTES: usize = 64 << 20;

/// Each queue does one job at a time, since the room that one makes often serves the next.
#[derive(Default)]
pub(super) struct Jobs([Queue; 2]);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<MemoryJob>,
    is_busy: bool,
}

fn queue_of(job: &MemoryJob) -> usize {
    usize::from(job.bytes >= LONG_BYTES)
}

impl Jobs {
    /// Takes new jobs in, and gives those that are to start now.
    pub fn admit(&mut self, new: impl Iterator<Item = MemoryJob>) -> [Option<MemoryJob>; 2] {
        new.for_each(|job| self.0[queue_of(&job)].waiting.push_back(job));
        self.0.each_mut().map(|queue| {
            let job = (!queue.is_busy).then(|| queue.waiting.pop_front())??;
            queue.is_busy = true;
            Some(job)
        })
    }

    pub fn has_startable(&self) -> bool {
        (self.0.iter()).any(|queue| !queue.is_busy && !queue.waiting.is_empty())
    }
}

/// The engine is unlocked.
pub(super) fn start(shared: &Weak<Shared>, job: MemoryJob) {
    let job = Arc::new(Mutex::new(Some(job)));
    let shared = shared.clone();
    let run = move || {
        let Some(job) = job.lock().take() else { return };
        let (queue, prepared) = (queue_of(&job), (job.run)());
        if let Some(shared) = shared.upgrade() {
            let mut engine = shared.lock_quietly();
            (engine.is_dirty, engine.state.jobs.0[queue].is_busy) = (true, false);
            engine.prepared(prepared);
            engine.wake_others();
        }
    };
    let thread = std::thread::Builder::new().name("tensorverbs-mem".into());
    if let Err(error) = thread.spawn(run.clone()) {
        tracing::debug!(%error, "no thread to prepare memory; this one does it");
        run();
    }
}
