//! Whether a core is free to sum buckets during the backward pass.
//!
//! An early sum is a second pass through memory. Within one host, cores do all of it, so it pays
//! only on a core that would be idle. The bits are the same either way, so each rank decides alone.

use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::group::CompoundCall;
use crate::{ReduceOp, Result};

/// A shorter pass is over before the background thread takes up the work.
const SHORTEST_PASS: Duration = Duration::from_millis(1);
/// How much of a core must be idle.
const MARGIN: f64 = 0.25;
const MOST_PATIENCE: u32 = 63;

pub(super) struct Headroom {
    /// This rank's share of the host's cores.
    cores: f64,
    buckets: usize,
    /// How many of them are marked.
    full: usize,
    /// When the first was, and the processor time by then.
    start: Option<(Instant, Option<Duration>)>,
    /// Reading the processor time is a system call, which short passes are spared.
    was_long: bool,
    verdict: Verdict,
}

impl Headroom {
    /// It is a collective.
    pub fn new(call: &mut CompoundCall<'_>, ranks: usize, buckets: usize) -> Result<Self> {
        Ok(Self {
            cores: share_of_cores(call, ranks)?,
            buckets,
            full: 0,
            start: None,
            was_long: true,
            verdict: Verdict::default(),
        })
    }

    /// Whether the bucket that has just been marked is to be summed early. Nothing can hide the last.
    pub fn admits_next(&mut self) -> bool {
        self.full += 1;
        if self.full == self.buckets {
            return false;
        }
        let now = || (Instant::now(), self.was_long.then(processor_time));
        self.start.get_or_insert_with(now);
        !self.verdict.is_crowded
    }

    /// Judges the coming passes by the one that has ended.
    pub fn end_pass(&mut self) {
        self.full = 0;
        let Some((start, used)) = self.start.take() else {
            return;
        };
        let (time, was_crowded) = (start.elapsed(), self.verdict.is_crowded);
        self.was_long = time >= SHORTEST_PASS;
        let busy = (used.filter(|_| self.was_long))
            .map(|it| processor_time().saturating_sub(it).div_duration_f64(time));
        (self.verdict).revise(busy.is_none_or(|busy| busy + MARGIN > self.cores));
        if self.verdict.is_crowded != was_crowded {
            let (cores, overlaps) = (self.cores, was_crowded);
            tracing::debug!(?time, ?busy, cores, overlaps, "judged the backward pass");
        }
    }
}

/// The sums themselves may be what fills the spare core, and only a pass without them can tell. Such
/// passes get rarer while they find the core idle.
#[derive(Default)]
struct Verdict {
    is_crowded: bool,
    /// How many crowded passes are yet to be overlooked.
    overlooks: u32,
    /// What that will start from next time.
    patience: u32,
}

impl Verdict {
    fn revise(&mut self, looks_crowded: bool) {
        match (self.is_crowded, looks_crowded) {
            (false, false) => {}
            (false, true) if self.overlooks > 0 => self.overlooks -= 1,
            (false, true) => self.is_crowded = true,
            (true, true) => self.patience = 0,
            (true, false) => {
                (self.is_crowded, self.overlooks) = (false, self.patience);
                self.patience = MOST_PATIENCE.min(2 * self.patience + 1);
            }
        }
    }
}

/// A launcher may have bound each rank to cores of its own, and a container may have a quota.
fn share_of_cores(call: &mut CompoundCall<'_>, ranks: usize) -> Result<f64> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut of_any: [u8; CpuSet::MAX_CPU] = std::array::from_fn(|it| allowed.is_set(it).into());
    call.all_reduce(&mut of_any, ReduceOp::Or)?;
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let shared = match usable == allowed.count() as usize {
        true => of_any.iter().filter(|&&it| it != 0).count(),
        false => usable,
    };
    Ok((shared as f64 / ranks as f64).min(usable as f64))
}

/// Of all this process's threads.
fn processor_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 200 passes overlap, if `looks_crowded` is given a pass's number and whether it does.
    fn overlapping(looks_crowded: impl Fn(usize, bool) -> bool) -> usize {
        let mut verdict = Verdict::default();
        let overlaps = |&pass: &usize| {
            let overlaps = !verdict.is_crowded;
            verdict.revise(looks_crowded(pass, overlaps));
            overlaps
        };
        (0..200).filter(overlaps).count()
    }

    #[test]
    fn passes_overlap_for_as_long_as_a_core_is_spare() {
        assert_eq!(overlapping(|_, _| false), 200);
        assert_eq!(overlapping(|_, _| true), 1);
        assert_eq!(overlapping(|pass, _| pass < 100), 100);
        // One pass that is measured wrongly costs one pass.
        assert_eq!(overlapping(|pass, _| pass != 50), 2);
        // The sums fill the spare core.
        assert_eq!(overlapping(|_, overlaps| overlaps), 192);
    }
}
