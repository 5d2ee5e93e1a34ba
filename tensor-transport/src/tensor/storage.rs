//! The bytes under a tensor: a buffer, or a part of one.

use std::slice;
use std::sync::Arc;

use cm_endpoint::Span;
use mr_registry::{Buffer, Location};

use super::fence::Fences;
use crate::{ErrorKind, Result};

/// Writable storage is the only way to its bytes. Parts of one buffer overlap only if none of
/// them is writable.
pub(crate) struct Storage {
    pub fences: Fences,
    /// Until something else needs to keep the buffer alive, which costs an allocation.
    own: Option<Buffer>,
    shared: Option<Arc<Buffer>>,
    offset: usize,
    len: usize,
    writable: bool,
    pub is_transient: bool,
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.fences.is_in_use() {
            std::mem::take(&mut self.fences).outlast((self.own.take(), self.shared.take()));
        }
    }
}

impl Storage {
    pub fn new(buffer: Buffer) -> Self {
        let (len, writable) = (buffer.len(), buffer.is_writable());
        Self {
            fences: Fences::default(),
            own: Some(buffer),
            shared: None,
            offset: 0,
            len,
            writable,
            is_transient: false,
        }
    }

    fn buffer(&self) -> &Buffer {
        self.own
            .as_ref()
            .or(self.shared.as_deref())
            .expect("storage has a buffer")
    }

    /// Keeps the memory from being reused, and gives no access to it.
    pub fn keep_alive(&mut self) -> Arc<Buffer> {
        let own = &mut self.own;
        let share = || Arc::new(own.take().expect("storage has a buffer"));
        self.shared.get_or_insert_with(share).clone()
    }

    /// Fails in a forked child, if its parent has the same pages and may be using them.
    #[inline]
    pub fn check_not_inherited(&self) -> Result<(), ErrorKind> {
        let region = self.buffer().region();
        match region.device_memory() {
            None => Ok(region.check_host_access()?),
            Some(_) => Ok(()),
        }
    }

    /// The memory, once the user's work on it is over. It is for a blocking call.
    pub fn synchronized(&self) -> Result<Span, ErrorKind> {
        self.check_not_inherited()?;
        self.fences.synchronize()?;
        Ok(self.span())
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer().as_ptr().cast_mut().wrapping_add(self.offset)
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn location(&self) -> Location {
        self.buffer().location()
    }

    pub fn span(&self) -> Span {
        let whole = Span::of(self.buffer());
        match self.len == whole.len() {
            true => whole,
            false => (whole.part(self.offset, self.len)).expect("storage lies in its buffer"),
        }
    }

    fn check_host(&self) -> Result<()> {
        self.buffer().region().check_host_access()?;
        Ok(self.fences.synchronize()?)
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        self.check_host()?;
        // SAFETY: initialised host memory, written only through `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.check_host()?;
        if !self.writable {
            return Err(ErrorKind::ReadOnly.into());
        }
        // SAFETY: writable storage is the only way to these bytes, and is borrowed exclusively.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }

    /// Cuts off the first `len` bytes.
    pub fn take_front(&mut self, len: usize) -> Self {
        let rest = self
            .len
            .checked_sub(len)
            .expect("the caller checked the length");
        let front = Self {
            fences: self.fences.clone(),
            own: None,
            shared: Some(self.keep_alive()),
            len,
            ..*self
        };
        (self.offset, self.len) = (self.offset + len, rest);
        front
    }

    /// Whether `next` is a part of the same buffer that starts where this one ends.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        std::ptr::eq(self.buffer(), next.buffer()) && self.offset + self.len == next.offset
    }

    /// The inverse of [`take_front`](Self::take_front).
    pub fn append(&mut self, mut next: Self) {
        assert!(self.is_followed_by(&next), "the caller checked the parts");
        self.fences.merge(std::mem::take(&mut next.fences));
        self.len += next.len;
        self.writable &= next.writable;
    }

    pub fn share(&mut self) -> Self {
        self.writable = false;
        // SAFETY: neither is writable, and `reclaim` waits until the other has gone.
        unsafe { self.alias() }
    }

    /// # Safety
    /// Nothing writes these bytes while the alias is read.
    pub unsafe fn alias(&mut self) -> Self {
        Self {
            fences: self.fences.clone(),
            own: None,
            shared: Some(self.keep_alive()),
            writable: false,
            ..*self
        }
    }

    /// # Safety
    /// Nothing borrows these bytes as a slice while the alias is in use.
    pub unsafe fn writable_alias(&mut self) -> Self {
        // SAFETY: passed on to the caller.
        let mut alias = unsafe { self.alias() };
        alias.writable = self.writable;
        alias
    }

    pub fn reclaim(&mut self) -> bool {
        if self
            .shared
            .as_mut()
            .is_none_or(|shared| Arc::get_mut(shared).is_some())
        {
            self.writable = self.buffer().is_writable();
        }
        self.writable
    }

    pub fn into_buffer(mut self) -> Result<Buffer, Self> {
        if self.len != self.buffer().len() || self.fences.is_in_use() {
            return Err(self);
        }
        match self.shared.take().map(Arc::try_unwrap) {
            Some(Ok(buffer)) => return Ok(buffer),
            Some(Err(shared)) => self.shared = Some(shared),
            None => {}
        }
        self.own.take().ok_or(self)
    }
}
