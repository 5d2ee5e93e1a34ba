//! Conversions between tensors and the arrays of ndarray.

use ndarray::{Array, ArrayRef, ArrayView, ArrayViewMut, Dimension};

use crate::{Element, Error, ErrorKind, Layout, Node, Result, Tensor, View};

impl Tensor {
    /// Borrows the elements as an array of ndarray 0.17, with no copy.
    ///
    /// ```
    /// use ndarray::{ArrayView2, array};
    /// use tensor_transport::Tensor;
    ///
    /// let tensor = Tensor::try_from(array![[1f32, 2.], [3., 4.]])?;
    /// let matrix: ArrayView2<f32> = tensor.as_array()?;
    /// assert_eq!(matrix.column(1).sum(), 6.);
    /// # Ok::<(), tensor_transport::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice), and [`ErrorKind::Dimensions`] if `D` has another number of
    /// them. `IxDyn` takes any.
    pub fn as_array<T: Element, D: Dimension>(&self) -> Result<ArrayView<'_, T, D>> {
        let shape = self.array_shape::<D>()?;
        Ok(ArrayView::from_shape(shape, self.as_slice()?).expect(FITS))
    }

    /// Like [`as_array`](Self::as_array), for writing: compute straight into pool memory.
    ///
    /// # Errors
    /// As `as_array`, and if the tensor is read-only.
    pub fn as_array_mut<T: Element, D: Dimension>(&mut self) -> Result<ArrayViewMut<'_, T, D>> {
        let shape = self.array_shape::<D>()?;
        Ok(ArrayViewMut::from_shape(shape, self.as_mut_slice()?).expect(FITS))
    }

    /// A copy of the elements as an array, wherever the tensor is.
    ///
    /// # Errors
    /// As [`to_vec`](Self::to_vec), and [`ErrorKind::Dimensions`].
    pub fn to_array<T: Element, D: Dimension>(&self) -> Result<Array<T, D>> {
        let shape = self.array_shape::<D>()?;
        Ok(Array::from_shape_vec(shape, self.to_vec()?).expect(FITS))
    }

    fn array_shape<D: Dimension>(&self) -> Result<D> {
        let shape = self.shape();
        if let Some(asked) = D::NDIM.filter(|&asked| asked != shape.len()) {
            let layout = self.layout.clone().into();
            return Err(ErrorKind::Dimensions { layout, asked }.into());
        }
        // An empty tensor may have other dimensions of any length, and an array may not.
        let nonzero = shape.iter().filter(|&&len| len != 0);
        let product = nonzero.fold(1usize, |product, &len| product.saturating_mul(len));
        let what = "the product of an array's lengths other than 0";
        crate::limits::check(what, product, isize::MAX as usize)?;
        let mut dimension = D::zeros(shape.len());
        for (axis, &len) in shape.iter().enumerate() {
            dimension[axis] = len;
        }
        Ok(dimension)
    }
}

const FITS: &str = "a tensor has the elements of its shape, which has been checked";

/// Takes over the array's memory, with no copy if it is in standard layout. Any other is copied
/// in logical order. It is not pool memory: see [`Node::copy_of_array`].
///
/// It fails beyond the [limits](crate::limits) on shapes.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        let layout = Layout::new(T::DTYPE, array.shape())?;
        let elements = if array.is_standard_layout() {
            // An array that was sliced in place still has the elements around it.
            let (mut all, first) = array.into_raw_vec_and_offset();
            all.drain(..first.unwrap_or(0));
            all.truncate(layout.element_count());
            all
        } else {
            array.iter().copied().collect()
        };
        Self::from_buffer(mr_registry::Registry::global().adopt(elements), layout)
    }
}

/// Borrows the array for a blocking send or write, in logical order. Its elements may lie in any
/// order, but with no gaps: another borrow may be writing to those.
///
/// It fails with [`ErrorKind::Gaps`], and beyond the [limits](crate::limits) on shapes.
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for View<'a> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self> {
        if let Some(elements) = array.to_slice() {
            return Self::new(elements, array.shape());
        }
        let stored = array.to_slice_memory_order().ok_or(ErrorKind::Gaps)?;
        let first = (array.as_ptr().addr() - stored.as_ptr().addr()) / size_of::<T>();
        Self::from(stored).strided(array.shape(), array.strides(), first)
    }
}

impl Node {
    /// A dense copy in pool memory of an array of any layout, in logical order.
    ///
    /// # Errors
    /// Beyond the [limits](crate::limits) on shapes, or if the memory cannot be had.
    pub fn copy_of_array<T: Element, D: Dimension>(
        &self,
        array: &ArrayRef<T, D>,
    ) -> Result<Tensor> {
        match View::try_from(array.view()) {
            Ok(view) => self.copy_of(&view),
            Err(_) => self.copy_of(&array.as_standard_layout().view().try_into()?),
        }
    }
}
