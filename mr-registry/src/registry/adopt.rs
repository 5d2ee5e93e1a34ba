//! Guards over memory that the caller allocated or mapped.

use std::fs::File;
use std::ptr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Registry;
use crate::region::{Backing, Owner};
use crate::{Access, Buffer, Error, Region, Result, os};

impl Registry {
    /// Makes a [`Buffer`] of a `Vec<f32>`, a `Box<[u8]>`, a writable mapping or the like, with no
    /// copy. Peers may read it but not write to it.
    ///
    /// The memory is listed here, and registered when its keys are first asked for.
    /// [`Buffer::into_owner`] gives the value back.
    ///
    /// ```
    /// # use mr_registry::Registry;
    /// let mut buffer = Registry::global().adopt(vec![1u16, 2, 3]);
    /// buffer.as_mut_slice()?[..2].fill(0);
    /// assert_eq!(buffer.into_owner::<Vec<u16>>().unwrap(), [0, 2, 3]);
    /// # Ok::<(), mr_registry::Error>(())
    /// ```
    pub fn adopt<T, E>(&self, owner: T) -> Buffer
    where
        T: AsMut<[E]> + Send + 'static,
        E: FromBytes + IntoBytes,
    {
        self.adopt_with(owner, Access::default())
    }

    /// Like [`adopt`](Self::adopt), with other rights for peers.
    pub fn adopt_with<T, E>(&self, owner: T, access: Access) -> Buffer
    where
        T: AsMut<[E]> + Send + 'static,
        E: FromBytes + IntoBytes,
    {
        let (owner, bytes) =
            Owner::new(owner, |owner| ptr::from_mut(owner.as_mut().as_mut_bytes()));
        let region = Region::new(
            bytes.cast(),
            bytes.len(),
            access,
            true,
            Backing::Owner(owner),
        );
        self.enter(&region);
        // SAFETY: the exclusive borrow of the bytes lasts as long as the region holds the owner
        // untouched, and any bytes make a valid `E`.
        unsafe { Buffer::over(region) }
    }

    /// Like [`adopt`](Self::adopt), for an `Arc<[f32]>`, a `&'static [u8]` or anything else that
    /// only lends its elements for reading. The buffer is read-only, and so can have
    /// [views](Buffer::view).
    pub fn adopt_read_only<T, E>(&self, owner: T) -> Buffer
    where
        T: AsRef<[E]> + Send + 'static,
        E: Immutable + IntoBytes,
    {
        let (owner, bytes) = Owner::new(owner, |owner| ptr::from_ref((*owner).as_ref().as_bytes()));
        let (ptr, len) = (bytes.cast_mut().cast(), bytes.len());
        let region = Region::new(ptr, len, Access::RemoteRead, false, Backing::Owner(owner));
        self.enter(&region);
        // SAFETY: the shared borrow of the bytes lasts as long as the region holds the owner
        // untouched, and `E` has no interior mutability.
        unsafe { Buffer::over(region) }
    }

    /// Lists a region, such as one [on a device](Region::on_device), and makes a buffer of all of it.
    ///
    /// # Safety
    ///
    /// The bytes must be initialised. While the region lives, nothing else may write to them, nor
    /// read them if it is writable.
    pub unsafe fn adopt_region(&self, region: Region) -> Buffer {
        self.enter(&region);
        // SAFETY: the caller meets the same conditions.
        unsafe { Buffer::over(region) }
    }

    /// Maps a whole file as a read-only [`Buffer`] that peers may read.
    ///
    /// Before Linux 6.2, registering the mapping makes the kernel copy its pages, once.
    ///
    /// # Errors
    /// [`Error::MapFile`] if the file cannot be mapped.
    ///
    /// # Safety
    ///
    /// Nothing may write to the file or shorten it while the buffer, a view of it or its region lives.
    pub unsafe fn map_file(&self, file: &File) -> Result<Buffer> {
        // SAFETY: the caller promises that the file does not change.
        let mapping = unsafe { os::map_read_only(file) }.map_err(Error::MapFile)?;
        Ok(self.adopt_read_only(mapping))
    }
}
