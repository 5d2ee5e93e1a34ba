//! Moments that several processes can compare, and the processor time of this one.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap()
}

/// Notes the present moment in this file.
pub fn mark(file: &Path) {
    fs::write(file, read(ClockId::Monotonic).as_nanos().to_string()).unwrap();
}

#[track_caller]
pub fn assert_within(limit: Duration, of_mark: &Path) {
    let now = read(ClockId::Monotonic);
    let marked = fs::read_to_string(of_mark).unwrap().parse().unwrap();
    let taken = now - Duration::from_nanos(marked);
    assert!(taken < limit, "{taken:?} after {of_mark:?}");
}

/// The part of one core that this process uses while it does `work`.
pub fn load_during(work: impl FnOnce()) -> f64 {
    let (start, before) = (Instant::now(), read(ClockId::ProcessCPUTime));
    work();
    (read(ClockId::ProcessCPUTime) - before).div_duration_f64(start.elapsed())
}
