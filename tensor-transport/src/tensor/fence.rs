//! Work of the user's on a device that must be over before a tensor's memory is touched.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use mr_registry::device::{poll, timeout};
use mr_registry::{Fence, Quarantine};

use crate::ErrorKind;

/// No descriptor tells when a fence is passed, so whoever waits for one looks this often.
pub(crate) const LOOK_INTERVAL: Duration = Duration::from_micros(100);

/// The memory of tensors that were dropped while a stream still used them.
static IN_USE: Quarantine<Fences> = Quarantine::new();

/// Frees what the streams have finished with.
pub(crate) fn free_unused() {
    IN_USE.sweep(|fences| !fences.is_in_use());
}

#[derive(Clone, Default)]
pub(crate) struct Fences(Option<Arc<FenceNode>>);

struct FenceNode {
    fence: Box<dyn Fence>,
    earlier: Fences,
}

impl Fences {
    pub fn add(&mut self, fence: Box<dyn Fence>) {
        let earlier = Some(std::mem::take(self)).filter(|it| !matches!(it.are_passed(), Ok(true)));
        let earlier = earlier.unwrap_or_default();
        self.0 = Some(Arc::new(FenceNode { fence, earlier }));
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
        std::iter::successors(self.0.as_deref(), |node| node.earlier.0.as_deref())
            .map(|node| &*node.fence)
    }

    /// A device that has failed uses no memory any more, and a fence that panics counts as that.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.0.is_some() && matches!(self.are_passed(), Ok(false))
    }

    /// Keeps `memory` until the fences are passed, without waiting for that.
    pub fn outlast(self, memory: impl Send + 'static) {
        IN_USE.hold(self, memory);
    }

    #[inline]
    pub fn wait_at_most(&self, timeout: Duration) -> Result<(), ErrorKind> {
        match self.0.is_none() || poll(timeout, || self.are_passed())? {
            true => Ok(()),
            false => Err(ErrorKind::StreamLate(timeout)),
        }
    }

    /// A tensor belongs to no node, so its own calls have the timeout of the process.
    #[inline]
    pub fn synchronize(&self) -> Result<(), ErrorKind> {
        match self.0 {
            Some(_) => self.wait_at_most(timeout()),
            None => Ok(()),
        }
    }

    /// A thread asks this in the middle of the node's work, which a panic must not cut short.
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
