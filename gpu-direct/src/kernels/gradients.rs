//! What is done to gradients besides summing them.

use std::ffi::c_void;

use mr_registry::device::CopyKind;

use super::DType;
use super::batch::{Batch, Job};
use super::launch::Extent;
use crate::driver::address;
use crate::{Gpu, Result};

/// The elements behind each result of [`Gpu::sum_squares`].
pub const SQUARES_PER_SUM: usize = 1024;

#[repr(C)]
struct Squares {
    extent: Extent,
    values: u64,
    sums: u64,
}

#[repr(C)]
struct CompressionJob {
    extent: Extent,
    gradients: u64,
    residuals: u64,
    rounded: u64,
}

#[repr(C)]
struct Zeroing {
    extent: Extent,
    bytes: u64,
}

// SAFETY: all their fields have 8 bytes.
unsafe impl Job for Squares {}
// SAFETY: as above.
unsafe impl Job for CompressionJob {}
// SAFETY: as above.
unsafe impl Job for Zeroing {}

/// The arguments of one [`Gpu::compress`], for [`Gpu::compress_many`].
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    /// The first gradient to read.
    pub gradients: *const f32,
    /// The first residual to read and replace.
    pub residuals: *mut f32,
    /// The first `bf16` to write.
    pub rounded: *mut u16,
    /// The number of elements in each.
    pub count: usize,
}

impl Compression {
    fn job(&self) -> Result<CompressionJob> {
        use DType::{BF16, F32};
        let (gradients, residuals) = (
            address(self.gradients.cast()),
            address(self.residuals.cast()),
        );
        let rounded = address(self.rounded.cast());
        let extent = Extent::new(
            self.count,
            [(gradients, F32), (residuals, F32), (rounded, BF16)],
        )?;
        Ok(CompressionJob {
            extent,
            gradients,
            residuals,
            rounded,
        })
    }
}

impl Gpu {
    /// Stores the sum of the squares of each [`SQUARES_PER_SUM`] floats, and of the rest. Adding
    /// those from first to last gives the total that the host computes.
    ///
    /// # Errors
    /// [`Launch`](crate::Error::Launch) if the dtype is not a float or an array is misaligned, and
    /// [`Driver`](crate::Error::Driver) if the kernel cannot be started.
    ///
    /// # Safety
    /// See [`kernels`](super). `sums` has room for `count.div_ceil(SQUARES_PER_SUM)` values.
    pub unsafe fn sum_squares(
        &self,
        stream: *mut c_void,
        element: DType,
        values: *const u8,
        count: usize,
        sums: *mut f64,
    ) -> Result<()> {
        let kernel = element.float([
            c"squares_f16",
            c"squares_bf16",
            c"squares_f32",
            c"squares_f64",
        ])?;
        let (values, sums) = (address(values), address(sums.cast()));
        // The sums are stored one at a time, so their place must not slow the loads.
        Extent::new(count, [(sums, DType::F64)])?;
        let extent = Extent::new(count, [(values, element)])?;
        let mut squares = Squares {
            extent,
            values,
            sums,
        };
        // SAFETY: the caller vouches for the stream and the arrays.
        unsafe {
            self.launch(
                stream,
                kernel,
                count.div_ceil(SQUARES_PER_SUM),
                &mut squares,
            )
        }
    }

    /// Rounds each gradient plus its residual to `bf16`, and keeps what that loses as the new
    /// residual, or 0 if that is not finite.
    ///
    /// # Errors
    /// [`Launch`](crate::Error::Launch) if an array is misaligned, and
    /// [`Driver`](crate::Error::Driver) if the kernel cannot be started.
    ///
    /// # Safety
    /// See [`kernels`](super).
    pub unsafe fn compress(
        &self,
        stream: *mut c_void,
        gradients: *const f32,
        residuals: *mut f32,
        rounded: *mut u16,
        count: usize,
    ) -> Result<()> {
        let compression = Compression {
            gradients,
            residuals,
            rounded,
            count,
        };
        let mut job = compression.job()?;
        let threads = job.extent.threads(DType::BF16);
        // SAFETY: the caller vouches for the stream and the arrays.
        unsafe { self.launch(stream, c"compress", threads, &mut job) }
    }

    /// Gives the total of the squares in each array, as the host computes it. Each array is a start
    /// and a number of elements. It makes one launch, and blocks until that is done.
    ///
    /// # Errors
    /// As [`sum_squares`](Self::sum_squares). It can also fail as
    /// [`Stream::synchronize`](crate::Stream::synchronize) does.
    ///
    /// # Safety
    /// See [`kernels`](super). The arrays may overlap.
    pub unsafe fn sum_squares_many(
        &self,
        stream: *mut c_void,
        element: DType,
        arrays: &[(*const u8, usize)],
    ) -> Result<Vec<f64>> {
        let kernel = element.float([
            c"squares_many_f16",
            c"squares_many_bf16",
            c"squares_many_f32",
            c"squares_many_f64",
        ])?;
        let pieces = |count: usize| count.div_ceil(SQUARES_PER_SUM);
        let len = size_of::<f64>() * arrays.iter().map(|it| pieces(it.1)).sum::<usize>();
        if len == 0 {
            return Ok(vec![0.0; arrays.len()]);
        }
        let (mut on_device, mut on_host) =
            (self.pool().alloc(len)?, self.staging_pool().alloc(len)?);
        let (from, to) = (on_device.as_mut_ptr(), on_host.as_mut_ptr());
        let (mut batch, mut sums) = (Batch::default(), address(from));
        for &(values, count) in arrays {
            let values = address(values);
            let extent = Extent::new(count, [(values, element)])?;
            batch.push(
                kernel,
                pieces(count),
                &Squares {
                    extent,
                    values,
                    sums,
                },
            )?;
            sums += (size_of::<f64>() * pieces(count)) as u64;
        }
        // SAFETY: the caller vouches for the stream and the arrays. Both copies of the sums are kept
        // until the stream is idle, even if that is late.
        unsafe {
            let download = || self.copy_in_stream(stream, CopyKind::DeviceToHost, from, to, len);
            batch.run(self, stream, download)?;
        }
        let (sums, _) = on_host.as_slice()?.as_chunks();
        let mut sums = sums.iter().map(|bytes| f64::from_ne_bytes(*bytes));
        let total = |&(_, count): &(_, usize)| {
            sums.by_ref()
                .take(pieces(count))
                .fold(0.0, |total, sum| total + sum)
        };
        Ok(arrays.iter().map(total).collect())
    }

    /// Does any number of [compressions](Self::compress) in one launch, and blocks until they are done.
    ///
    /// # Errors
    /// As [`compress`](Self::compress). It can also fail as
    /// [`Stream::synchronize`](crate::Stream::synchronize) does.
    ///
    /// # Safety
    /// See [`kernels`](super).
    pub unsafe fn compress_many(
        &self,
        stream: *mut c_void,
        compressions: &[Compression],
    ) -> Result<()> {
        let mut batch = Batch::default();
        for it in compressions {
            batch.push_tiled(c"compress_many", DType::BF16, it.count, &it.job()?)?;
        }
        // SAFETY: the caller vouches for the stream and the arrays.
        unsafe { batch.run(self, stream, || Ok(())) }
    }

    /// Zeroes any number of ranges in one launch, and blocks until that is done. Each range is a
    /// start and a number of bytes.
    ///
    /// # Errors
    /// [`Launch`](crate::Error::Launch) if a start is null, and [`Driver`](crate::Error::Driver) if
    /// the kernel cannot be started. It can also fail as
    /// [`Stream::synchronize`](crate::Stream::synchronize) does.
    ///
    /// # Safety
    /// See [`kernels`](super).
    pub unsafe fn zero_many(&self, stream: *mut c_void, ranges: &[(*mut u8, usize)]) -> Result<()> {
        let mut batch = Batch::default();
        for &(start, len) in ranges {
            let bytes = address(start);
            let extent = Extent::new(len, [(bytes, DType::U8)])?;
            batch.push_tiled(c"zero_many", DType::U8, len, &Zeroing { extent, bytes })?;
        }
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { batch.run(self, stream, || Ok(())) }
    }
}
