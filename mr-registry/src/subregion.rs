//! A part of a region.

use std::ops::Range;

use crate::{Buffer, Error, Region, Result};

/// A range of bytes, and the region that contains it.
///
/// A subregion keeps its region mapped and registered, but owns no bytes: if it came from a pool's
/// [`Buffer`], keep that too, or the pool will hand the range out again.
#[derive(Clone, Debug)]
pub struct Subregion {
    region: Region,
    offset: usize,
    len: usize,
}

impl Subregion {
    /// The bytes of `region` in `range`.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] if `range` is outside the region.
    pub fn new(region: Region, range: Range<usize>) -> Result<Self> {
        let len = checked_len(&range, region.len())?;
        Ok(Self {
            region,
            offset: range.start,
            len,
        })
    }

    /// The region, which has the keys.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The first byte's address.
    pub fn as_ptr(&self) -> *mut u8 {
        self.region.as_ptr().wrapping_add(self.offset)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl From<Region> for Subregion {
    fn from(region: Region) -> Self {
        Self {
            offset: 0,
            len: region.len(),
            region,
        }
    }
}

impl From<&Buffer> for Subregion {
    fn from(buffer: &Buffer) -> Self {
        let region = buffer.region().clone();
        Self {
            offset: buffer.as_ptr().addr() - region.as_ptr().addr(),
            len: buffer.len(),
            region,
        }
    }
}

/// The length of `range`, if it lies within `len` bytes.
pub(crate) fn checked_len(range: &Range<usize>, len: usize) -> Result<usize> {
    if range.start <= range.end && range.end <= len {
        Ok(range.len())
    } else {
        Err(Error::OutOfBounds {
            range: range.clone(),
            len,
        })
    }
}
