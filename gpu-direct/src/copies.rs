//! Copies in a GPU's own queues.
//!
//! Pageable memory goes through two pinned chunks in turn, so that the host's copy overlaps the
//! device's. The driver would stage it too, but may wait for other streams to do so.

use std::ops::Range;
use std::slice;

use mr_registry::device::{CopyKind, CopyRange};
use mr_registry::{Buffer, Location};

use crate::driver::{enqueue_copy, sys};
use crate::kernels::Table;
use crate::pin::Pin;
use crate::{Error, Gpu, Result};

/// Two of these take half of the staging pool's first slab.
const CHUNK: usize = 512 << 10;

/// The chunks of `len` bytes, each with its offset in the staging buffer.
fn chunks(len: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let starts = (0..len).step_by(CHUNK);
    starts.map(move |start| (start..len.min(start + CHUNK), start % (2 * CHUNK)))
}

impl Gpu {
    /// Copies `from` into a buffer of the same length on this GPU, and returns when that is done.
    /// It is not ordered after any stream of the caller's.
    ///
    /// # Errors
    /// [`Error::Elsewhere`] if the buffer is not on this GPU, [`Error::Length`] if the lengths
    /// differ, [`Error::ReadOnly`] if it is not writable, and [`Error::Driver`] if the copy fails.
    /// It times out as [`Stream::synchronize`](crate::Stream::synchronize) does.
    pub fn upload(&self, from: &[u8], to: &mut Buffer) -> Result<()> {
        self.check_holds(to)?;
        check_lengths(from.len(), to.len())?;
        if !to.is_writable() {
            return Err(Error::ReadOnly);
        }
        // SAFETY: both are borrowed for the whole copy, and have this length.
        unsafe {
            self.copy_now(
                CopyKind::HostToDevice,
                from.as_ptr(),
                to.as_mut_ptr(),
                from.len(),
            )
        }
    }

    /// Copies a buffer on this GPU into `to`, of the same length, and returns when that is done.
    /// It is not ordered after any stream of the caller's.
    ///
    /// # Errors
    /// [`Error::Elsewhere`] if the buffer is not on this GPU, [`Error::Length`] if the lengths
    /// differ, and [`Error::Driver`] if the copy fails.
    /// It times out as [`Stream::synchronize`](crate::Stream::synchronize) does.
    pub fn download(&self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.check_holds(from)?;
        check_lengths(from.len(), to.len())?;
        let store =
            |offset: usize, bytes: &[u8]| to[offset..][..bytes.len()].copy_from_slice(bytes);
        // SAFETY: the buffer is borrowed. Even a pinned slice is staged, since a copy that is late
        // would write it after its borrow.
        unsafe { self.read_staged(from.as_ptr(), from.len(), store) }
    }

    pub(crate) fn check_holds(&self, buffer: &Buffer) -> Result<()> {
        let (expected, actual) = (self.id(), buffer.location());
        match actual == Location::Device(expected) {
            true => Ok(()),
            false => Err(Error::Elsewhere { expected, actual }),
        }
    }

    /// Puts the copies behind one event, and gives its number.
    ///
    /// # Safety
    /// As for [`Device::start_copies`](mr_registry::device::Device::start_copies).
    pub(crate) unsafe fn start(&self, kind: CopyKind, ranges: &[CopyRange]) -> Result<u64> {
        let queue = &self.0.queues[kind];
        if kind != CopyKind::DeviceToDevice || ranges.len() == 1 {
            // SAFETY: the caller vouches for the ranges, and the queue for its stream.
            return queue.start(|stream| unsafe {
                (ranges.iter())
                    .try_for_each(|it| enqueue_copy(stream, kind, it.from, it.to, it.len))
            });
        }
        let mut table = self.table_for(ranges);
        // SAFETY: as above. The queue keeps the table, or else has failed and stopped touching memory.
        let launch = |stream: sys::CUstream| unsafe {
            self.start_copy_many(stream.cast(), ranges, table.as_mut())
        };
        let number = queue.start(launch)?;
        queue.keep_until(
            number,
            table.into_iter().flat_map(Table::into_buffers).collect(),
        );
        Ok(number)
    }

    /// # Safety
    /// As for [`Device::copy`](mr_registry::device::Device::copy).
    pub(crate) unsafe fn copy_now(
        &self,
        kind: CopyKind,
        from: *const u8,
        to: *mut u8,
        len: usize,
    ) -> Result<()> {
        let pin = match kind {
            CopyKind::HostToDevice => Pin::covering(from, len),
            CopyKind::DeviceToHost => Pin::covering(to, len),
            CopyKind::DeviceToDevice => None,
        };
        // SAFETY: the caller vouches for the ranges until the copy is done, which is before this
        // returns. Host memory is given to the device only while it is pinned.
        unsafe {
            match (kind, &pin) {
                (CopyKind::HostToDevice, None) => self.write_staged(from, to, len),
                (CopyKind::DeviceToHost, None) => self.read_staged(from, len, |offset, bytes| {
                    to.add(offset)
                        .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                }),
                _ => self.0.queues[kind].wait(self.start(kind, &[CopyRange { from, to, len }])?),
            }
        }
    }

    /// # Safety
    /// `from` is host memory and `to` the device's, both valid for `len` bytes.
    unsafe fn write_staged(&self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        let mut staging = self.staging_pool().alloc(len.min(2 * CHUNK))?;
        let queue = &self.0.queues[CopyKind::HostToDevice];
        let (mut older, mut newer) = (0, 0);
        for (chunk, offset) in chunks(len) {
            queue.wait(older)?;
            older = newer;
            // SAFETY: the last copy from this half is done. The buffer outlives the new one, which
            // is waited for unless the queue fails, and that drains it or keeps the buffer.
            newer = unsafe {
                let half = staging.as_mut_ptr().add(offset);
                half.copy_from_nonoverlapping(from.add(chunk.start), chunk.len());
                let (to, len) = (to.wrapping_add(chunk.start), chunk.len());
                self.start(
                    CopyKind::HostToDevice,
                    &[CopyRange {
                        from: half,
                        to,
                        len,
                    }],
                )
            }?;
        }
        queue.wait(newer)
    }

    /// Shows `visit` each chunk of the device's memory in order, with its offset. It must not panic.
    ///
    /// # Safety
    /// The range is valid, and nothing writes it.
    pub(crate) unsafe fn read_staged(
        &self,
        from: *const u8,
        len: usize,
        mut visit: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let mut staging = self.staging_pool().alloc(len.min(2 * CHUNK))?;
        let mut finish = |(number, chunk, half): (u64, Range<usize>, *mut u8)| {
            self.0.queues[CopyKind::DeviceToHost].wait(number)?;
            // SAFETY: the copy to this half is done, and the next has not started.
            visit(chunk.start, unsafe {
                slice::from_raw_parts(half, chunk.len())
            });
            Ok(())
        };
        let mut running = None;
        for (chunk, offset) in chunks(len) {
            let half = staging.as_mut_ptr().wrapping_add(offset);
            let range = CopyRange {
                from: from.wrapping_add(chunk.start),
                to: half,
                len: chunk.len(),
            };
            // SAFETY: this half has been visited. The buffer outlives the copy, which is waited for
            // unless the queue fails, and that drains it or keeps the buffer.
            let number = unsafe { self.start(CopyKind::DeviceToHost, &[range]) }?;
            running
                .replace((number, chunk, half))
                .map_or(Ok(()), &mut finish)?;
        }
        running.map_or(Ok(()), finish)
    }
}

fn check_lengths(from: usize, to: usize) -> Result<()> {
    match from == to {
        true => Ok(()),
        false => Err(Error::Length { from, to }),
    }
}
