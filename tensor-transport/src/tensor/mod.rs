//! Tensors: typed, shaped, and owned or borrowed.

pub(crate) mod anywhere;
#[cfg(feature = "ndarray")]
mod arrays;
mod dtype;
mod fence;
mod layout;
mod storage;
mod view;

use std::fmt;
use std::time::Duration;

use cm_endpoint::Span;
use mr_registry::Fence;
use mr_registry::{Buffer, Location, Pool};
use zerocopy::FromBytes;

pub use self::dtype::{DType, Element};
pub(crate) use self::fence::{Fences, LOOK_INTERVAL, free_unused};
pub use self::layout::Layout;
use self::storage::Storage;
pub use self::view::View;
use crate::{ErrorKind, Failure, Result};

/// A dense, row-major tensor in registrable memory.
///
/// Get one from a [`Node`](crate::Node), or put one [over a buffer](Self::from_buffer).
pub struct Tensor {
    pub(crate) layout: Layout,
    pub(crate) storage: Storage,
}

impl Tensor {
    /// A tensor over `buffer`: pool memory, an adopted `Vec`, or a view of a mapped file.
    ///
    /// # Errors
    /// If `layout` has another size than the buffer.
    pub fn from_buffer(buffer: Buffer, layout: Layout) -> Result<Self> {
        layout.check_bytes(buffer.len())?;
        Ok(Self::over(buffer, layout))
    }

    /// `buffer` has the size of `layout`.
    pub(crate) fn over(buffer: Buffer, layout: Layout) -> Self {
        assert_eq!(buffer.len(), layout.byte_len());
        Self {
            layout,
            storage: Storage::new(buffer),
        }
    }

    /// Its bytes are whatever the pool last held there.
    pub(crate) fn allocate(pool: &Pool, layout: Layout) -> Result<Self, ErrorKind> {
        Ok(Self::over(pool.alloc(layout.byte_len())?, layout))
    }

    /// The buffer under the tensor.
    ///
    /// # Errors
    /// Gives the tensor back if it shares the buffer, with other tensors or with [work](Self::after) on a
    /// device, or covers only a part of it.
    pub fn into_buffer(self) -> Result<Buffer, Failure> {
        let layout = self.layout;
        let refuse = |storage| Failure::new(ErrorKind::Shared.into(), [Self { layout, storage }]);
        self.storage.into_buffer().map_err(refuse)
    }

    /// The dtype and the shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The length of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of elements.
    pub fn element_count(&self) -> usize {
        self.layout.element_count()
    }

    /// The size in bytes.
    pub fn byte_len(&self) -> usize {
        self.layout.byte_len()
    }

    /// Where the memory is.
    pub fn location(&self) -> Location {
        self.storage.location()
    }

    /// Waits for an event, and records a stream: work on a device uses the tensor until `fence`. The
    /// next operation on it begins only then, without blocking its caller, and its memory is not
    /// freed before.
    ///
    /// Exporting, publishing and sending with checksums on do block until then, as does host access.
    /// Host access fails once it has waited for `TENSORVERBS_TIMEOUT`.
    #[must_use]
    #[doc(alias("wait_event", "record_stream"))]
    pub fn after(mut self, fence: impl Fence) -> Self {
        free_unused();
        self.storage.fences.add(Box::new(fence));
        self
    }

    /// Says that the memory is a framework's, and is seen for one call. A collective then neither
    /// registers it nor lets a peer write it, and goes through the pool where that is faster.
    #[must_use]
    pub fn transient(mut self) -> Self {
        self.storage.is_transient = true;
        self
    }

    /// Whether it has been made [transient](Self::transient).
    pub fn is_transient(&self) -> bool {
        self.storage.is_transient
    }

    /// Blocks until the work that the tensor comes [after](Self::after) is over.
    ///
    /// # Errors
    /// After `timeout`, if the device fails, or in a forked child whose parent has the tensor too.
    pub fn synchronize(&self, timeout: Duration) -> Result<()> {
        self.storage.check_not_inherited()?;
        Ok(self.storage.fences.wait_at_most(timeout)?)
    }

    /// Copies the elements of `source` here, wherever either is, and blocks until that is done.
    ///
    /// # Errors
    /// If the dtype or the number of elements differs, this tensor is read-only, or a device fails.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        source.layout.check_fits(&self.layout)?;
        self.fill_from(&source.storage.synchronized()?)
    }

    /// `source` has the tensor's size, and the caller has borrowed it.
    pub(crate) fn fill_from(&mut self, source: &Span) -> Result<()> {
        assert_eq!(source.len(), self.byte_len());
        if !self.is_writable() {
            return Err(ErrorKind::ReadOnly.into());
        }
        // SAFETY: the lengths match, and writable storage, which is borrowed exclusively, is the
        // only way to its bytes.
        Ok(unsafe { anywhere::copy(source, &self.storage.synchronized()?) }?)
    }

    /// A copy of the elements on the heap, wherever the tensor is.
    ///
    /// # Errors
    /// If the dtype is not `T`, or a device fails.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_dtype::<T>()?;
        let mut elements = vec![T::new_zeroed(); self.element_count()];
        let to = Span::foreign(elements.as_mut_ptr().cast(), self.byte_len());
        // SAFETY: the vector has the tensor's size, and any bytes make an element.
        unsafe { anywhere::copy(&self.storage.synchronized()?, &to) }?;
        Ok(elements)
    }

    /// Whether the elements may be written.
    pub fn is_writable(&self) -> bool {
        self.storage.is_writable()
    }

    /// The first byte's address, which does not change when the tensor moves. Write through it
    /// only if the tensor [is writable](Self::is_writable).
    pub fn as_ptr(&self) -> *mut u8 {
        self.storage.as_ptr()
    }

    /// The bytes, whatever the dtype.
    ///
    /// # Errors
    /// If the host cannot address the tensor's [`location`](Self::location), or this is a forked
    /// child and the tensor is in its parent's pool.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.storage.bytes()
    }

    /// The bytes, for writing.
    ///
    /// # Errors
    /// As [`as_bytes`](Self::as_bytes), and if the tensor is read-only.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.storage.bytes_mut()
    }

    /// The elements.
    ///
    /// # Errors
    /// As [`as_bytes`](Self::as_bytes), and if the dtype is not `T` or the memory is misaligned.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_dtype::<T>()?;
        match self.as_bytes()? {
            [] => Ok(&[]),
            bytes => {
                <[T]>::ref_from_bytes(bytes).map_err(|_| ErrorKind::Misaligned(T::DTYPE).into())
            }
        }
    }

    /// The elements, for writing.
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice), and if the tensor is read-only.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_dtype::<T>()?;
        match self.as_bytes_mut()? {
            [] => Ok(&mut []),
            bytes => {
                <[T]>::mut_from_bytes(bytes).map_err(|_| ErrorKind::Misaligned(T::DTYPE).into())
            }
        }
    }

    fn check_dtype<T: Element>(&self) -> Result<(), ErrorKind> {
        let (asked, actual) = (T::DTYPE, self.dtype());
        (asked == actual)
            .then_some(())
            .ok_or(ErrorKind::WrongType { asked, actual })
    }

    /// The same elements in another shape.
    ///
    /// # Errors
    /// If the shape has another number of elements.
    pub fn reshape(mut self, shape: impl AsRef<[usize]>) -> Result<Self, Failure> {
        let checked = Layout::new(self.dtype(), shape).and_then(|layout| {
            self.layout.check_fits(&layout)?;
            Ok(layout)
        });
        match checked {
            Ok(layout) => self.layout = layout,
            Err(error) => return Err(Failure::new(error, [self])),
        }
        Ok(self)
    }

    /// Cuts the tensor into flat ones with these numbers of elements, with no copy. Each part can
    /// be written, sent or paired on its own.
    ///
    /// # Errors
    /// If the counts do not add up to the tensor's.
    pub fn split(mut self, counts: &[usize]) -> Result<Vec<Self>, Failure> {
        let total = counts
            .iter()
            .fold(0usize, |sum, &count| sum.saturating_add(count));
        self = self.reshape([total])?;
        let part = |&count| {
            let layout = Layout::flat(self.dtype(), count);
            Self {
                storage: self.storage.take_front(layout.byte_len()),
                layout,
            }
        };
        Ok(counts.iter().map(part).collect())
    }

    /// Puts neighbouring parts from [`split`](Self::split) together again, as a flat tensor.
    ///
    /// # Errors
    /// Gives them back if there are none, or if each does not start where the one before ends.
    pub fn join(parts: Vec<Self>) -> Result<Self, Failure> {
        let meet = |pair: &[Self]| {
            pair[0].dtype() == pair[1].dtype() && pair[0].storage.is_followed_by(&pair[1].storage)
        };
        if parts.is_empty() || !parts.windows(2).all(meet) {
            return Err(Failure::new(ErrorKind::NotNeighbours.into(), parts));
        }
        let count = parts.iter().map(Self::element_count).sum();
        let mut parts = parts.into_iter();
        let mut whole = parts.next().expect("there is a part");
        parts.for_each(|part| whole.storage.append(part.storage));
        whole.layout = Layout::flat(whole.dtype(), count);
        Ok(whole)
    }

    /// A second tensor over the same memory, for sending to several peers at once. Both are
    /// read-only from now on, until one is left and [reclaims](Self::reclaim) the memory.
    #[must_use]
    pub fn share(&mut self) -> Self {
        Self {
            layout: self.layout.clone(),
            storage: self.storage.share(),
        }
    }

    /// Makes a shared tensor writable again if nothing else uses its buffer, and says whether it
    /// is writable now.
    pub fn reclaim(&mut self) -> bool {
        self.storage.reclaim()
    }

    /// A read-only tensor over the same memory, which leaves this one as it is.
    ///
    /// # Safety
    /// Nothing writes the memory while the alias is read.
    pub(crate) unsafe fn alias(&mut self) -> Self {
        Self {
            layout: self.layout.clone(),
            // SAFETY: passed on to the caller.
            storage: unsafe { self.storage.alias() },
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.layout)
    }
}
