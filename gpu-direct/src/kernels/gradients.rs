//! What is done to gradients besides summing them.

use std::ffi::c_void;

use super::DType;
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
struct Compression {
    extent: Extent,
    gradients: u64,
    residuals: u64,
    rounded: u64,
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
        use DType::{BF16, F32};
        let (gradients, residuals) = (address(gradients.cast()), address(residuals.cast()));
        let rounded = address(rounded.cast());
        let extent = Extent::new(count, [(gradients, F32), (residuals, F32), (rounded, BF16)])?;
        let mut compression = Compression {
            extent,
            gradients,
            residuals,
            rounded,
        };
        // SAFETY: the caller vouches for the stream and the arrays.
        unsafe { self.launch(stream, c"compress", extent.threads(BF16), &mut compression) }
    }
}
