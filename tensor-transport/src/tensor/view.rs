//! Borrowed elements, dense or strided.

use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::{Element, ErrorKind, Layout, Result, Tensor};

/// Borrowed elements with a shape, as the source of a blocking send or of a new tensor.
///
/// Any slice, array or `Vec` of [`Element`]s converts into a flat view.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub(crate) layout: Layout,
    bytes: &'a [u8],
    /// `None` if `bytes` are the elements in logical order.
    walk: Option<Walk>,
}

/// In elements. Every position that it reaches has been checked.
#[derive(Clone, Debug)]
struct Walk {
    first: usize,
    strides: SmallVec<[isize; 6]>,
}

impl<'a> View<'a> {
    /// Dense, row-major `elements`.
    ///
    /// # Errors
    /// If the shape has another number of elements.
    pub fn new<T: Element>(elements: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::from_bytes(elements.as_bytes(), Layout::new(T::DTYPE, shape)?)
    }

    /// Dense, row-major elements of a dtype chosen at run time.
    ///
    /// # Errors
    /// If `layout` has another size.
    pub fn from_bytes(bytes: &'a [u8], layout: Layout) -> Result<Self> {
        layout.check_bytes(bytes.len())?;
        Ok(Self {
            layout,
            bytes,
            walk: None,
        })
    }

    /// The dtype and shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Elements of this view's storage, starting at element `first` and stepping by `strides`.
    /// Strides count elements, and may be zero or negative. The result travels in logical order,
    /// at the cost of one copy.
    ///
    /// # Errors
    /// If there is not one stride for each dimension, or they reach outside the storage.
    pub fn strided(
        self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        first: usize,
    ) -> Result<Self> {
        let (layout, strides) = (Layout::new(self.layout.dtype(), shape)?, strides.as_ref());
        let stored = self.bytes.len() / layout.dtype().size();
        let (mut low, mut high) = (first as i128, first as i128);
        for (&dim, &stride) in layout.shape().iter().zip(strides) {
            let reach = (dim as i128 - 1) * stride as i128;
            (low, high) = (
                low.saturating_add(reach.min(0)),
                high.saturating_add(reach.max(0)),
            );
        }
        let inside = layout.element_count() == 0 || (low >= 0 && high < stored as i128);
        if strides.len() != layout.shape().len() || !inside {
            let strides = strides.to_vec();
            return Err(ErrorKind::Strides {
                layout: layout.into(),
                strides,
                first,
                stored,
            }
            .into());
        }
        Ok(Self {
            layout,
            bytes: self.bytes,
            walk: Some(Walk {
                first,
                strides: strides.into(),
            }),
        })
    }

    pub(crate) fn dense_bytes(&self) -> Option<&'a [u8]> {
        self.walk.is_none().then_some(self.bytes)
    }

    /// Writes the elements to `out` in logical order.
    pub(crate) fn pack(&self, out: &mut [u8]) {
        let Some(Walk { first, strides }) = self.walk.as_ref() else {
            return out.copy_from_slice(self.bytes);
        };
        if out.is_empty() {
            return;
        }
        // The innermost dimensions that are already dense move as one run.
        let (shape, size) = (self.layout.shape(), self.layout.dtype().size());
        let (mut outer, mut run) = (shape.len(), 1);
        while outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run as isize) {
            outer -= 1;
            run *= shape[outer];
        }
        let mut index = SmallVec::<[usize; 6]>::from_elem(0, outer);
        let mut at = *first;
        for target in out.chunks_exact_mut(run * size) {
            target.copy_from_slice(&self.bytes[at * size..][..target.len()]);
            for dim in (0..outer).rev() {
                if index[dim] + 1 < shape[dim] {
                    index[dim] += 1;
                    at = at.wrapping_add_signed(strides[dim]);
                    break;
                }
                at = at.wrapping_add_signed(-(strides[dim] * index[dim] as isize));
                index[dim] = 0;
            }
        }
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    fn from(elements: &'a [T]) -> Self {
        Self {
            layout: Layout::flat(T::DTYPE, elements.len()),
            bytes: elements.as_bytes(),
            walk: None,
        }
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for View<'a> {
    fn from(elements: &'a [T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for View<'a> {
    fn from(elements: &'a Vec<T>) -> Self {
        elements.as_slice().into()
    }
}

impl Tensor {
    /// Borrows the tensor.
    ///
    /// # Errors
    /// As [`as_bytes`](Self::as_bytes).
    pub fn view(&self) -> Result<View<'_>> {
        View::from_bytes(self.as_bytes()?, self.layout.clone())
    }
}
