//! Whether a waiting thread has its core to itself, and so may spin.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use cm_endpoint::Cores;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// A yield that takes this long has let another thread run.
const CONTESTED_YIELD: Duration = Duration::from_micros(2);
/// After so many in a row, the thread tries another core.
const YIELDS_BEFORE_MOVING: u32 = 4;

pub(super) struct Crowding {
    own: Cores,
    /// A container's share of processor time, in cores.
    quota: usize,
    /// What [`lacks_cores`](Self::lacks_cores) last said.
    is_crowded: AtomicBool,
    /// How many yields in a row have let another thread run. It may be the peer, whom spinning
    /// holds up.
    contested_yields: AtomicU32,
}

impl Crowding {
    pub fn new() -> Self {
        let own = Cores::allowed();
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            own,
            quota: if usable < own.count() {
                usable
            } else {
                usize::MAX
            },
            is_crowded: AtomicBool::new(false),
            contested_yields: AtomicU32::new(0),
        }
    }

    /// A rank that its launcher has bound to one core does not compete with those on other cores.
    fn is_oversubscribed(&self, waiters: usize, (neighbours, theirs): (usize, Cores)) -> bool {
        waiters > self.own.count()
            || waiters + neighbours > self.own.union(theirs).count().min(self.quota)
    }

    /// Whether spinning would hold up another thread.
    pub fn lacks_cores(&self, waiters: usize, neighbours: (usize, Cores)) -> bool {
        let lacks =
            self.is_oversubscribed(waiters, neighbours) || self.contested_yields.load(Relaxed) > 0;
        self.is_crowded.store(lacks, Relaxed);
        lacks
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }

    /// Offers the core to other threads, and returns the time afterwards.
    pub fn offer_core(&self, waiters: usize, neighbours: (usize, Cores)) -> Instant {
        let before = Instant::now();
        std::thread::yield_now();
        let now = Instant::now();
        let contested = match now - before > CONTESTED_YIELD {
            true => self.contested_yields.load(Relaxed).saturating_add(1),
            false => 0,
        };
        self.contested_yields.store(contested, Relaxed);
        // Moves get rarer while they do not help. The coin keeps two ranks from moving together.
        let coin = (now - before).subsec_nanos().count_ones().is_multiple_of(2);
        if contested >= YIELDS_BEFORE_MOVING
            && contested.is_power_of_two()
            && !self.is_oversubscribed(waiters, neighbours)
            && coin
            && let Err(error) = move_to_another_core()
        {
            tracing::debug!(%error, "cannot move to another core");
        }
        now
    }
}

/// Ranks that have woken each other often share a core, and the kernel is slow to part threads
/// that yield. The thread's affinity ends as it was.
fn move_to_another_core() -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    if allowed.count() > 1 {
        let mut others = allowed;
        others.unset(sched_getcpu());
        sched_setaffinity(None, &others)?;
        sched_setaffinity(None, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(bits: u8) -> Cores {
        postcard::from_bytes(&[bits]).unwrap()
    }

    #[test]
    fn ranks_lack_cores_only_if_their_bindings_together_have_too_few() {
        // This rank's cores, its waiters, the other ranks, their cores, the quota, and the answer.
        for (own, waiters, others, theirs, quota, lacks) in [
            (0b01, 1, 1, 0b10, usize::MAX, false),
            (0b01, 1, 1, 0b01, usize::MAX, true),
            (0b01, 2, 1, 0b1110, usize::MAX, true),
            (0b11, 1, 1, 0b11, usize::MAX, false),
            (0b11, 1, 3, 0b11, usize::MAX, true),
            (0b1111, 1, 3, 0b1111, 2, true),
        ] {
            let crowding = Crowding {
                own: cores(own),
                quota,
                ..Crowding::new()
            };
            assert_eq!(
                crowding.lacks_cores(waiters, (others, cores(theirs))),
                lacks
            );
            assert_eq!(crowding.is_crowded(), lacks);
        }
    }

    #[test]
    fn a_move_leaves_the_affinity_as_it_was() {
        let before = sched_getaffinity(None).unwrap();
        move_to_another_core().unwrap();
        assert!(sched_getaffinity(None).unwrap() == before);
    }
}
