//! How bulk bytes go into memory that another core will read.
//!
//! The reader's core holds the lines from the last time round. If the two cores share a cache,
//! taking them back is the quickest way. Between two sockets or core complexes, going through main
//! memory is up to three times as fast. Threads move, and a virtual machine hides where they are,
//! so the writer times both ways now and then.

use std::time::Instant;

use crate::copy::{CACHE_LINE, Copier};

/// Shorter frames are over too soon to time, and mostly wait for latency.
const SHORTEST: usize = 8 * 1024;
/// A frame of this length is worth its fences, and long enough to time.
const USUAL: usize = 16 * 1024;
/// Of so many frames, one starts each way and is timed.
const PERIOD: u32 = 32;
/// Main memory also costs the reader, so the writer must gain this much.
const WORTHWHILE: f32 = 1.5;

/// Each frame costs the writer a few cache misses, but the reader starts only on a whole one. So
/// frames are long, and grow shorter as the bytes that are `left` run out.
pub(crate) fn frame_len(left: usize) -> usize {
    (left / 4).max(USUAL).next_multiple_of(CACHE_LINE)
}

#[inline]
fn copy(bytes: &[u8], room: &mut [u8], skips_cache: bool) {
    let (room, copier) = (
        &mut room[..bytes.len()],
        Copier::skipping_cache(skips_cache),
    );
    // SAFETY: both have this length, and the copier is dropped before the borrow ends.
    unsafe { copier.copy(bytes.as_ptr(), room.as_mut_ptr(), bytes.len()) }
}

/// Fills the same shared memory again and again, through the cache or past it, whichever is faster.
#[derive(Debug, Default)]
pub struct BulkWriter {
    frames: u32,
    /// The last two times for a byte, through the cache and past it. An interrupt may spoil one.
    costs: [[f32; 2]; 2],
}

impl BulkWriter {
    fn prefers_memory(&self) -> bool {
        let [cached, uncached] = self.costs.map(|[older, newer]| older.min(newer));
        uncached > 0.0 && cached > WORTHWHILE * uncached
    }

    fn note(&mut self, skips_cache: bool, cost: f32) {
        let costs = &mut self.costs[usize::from(skips_cache)];
        *costs = [costs[1], cost];
    }

    /// Copies `bytes` to the start of `room`.
    ///
    /// # Panics
    /// If they do not fit.
    #[inline]
    pub fn write(&mut self, bytes: &[u8], room: &mut [u8]) {
        if bytes.len() < SHORTEST {
            return copy(bytes, room, false);
        }
        self.frames = (self.frames + 1) % PERIOD;
        let mut timed = 0;
        if self.frames <= 1 {
            timed = USUAL.min(bytes.len());
            let (skips_cache, start) = (self.frames == 1, Instant::now());
            copy(&bytes[..timed], room, skips_cache);
            self.note(skips_cache, start.elapsed().as_secs_f32() / timed as f32);
        }
        copy(&bytes[timed..], &mut room[timed..], self.prefers_memory());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_follows_two_timings_and_not_one() {
        let mut writer = BulkWriter::default();
        let choices = [1.2, 1.2, 50.0, 1.2, 3.0, 3.0, 1.2].map(|cached| {
            writer.note(false, cached);
            writer.note(true, 1.0);
            writer.prefers_memory()
        });
        assert_eq!(choices, [false, false, false, false, false, true, false]);
    }
}
