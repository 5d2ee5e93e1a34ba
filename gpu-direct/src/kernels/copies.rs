//! Many copies in one launch.

use std::ffi::c_void;

use mr_registry::device::CopyRange;

use super::table::Table;
use crate::driver::address;
use crate::{Error, Gpu, Result};

/// The copies that go with a launch.
const INLINE: usize = 64;
/// The bytes that a thread moves at a time.
const UNIT: usize = 16;

/// The source, the target, the length, and the units of all earlier copies.
type Entry = [u64; 4];

#[repr(C)]
struct Copies {
    units: u64,
    count: u64,
    table: u64,
    entries: [Entry; INLINE],
}

impl Gpu {
    /// Carries out copies of any length and alignment in one launch, in no order.
    ///
    /// With more than 64, the call blocks until they are done. If there is no pinned memory for their
    /// list, they take a launch for each 64.
    ///
    /// # Errors
    /// [`Error::Launch`] if an address is null, and [`Error::Driver`] if the kernel cannot be
    /// started. A call that blocks can also fail as
    /// [`Stream::synchronize`](crate::Stream::synchronize) does.
    ///
    /// # Safety
    /// See [`kernels`](super). Sources may overlap each other.
    pub unsafe fn copy_many(&self, stream: *mut c_void, copies: &[CopyRange]) -> Result<()> {
        let mut table = self.table_for(copies);
        // SAFETY: passed on to the caller. The table is kept until the stream is idle, even if that is late.
        unsafe {
            let started = self.start_copy_many(stream, copies, table.as_mut());
            match copies.len() > INLINE {
                true => started.and(self.synchronize(stream)),
                false => started,
            }
        }
    }

    /// `None` if the list needs no table, or there is no room for one.
    pub(crate) fn table_for(&self, copies: &[CopyRange]) -> Option<Table> {
        let words = (copies.len() > INLINE).then_some(copies.len() * size_of::<Entry>() / 8)?;
        Table::new(self, words).ok()
    }

    /// Never blocks.
    ///
    /// # Safety
    /// As [`copy_many`](Self::copy_many). The table is for these copies, and outlasts the stream's work.
    pub(crate) unsafe fn start_copy_many(
        &self,
        stream: *mut c_void,
        copies: &[CopyRange],
        mut table: Option<&mut Table>,
    ) -> Result<()> {
        if (copies.iter()).any(|it| it.len > 0 && (it.from.is_null() || it.to.is_null())) {
            return Err(Error::Launch("an array is null"));
        }
        for copies in copies.chunks(if table.is_some() { usize::MAX } else { INLINE }) {
            let mut arguments = Copies {
                units: 0,
                count: 0,
                table: 0,
                entries: [[0; 4]; INLINE],
            };
            let entries = copies.iter().filter(|it| it.len > 0).map(|it| {
                let entry = [
                    address(it.from),
                    address(it.to),
                    it.len as u64,
                    arguments.units,
                ];
                arguments.count += 1;
                arguments.units += it.len.div_ceil(UNIT) as u64;
                entry
            });
            if let Some(table) = &mut table {
                // SAFETY: the caller keeps the table, and with one there is only this round.
                arguments.table = unsafe { table.fill(self, stream, entries.flatten()) }?;
            } else {
                (arguments.entries.iter_mut().zip(entries)).for_each(|(slot, entry)| *slot = entry);
            }
            // SAFETY: the caller vouches for the stream and the memory.
            unsafe {
                self.launch(
                    stream,
                    c"copy_many",
                    arguments.units as usize,
                    &mut arguments,
                )
            }?;
        }
        Ok(())
    }
}
