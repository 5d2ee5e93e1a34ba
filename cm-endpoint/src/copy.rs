//! Copies of memory that another core has just used, or that no cache can hold.
//!
//! `rep movsb` overwrites a line without fetching it, which no loop can. But AMD's cores before Zen 5
//! wait for each line in turn, and are ten times slower if the target is 1 to 31 bytes ahead of the
//! source within a page, as `malloc`'s memory is of the pool's. `memcpy` knows neither.

use std::marker::PhantomData;

pub(crate) const CACHE_LINE: usize = 64;

/// From this size, a buffer and its source outgrow a last-level cache. Writing past the cache then
/// saves reading each line before it is overwritten.
const UNCACHED_BYTES: usize = 32 << 20;

/// Copies parts of one buffer. Other cores may be told of the bytes once it is dropped.
#[derive(Debug)]
pub struct Copier {
    skips_cache: bool,
    /// A fence orders only the stores of its own core.
    _one_thread: PhantomData<*const ()>,
}

impl Copier {
    /// For a buffer of `whole` bytes.
    #[inline]
    pub fn new(whole: usize) -> Self {
        Self::skipping_cache(whole >= UNCACHED_BYTES)
    }

    /// Through the cache or past it, whatever the size.
    pub(crate) fn skipping_cache(skips_cache: bool) -> Self {
        Self {
            skips_cache,
            _one_thread: PhantomData,
        }
    }

    /// # Safety
    /// As [`copy_part`]. Nothing touches the target again while the copier lives.
    #[inline]
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if len >= x86::SHORTEST && from.addr().abs_diff(to.addr()) >= len {
            // SAFETY: passed on to the caller. The ranges are apart, and the drop fences.
            return unsafe { x86::copy(from, to, len, self.skips_cache) };
        }
        // SAFETY: passed on to the caller.
        unsafe { to.copy_from(from, len) }
    }
}

impl Drop for Copier {
    #[inline]
    fn drop(&mut self) {
        if self.skips_cache {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 CPU has the instruction.
            unsafe {
                std::arch::x86_64::_mm_sfence()
            };
        }
    }
}

/// Copies `len` bytes, which are a part of a buffer of `whole` bytes.
///
/// # Safety
/// As [`std::ptr::copy`], and the source is initialised.
#[inline]
pub unsafe fn copy_part(from: *const u8, to: *mut u8, len: usize, whole: usize) {
    // SAFETY: passed on to the caller.
    unsafe { Copier::new(whole).copy(from, to, len) }
}

/// Asks for the first lines of the `len` bytes at `start`, which are about to be read.
#[inline]
pub fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..len.min(x86::AHEAD)).step_by(CACHE_LINE) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(at).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}

/// As `to.copy_from_slice(from)`.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn copy_slice(from: &[u8], to: &mut [u8]) {
    copy_slice_of(from, to, from.len());
}

/// As [`copy_slice`], to a part of a buffer of `whole` bytes.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn copy_slice_of(from: &[u8], to: &mut [u8], whole: usize) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both have this length.
    unsafe { copy_part(from.as_ptr(), to.as_mut_ptr(), to.len(), whole) }
}

/// As `to.extend_from_slice(from)`.
#[inline]
pub fn append(from: &[u8], to: &mut Vec<u8>) {
    to.reserve(from.len());
    // SAFETY: the room is reserved, and filled before it counts.
    unsafe {
        copy_part(from.as_ptr(), to.as_mut_ptr().add(to.len()), from.len(), 0);
        to.set_len(to.len() + from.len());
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    use super::CACHE_LINE;

    pub const SHORTEST: usize = 1024;
    /// How far ahead lines are asked for: about as many as a core can have on their way.
    pub const AHEAD: usize = 1024;

    /// Below this, its start costs more than it saves.
    const SHORTEST_MOVSB: usize = 2048;
    const ZEN_5: u32 = 0x1a;

    #[derive(Clone, Copy)]
    enum Way {
        Memcpy,
        Loop,
        Movsb,
    }

    #[allow(unused_unsafe, reason = "it is safe in later versions of Rust")]
    static WAY: LazyLock<Way> = LazyLock::new(|| {
        // SAFETY: every x86-64 CPU has the instruction.
        let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        match vendor.to_le_bytes() == *b"Auth" && is_x86_feature_detected!("avx2") {
            true if family >= ZEN_5 => Way::Movsb,
            true => Way::Loop,
            false => Way::Memcpy,
        }
    });

    /// # Safety
    /// As [`std::ptr::copy_nonoverlapping`], with an initialised source of at least [`SHORTEST`]
    /// bytes. With `skips_cache`, a store fence comes before any other use of the target.
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize, skips_cache: bool) {
        // SAFETY: passed on to the caller. The loop is only chosen with AVX2.
        unsafe {
            match *WAY {
                _ if skips_cache => past_the_cache(from, to, len),
                Way::Movsb if len >= SHORTEST_MOVSB => movsb(from, to, len),
                Way::Loop | Way::Movsb => ahead_of_misses(from, to, len),
                Way::Memcpy => to.copy_from_nonoverlapping(from, len),
            }
        }
    }

    pub(super) unsafe fn movsb(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: it touches only the two ranges, and the ABI keeps the direction flag clear.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") len => _,
                options(nostack, preserves_flags),
            )
        };
    }

    /// Copies the two ends, and calls `line` with the offset of each whole line of the target.
    #[inline(always)]
    unsafe fn by_lines(from: *const u8, to: *mut u8, len: usize, line: impl Fn(usize)) {
        let first = to.addr().wrapping_neg() % CACHE_LINE;
        let last = len - (len - first) % CACHE_LINE;
        // SAFETY: it lies within `len`, which is longer than a line.
        unsafe { to.copy_from_nonoverlapping(from, first) };
        for index in 0..(last - first) / CACHE_LINE {
            line(first + index * CACHE_LINE);
        }
        // SAFETY: so does this.
        unsafe {
            to.add(last)
                .copy_from_nonoverlapping(from.add(last), len - last)
        };
    }

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn ahead_of_misses(from: *const u8, to: *mut u8, len: usize) {
        // Asking for the source's lines too would slow the hardware's own prefetching of them.
        let ask_for = |at: usize| {
            let line = to.wrapping_add(at);
            // SAFETY: a prefetch never faults. This one takes the line from other cores, for writing.
            unsafe {
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            };
        };
        (0..AHEAD).step_by(CACHE_LINE).for_each(ask_for);
        // SAFETY: each line lies within both ranges, and is aligned in the target.
        unsafe {
            by_lines(from, to, len, |at| {
                // Lines past the end may be in another core's use.
                if at + AHEAD < len {
                    ask_for(at + AHEAD);
                }
                let line = from.add(at).cast::<[__m256i; 2]>().read_unaligned();
                let target = to.add(at).cast::<__m256i>();
                // Volatile, or the compiler would turn the loop back into `memcpy`.
                target.write_volatile(line[0]);
                target.add(1).write_volatile(line[1]);
            });
        }
    }

    unsafe fn past_the_cache(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each line lies within both ranges, and is aligned in the target.
        unsafe {
            by_lines(from, to, len, |at| {
                let line = from.add(at).cast::<[__m128i; 4]>().read_unaligned();
                for (index, part) in line.into_iter().enumerate() {
                    _mm_stream_si128(to.add(at).cast::<__m128i>().add(index), part);
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_copies_exactly_its_range_at_any_alignment() {
        let mut ways: Vec<unsafe fn(*const u8, *mut u8, usize)> = vec![
            // SAFETY: the same contract.
            |from, to, len| unsafe { copy_part(from, to, len, len) },
            // SAFETY: the same contract.
            |from, to, len| unsafe { copy_part(from, to, len, UNCACHED_BYTES) },
        ];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            ways.push(x86::ahead_of_misses);
            ways.push(x86::movsb);
        }
        let source = Vec::from_iter((0..5000).map(|at| (at % 251) as u8));
        for way in ways {
            for (start, len) in (0..70).flat_map(|start| [1024, 1087, 4096].map(|it| (start, it))) {
                let mut target = vec![255; 5000];
                // SAFETY: both ranges lie in their vectors.
                unsafe { way(source[3..].as_ptr(), target[start..].as_mut_ptr(), len) };
                let mut expected = vec![255; 5000];
                expected[start..][..len].copy_from_slice(&source[3..][..len]);
                assert!(target == expected, "{len} bytes at {start}");
            }
        }
    }
}
