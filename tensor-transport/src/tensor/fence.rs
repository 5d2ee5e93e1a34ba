//! Work of the user's on a device that must be over before a tensor's memory is touched.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mr_registry::Fence;
use mr_registry::device::{poll, timeout};
use parking_lot::Mutex;

use crate::ErrorKind;

/// No descriptor tells when a fence is passed, so whoever waits for one looks this often.
pub(crate) const LOOK_INTERVAL: Duration = Duration::from_micros(100);

/// The memory of tensors that were dropped while a stream still used them.
static IN_USE: Mutex<Vec<(Fences, Box<dyn Send>)>> = Mutex::new(Vec::new());
static IS_ANY_IN_USE: AtomicBool = AtomicBool::new(false);

/// Frees what the streams have finished with. That can run its owners' code, so no lock is held.
pub(crate) fn free_unused() {
    if IS_ANY_IN_USE.load(Relaxed) {
        let mut in_use = IN_USE.lock();
        let unused = Vec::from_iter(in_use.extract_if(.., |(fences, _)| !fences.is_in_use()));
        IS_ANY_IN_USE.store(!in_use.is_empty(), Relaxed);
        drop(in_use);
        drop(unused);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Fences(Option<Arc<Link>>);

struct Link {
    fence: Box<dyn Fence>,
    earlier: Fences,
}

impl Fences {
    pub fn add(&mut self, fence: Box<dyn Fence>) {
        let earlier = Some(std::mem::take(self)).filter(|it| !matches!(it.are_passed(), Ok(true)));
        let earlier = earlier.unwrap_or_default();
        self.0 = Some(Arc::new(Link { fence, earlier }));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn merge(&mut self, other: Self) {
        if other.0.is_some() {
            self.add(Box::new(other));
        }
    }

    fn each(&self) -> impl Iterator<Item = &dyn Fence> {
        std::iter::successors(self.0.as_deref(), |link| link.earlier.0.as_deref())
            .map(|link| &*link.fence)
    }

    /// A device that has failed uses no memory any more, and a fence that panics counts as that.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.0.is_some() && matches!(self.are_passed(), Ok(false))
    }

    /// Keeps `memory` until the fences are passed, without waiting for that.
    pub fn outlast(self, memory: impl Send + 'static) {
        let mut in_use = IN_USE.lock();
        in_use.push((self, Box::new(memory)));
        IS_ANY_IN_USE.store(true, Relaxed);
    }

    pub fn wait_at_most(&self, timeout: Duration) -> Result<(), ErrorKind> {
        match poll(timeout, || self.are_passed())? {
            true => Ok(()),
            false => Err(ErrorKind::StreamLate(timeout)),
        }
    }

    /// A tensor belongs to no node, so its own calls have the timeout of the process.
    #[inline]
    pub fn settle(&self) -> Result<(), ErrorKind> {
        match self.0 {
            Some(_) => self.wait_at_most(timeout()),
            None => Ok(()),
        }
    }

    /// The engine asks this in the middle of its own work, which a panic must not cut short.
    pub fn are_passed(&self) -> Result<bool, ErrorKind> {
        let asked = catch_unwind(AssertUnwindSafe(|| self.is_passed()));
        Ok(asked.map_err(|_| ErrorKind::FencePanicked)??)
    }
}

impl Fence for Fences {
    fn is_passed(&self) -> mr_registry::Result<bool> {
        self.each()
            .try_fold(true, |all, fence| Ok(all && fence.is_passed()?))
    }
}
