//! The weights and the gradients, by name.

use std::fmt;
use std::marker::PhantomData;
use std::ops::AddAssign;

use tensor_transport::{Fence, Tensor};
use zerocopy::IntoBytes;

use super::Weight;
use super::backward::{Backward, Mark};
use super::layout::ModelLayout;
use super::untrained::{Untrained, UntrainedTensors};
use crate::collective::expect_len;
use crate::kernels::cast_mut;
use crate::{Error, Result};

/// The current weights. They are the same on every rank, so only a step can change them.
#[derive(Clone, Copy)]
pub struct Weights<'a, T = f32> {
    layout: &'a ModelLayout,
    buckets: &'a [Tensor],
    untrained: &'a UntrainedTensors,
    weight: PhantomData<&'a T>,
}

impl<'a, T: Weight> Weights<'a, T> {
    pub(super) fn new(
        layout: &'a ModelLayout,
        buckets: &'a [Tensor],
        untrained: &'a UntrainedTensors,
    ) -> Self {
        Self {
            layout,
            buckets,
            untrained,
            weight: PhantomData,
        }
    }

    /// The parameters' names, in their order.
    pub fn names(
        &self,
    ) -> impl DoubleEndedIterator<Item = &'a str> + ExactSizeIterator + use<'a, T> {
        self.layout.parameters.iter().map(|it| it.name.as_str())
    }

    /// One parameter's weights.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`], or if they are on a GPU.
    pub fn get(&self, name: &str) -> Result<&'a [T]> {
        let parameter = self.layout.parameter(name)?;
        Ok(&self.buckets[parameter.bucket].as_slice()?[parameter.range.clone()])
    }

    /// The address of one parameter's weights, for a kernel. Read them only until the next step.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn as_ptr(&self, name: &str) -> Result<*const T> {
        let parameter = self.layout.parameter(name)?;
        let weights = parameter.slice(self.buckets, &parameter.range)?;
        Ok(weights.as_ptr().cast())
    }

    /// A copy of one parameter's weights on the heap, wherever the server is.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`], or if a device fails.
    pub fn to_vec(&self, name: &str) -> Result<Vec<T>> {
        let parameter = self.layout.parameter(name)?;
        parameter.slice(self.buckets, &parameter.range)?.to_vec()
    }

    /// One parameter's shape.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn shape(&self, name: &str) -> Result<&'a [usize]> {
        Ok(&self.layout.parameter(name)?.shape)
    }

    /// The names of the [untrained](crate::ServerBuilder::untrained) tensors, in their order.
    pub fn untrained_names(&self) -> impl ExactSizeIterator<Item = &'a str> + use<'a, T> {
        self.untrained.iter().map(|(name, _)| name)
    }

    /// One untrained tensor, as this rank has it.
    ///
    /// # Errors
    /// [`Error::NoSuchUntrained`].
    pub fn untrained(&self, name: &str) -> Result<Untrained<'a>> {
        self.untrained.get(name)
    }
}

/// This rank's gradients for the coming step. In pool memory they start each step at zero. In a
/// framework's own buffers, a step leaves them unspecified, so overwrite or [zero](Self::zero) those.
///
/// A parameter in pool memory that is neither borrowed from here nor marked ready in a step is
/// [absent](Self::mark_absent) from it. That is also how to freeze one.
pub struct Gradients<'a, T = f32> {
    backward: Backward<'a>,
    weight: PhantomData<&'a mut T>,
}

impl<'a, T: Weight> Gradients<'a, T> {
    pub(super) fn new(backward: Backward<'a>) -> Self {
        Self {
            backward,
            weight: PhantomData,
        }
    }

    /// One parameter's gradients.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`], [`Error::AlreadyMarked`], or if they are on a GPU.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut [T]> {
        self.get_disjoint_mut([name]).map(|[gradients]| gradients)
    }

    /// Several parameters' gradients at once.
    ///
    /// # Errors
    /// As [`get_mut`](Self::get_mut), and [`Error::BorrowedTwice`].
    pub fn get_disjoint_mut<const N: usize>(&mut self, names: [&str; N]) -> Result<[&mut [T]; N]> {
        let mut indices = [0; N];
        for (place, name) in names.into_iter().enumerate() {
            if names[..place].contains(&name) {
                return Err(Error::BorrowedTwice { name: name.into() });
            }
            indices[place] = self.backward.find_open(name)?;
        }
        Ok(self.backward.bytes_of(indices)?.map(cast_mut))
    }

    /// The address of one parameter's gradients, for a kernel. Ask for it in each step, and write
    /// them only until they are marked, or until the step.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`] or [`Error::AlreadyMarked`].
    pub fn as_mut_ptr(&mut self, name: &str) -> Result<*mut T> {
        let index = self.backward.find_open(name)?;
        self.backward.start_from_zero(index)?;
        Ok(self.backward.borrow(index)?.as_ptr().cast())
    }

    /// Overwrites a parameter's gradients with `values`, wherever the server is. It is the one way
    /// that spares them being zeroed first.
    ///
    /// # Errors
    /// As [`as_mut_ptr`](Self::as_mut_ptr), [`Error::Length`], or if a device fails.
    pub fn set(&mut self, name: &str, values: &[T]) -> Result<()> {
        let index = self.find_for("the gradient", name, values)?;
        self.backward.borrow(index)?.write(values.as_bytes())
    }

    /// The index of an open parameter that has as many elements as `values`.
    fn find_for(&self, what: &'static str, name: &str, values: &[T]) -> Result<usize> {
        let index = self.backward.find_open(name)?;
        let len = self.backward.layout.parameters[index].range.len();
        expect_len(what, values.len(), len).map(|()| index)
    }

    /// Adds `values` to a parameter's gradients, as for each of several small batches in a step.
    /// 16-bit gradients are rounded each time.
    ///
    /// # Errors
    /// As [`get_mut`](Self::get_mut), and [`Error::Length`].
    pub fn accumulate(&mut self, name: &str, values: &[T]) -> Result<()>
    where
        T: AddAssign,
    {
        self.find_for("the gradient to add", name, values)?;
        for (sum, &value) in self.get_mut(name)?.iter_mut().zip(values) {
            *sum += value;
        }
        Ok(())
    }

    /// Sets every gradient to zero.
    ///
    /// # Errors
    /// [`Error::OutOfTurn`] once one has been marked.
    pub fn zero(&mut self) -> Result<()> {
        self.backward.zero()
    }

    /// Says that this rank's gradients are means over so many samples, so that the ranks count in
    /// proportion. With 0, they are ignored, whatever they hold. It is 1 again after each step.
    ///
    /// # Errors
    /// [`Error::OutOfTurn`] once a gradient has been marked.
    pub fn set_samples(&mut self, count: u64) -> Result<()> {
        let marks = &mut self.backward.marks;
        marks.expect_none("set the number of samples")?;
        marks.samples = count;
        Ok(())
    }

    /// Says that a parameter's gradients are final for this step. Once its whole bucket is marked
    /// on every rank, that is summed in the background, unless it would only
    /// [take a core from the backward pass](crate::ServerBuilder::always_overlap).
    ///
    /// Ranks may mark in different orders, or not at all: a step sums the rest. If the
    /// summing fails, the step reports it.
    ///
    /// # Errors
    /// As [`get_mut`](Self::get_mut).
    pub fn mark_ready(&mut self, name: &str) -> Result<()> {
        self.backward
            .mark(self.backward.find_open(name)?, Mark::Ready)
    }

    /// Like [`mark_ready`](Self::mark_ready), for gradients that work on a GPU writes until `fence`.
    /// It waits for that only if the gradients are compressed, or the bucket has an absent one.
    ///
    /// # Errors
    /// As [`as_mut_ptr`](Self::as_mut_ptr), or if the device fails.
    pub fn mark_ready_after(&mut self, name: &str, fence: impl Fence) -> Result<()> {
        let index = self.backward.find_open(name)?;
        self.backward.fence(index, fence);
        self.backward.mark(index, Mark::Ready)
    }

    /// Like [`mark_ready`](Self::mark_ready), for a parameter that has no gradient on this rank in
    /// this step. It counts as zero. If no rank has one, the parameter and its state stay as they are.
    ///
    /// # Errors
    /// As [`get_mut`](Self::get_mut).
    pub fn mark_absent(&mut self, name: &str) -> Result<()> {
        self.backward
            .mark(self.backward.find_open(name)?, Mark::Absent)
    }
}

impl<T> fmt::Debug for Weights<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Weights").field(self.layout).finish()
    }
}

impl<T> fmt::Debug for Gradients<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = self.backward.layout;
        f.debug_tuple("Gradients").field(layout).finish()
    }
}
