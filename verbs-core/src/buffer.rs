//! Registrations that own their memory.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::{AccessFlags, Error, MemoryRegion, ProtectionDomain, RemoteAddress, Result};

/// A buffer that is held still, and untouched, for as long as it is registered.
struct Pinned<B> {
    /// `None` once released.
    region: Option<MemoryRegion>,
    /// Boxed and borrowed once, so that `bytes` stays valid whatever `B` is.
    owner: NonNull<B>,
    bytes: NonNull<[u8]>,
}

// SAFETY: this is a `Box<B>` and a `&mut [u8]` borrowed from it.
unsafe impl<B: Send> Send for Pinned<B> {}
// SAFETY: shared access reaches only the bytes, never the `B`.
unsafe impl<B: Send> Sync for Pinned<B> {}

impl<B: AsMut<[u8]> + 'static> Pinned<B> {
    fn register(domain: &ProtectionDomain, buffer: B, access: AccessFlags) -> Result<Self> {
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: nothing else refers to the box, and it is not touched again until it is freed.
        let bytes = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        // SAFETY: `release` frees the bytes only after deregistration, and the wrappers give out
        // no reference to them while a device may write.
        match unsafe { domain.register_raw(bytes.as_ptr().cast(), bytes.len(), access) } {
            Ok(region) => Ok(Self {
                region: Some(region),
                owner,
                bytes,
            }),
            Err(error) => {
                // SAFETY: the box was leaked above, and no device knows of it.
                drop(unsafe { Box::from_raw(owner.as_ptr()) });
                Err(error)
            }
        }
    }
}

impl<B> Pinned<B> {
    fn region(&self) -> &MemoryRegion {
        self.region
            .as_ref()
            .expect("only consuming methods release a buffer")
    }

    /// Gives up the buffer, or leaks it if the device can still reach it.
    fn release(&mut self) -> Option<B> {
        let deregistered = self.region.take()?.deregister();
        // SAFETY: the box was leaked by `register`, and `take` lets this line run only once.
        deregistered.then(|| *unsafe { Box::from_raw(self.owner.as_ptr()) })
    }

    fn into_inner(mut self) -> Result<B> {
        self.release().ok_or(Error::StillRegistered)
    }
}

impl<B> Drop for Pinned<B> {
    fn drop(&mut self) {
        self.release();
    }
}

/// Registered memory that only local requests can reach. It dereferences to its bytes.
///
/// A [`BufferedQueuePair`](crate::BufferedQueuePair) takes it by value, so the bytes cannot be
/// touched while the device has them:
///
/// ```compile_fail,E0382
/// # use verbs_core::*;
/// fn race(queue_pair: &mut BufferedQueuePair, mut buffer: RegisteredBuffer) {
///     let _ = queue_pair.receive(buffer, 0..8);
///     buffer[0] = 1;
/// }
/// ```
///
/// Borrowed memory cannot be registered, since `mem::forget` would end the borrow but not the
/// registration:
///
/// ```compile_fail,E0521
/// # use verbs_core::*;
/// fn dangle(domain: &ProtectionDomain, bytes: &mut [u8]) {
///     std::mem::forget(domain.register(bytes));
/// }
/// ```
pub struct RegisteredBuffer<B = Vec<u8>>(Pinned<B>);

/// Registered memory that peers can READ or WRITE at any moment.
///
/// Its bytes are out of reach until [`revoke`](Self::revoke) shuts the peers out:
///
/// ```compile_fail,E0608
/// fn peek(buffer: &verbs_core::ExposedBuffer) -> u8 {
///     buffer[0]
/// }
/// ```
pub struct ExposedBuffer<B = Vec<u8>>(Pinned<B>);

impl ProtectionDomain {
    /// Registers a buffer, such as a `Vec<u8>` or a memory map, for local requests.
    ///
    /// # Errors
    /// As [`register_raw`](Self::register_raw).
    pub fn register<B: AsMut<[u8]> + 'static>(&self, buffer: B) -> Result<RegisteredBuffer<B>> {
        Pinned::register(self, buffer, AccessFlags::LOCAL_WRITE).map(RegisteredBuffer)
    }

    /// Registers a buffer for peers to use as `access` allows.
    ///
    /// # Errors
    /// As [`register_raw`](Self::register_raw).
    pub fn expose<B: AsMut<[u8]> + 'static>(
        &self,
        buffer: B,
        access: AccessFlags,
    ) -> Result<ExposedBuffer<B>> {
        Pinned::register(self, buffer, access).map(ExposedBuffer)
    }
}

impl<B> RegisteredBuffer<B> {
    /// The registration.
    pub fn region(&self) -> &MemoryRegion {
        self.0.region()
    }

    /// Ends the registration and returns the buffer.
    ///
    /// # Errors
    /// [`Error::StillRegistered`] if the device refuses to deregister the buffer, which is then
    /// leaked.
    pub fn into_inner(self) -> Result<B> {
        self.0.into_inner()
    }
}

impl<B> Deref for RegisteredBuffer<B> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: peers have no access, and the safe way to post takes `self` by value.
        unsafe { self.0.bytes.as_ref() }
    }
}

impl<B> DerefMut for RegisteredBuffer<B> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { self.0.bytes.as_mut() }
    }
}

impl<B> ExposedBuffer<B> {
    /// The registration.
    pub fn region(&self) -> &MemoryRegion {
        self.0.region()
    }

    /// What a peer needs to reach the first byte.
    pub fn remote_address(&self) -> RemoteAddress {
        self.region().remote_address()
    }

    /// Ends the peers' access and returns the buffer.
    ///
    /// # Errors
    /// [`Error::StillRegistered`] if the device refuses to deregister the buffer, which is then
    /// leaked.
    pub fn revoke(self) -> Result<B> {
        self.0.into_inner()
    }
}

impl<B> fmt::Debug for RegisteredBuffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegisteredBuffer")
            .field(self.region())
            .finish()
    }
}

impl<B> fmt::Debug for ExposedBuffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedBuffer").field(self.region()).finish()
    }
}
