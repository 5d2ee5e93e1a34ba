//! Many jobs in one launch. Their arguments reach the device as a table, in the launch's stream.

use std::ffi::{CStr, c_void};

use super::DType;
use super::table::Table;
use crate::{Error, Gpu, Result};

/// The threads that share a tile, which is the most that they do of one job at a time.
const TILE_THREADS: usize = 256;
/// A tile's size in the job's narrowest array.
const TILE_BYTES: usize = 16 << 10;

#[repr(C)]
struct Arguments {
    units: u64,
    jobs: u64,
    table: u64,
}

/// Jobs for one kernel. Each has some units of work, which are numbered through all of them.
#[derive(Default)]
pub(super) struct Batch {
    kernel: Option<&'static CStr>,
    /// For each job, its first unit and then its arguments.
    entries: Vec<u64>,
    /// Arguments whose number varies.
    lists: Vec<u64>,
    jobs: usize,
    units: usize,
}

/// The twin of a kernel's structure of arguments.
///
/// # Safety
/// All its fields have a size and an alignment of 8 bytes, so that it has no padding.
pub(super) unsafe trait Job {}

impl Batch {
    pub fn push<J: Job>(&mut self, kernel: &'static CStr, units: usize, job: &J) -> Result<()> {
        if *self.kernel.get_or_insert(kernel) != kernel {
            return Err(Error::Launch("the arrays of one launch differ in type"));
        }
        if units > 0 {
            // SAFETY: a job is whole words, with no padding.
            let words =
                unsafe { std::slice::from_raw_parts((&raw const *job).cast(), size_of::<J>() / 8) };
            self.entries.push(self.units as u64);
            self.entries.extend_from_slice(words);
            self.jobs += 1;
            self.units += units;
        }
        Ok(())
    }

    /// Adds a list for a job, and gives its offset in bytes among the lists.
    pub fn push_list(&mut self, words: impl Iterator<Item = u64>) -> u64 {
        let offset = size_of_val(&self.lists[..]);
        self.lists.extend(words);
        offset as u64
    }

    /// Adds a job that works on `count` elements, whose narrowest array has the type `element`.
    pub fn push_tiled(
        &mut self,
        kernel: &'static CStr,
        element: DType,
        count: usize,
        job: &impl Job,
    ) -> Result<()> {
        self.push(
            kernel,
            count.div_ceil(TILE_BYTES / element.size()) * TILE_THREADS,
            job,
        )
    }

    /// Launches the kernel, has `then` add to the stream, and waits once for all of it.
    ///
    /// # Safety
    /// The jobs are the kernel's, and the conditions in the [module's documentation](super) hold.
    pub unsafe fn run(
        self,
        gpu: &Gpu,
        stream: *mut c_void,
        then: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(kernel) = self.kernel.filter(|_| self.units > 0) else {
            return Ok(());
        };
        mr_registry::device::late::check()?;
        let mut table = Table::new(gpu, self.entries.len() + self.lists.len())?;
        let words = self.entries.into_iter().chain(self.lists);
        // SAFETY: the caller vouches for the stream and the arrays. The table is kept until the
        // stream is idle, even if that is late.
        unsafe {
            let started = table.fill(gpu, stream, words).and_then(|table| {
                let mut arguments = Arguments {
                    units: self.units as u64,
                    jobs: self.jobs as u64,
                    table,
                };
                gpu.launch(stream, kernel, self.units, &mut arguments)?;
                then()
            });
            started.and(gpu.synchronize(stream))
        }
    }
}
