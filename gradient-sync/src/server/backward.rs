//! The gradients while they are computed, and what makes each ready to travel.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use tensor_transport::{Fence, Tensor};

use super::buckets::GradBucket;
use super::layout::Layout;
use super::memory::ServerMemory;
use super::overlap::Overlap;
use crate::collective::{Backend, bytes_of};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::kernels::{cast, cast_mut, compress};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Untouched,
    Borrowed,
    Ready,
    Absent,
}

/// What this rank has said about the coming step.
pub(super) struct Marks {
    pub of: Vec<Mark>,
    /// For each bucket, how many of its parameters are marked.
    marked: Vec<usize>,
    has_any: bool,
    /// Whether a parameter's gradients are known to be zeros, so that they need not be zeroed again.
    is_blank: Vec<bool>,
    /// The same for their compressed copy.
    is_rounded_blank: Vec<bool>,
    pub samples: u64,
    /// How long the work behind a fence may take.
    pub timeout: Duration,
}

impl Marks {
    pub fn new(layout: &Layout, timeout: Duration) -> Self {
        Self {
            of: vec![Mark::Untouched; layout.parameters.len()],
            is_blank: (layout.parameters.iter().map(|it| !it.declared.is_foreign)).collect(),
            is_rounded_blank: vec![true; layout.parameters.len()],
            marked: vec![0; layout.buckets.len()],
            has_any: false,
            samples: 1,
            timeout,
        }
    }

    pub fn clear(&mut self) {
        self.of.fill(Mark::Untouched);
        self.marked.fill(0);
        (self.has_any, self.samples) = (false, 1);
    }

    /// For a step that stopped at any point.
    pub fn forget_step(&mut self) {
        self.clear();
        self.is_blank.fill(false);
    }

    fn borrow(&mut self, index: usize) {
        (self.of[index], self.is_blank[index]) = (Mark::Borrowed, false);
    }

    /// Sums may take the place of the gradients of the parameters that are `live` on any rank.
    pub fn spoil(&mut self, live: &FixedBitSet) {
        for (index, is_blank) in self.is_blank.iter_mut().enumerate() {
            *is_blank &= !live.contains(index);
        }
    }

    pub fn expect_none(&self, action: &'static str) -> Result<()> {
        match self.has_any {
            true => Err(Error::OutOfTurn {
                action,
                when: "between marking a gradient and the step",
            }),
            false => Ok(()),
        }
    }
}

pub(super) struct Backward<'a> {
    pub layout: &'a Layout,
    backend: &'a Backend,
    pub marks: &'a mut Marks,
    grads: &'a mut [Option<GradBucket>],
    residuals: &'a mut [Tensor],
    overlap: Option<&'a Overlap>,
}

impl<'a> Backward<'a> {
    pub fn split(
        layout: &'a Layout,
        backend: &'a Backend,
        marks: &'a mut Marks,
        memory: &'a mut ServerMemory,
    ) -> (&'a [Tensor], Self) {
        let backward = Self {
            layout,
            backend,
            marks,
            grads: &mut memory.grads,
            residuals: &mut memory.residuals,
            overlap: memory.overlap.as_ref(),
        };
        (&memory.weights, backward)
    }

    /// The index of a parameter that has not been marked.
    pub fn find_open(&self, name: &str) -> Result<usize> {
        let index = self.layout.find(name)?;
        match self.marks.of[index] {
            Mark::Untouched | Mark::Borrowed => Ok(index),
            _ => Err(Error::AlreadyMarked { name: name.into() }),
        }
    }

    /// The bytes of open parameters, whose indices all differ.
    pub fn bytes_of<const N: usize>(&mut self, indices: [usize; N]) -> Result<[&mut [u8]; N]> {
        indices
            .into_iter()
            .try_for_each(|it| self.start_from_zero(it))?;
        let mut order: [usize; N] = std::array::from_fn(|place| place);
        order.sort_unstable_by_key(|&place| indices[place]);
        let mut parts = [(); N].map(|()| <&mut [u8]>::default());
        let mut grads = self.grads.iter_mut().enumerate();
        // What is left of the bucket that the last part came from, and where in it that starts.
        let (mut bucket, mut rest, mut rest_at) = (None, &mut [][..], 0);
        for place in order {
            self.marks.borrow(indices[place]);
            let parameter = &self.layout.parameters[indices[place]];
            if bucket.replace(parameter.bucket) != Some(parameter.bucket) {
                let grads = grads
                    .find(|(number, _)| *number == parameter.bucket)
                    .and_then(|(_, grads)| grads.as_mut());
                (rest, rest_at) = (
                    grads
                        .expect("a bucket stays until all of it is marked")
                        .gradients
                        .as_bytes_mut()?,
                    0,
                );
            }
            let bytes = self.layout.stored(&parameter.range);
            (parts[place], rest) = rest[bytes.start - rest_at..].split_at_mut(bytes.len());
            rest_at = bytes.end;
        }
        Ok(parts)
    }

    /// The gradients of an open parameter, wherever they are.
    pub fn stretch_of(&mut self, index: usize) -> Result<DeviceSliceMut<'_>> {
        self.start_from_zero(index)?;
        self.for_overwriting(index)
    }

    /// As [`stretch_of`](Self::stretch_of), with whatever the last step left there.
    pub fn for_overwriting(&mut self, index: usize) -> Result<DeviceSliceMut<'_>> {
        self.marks.borrow(index);
        let parameter = &self.layout.parameters[index];
        DeviceSliceMut::of(
            &mut GradBucket::at(self.grads, parameter.bucket).gradients,
            self.layout.stored(&parameter.range),
        )
    }

    /// Whether a parameter is in pool memory, where nobody has had a chance to write it in this step.
    fn is_unwritten(&self, index: usize) -> bool {
        self.marks.of[index] == Mark::Untouched
            && !self.layout.parameters[index].declared.is_foreign
    }

    /// Clears what the last step left, on the first use in this one. On a device each call costs
    /// more than its bytes, so the neighbours in the bucket are cleared in the same one.
    fn start_from_zero(&mut self, index: usize) -> Result<()> {
        let is_stale = |&index: &usize| self.is_unwritten(index) && !self.marks.is_blank[index];
        if !is_stale(&index) {
            return Ok(());
        }
        let parameters = &self.layout.parameters;
        let bucket = parameters[index].bucket;
        let reach = match self.backend.is_host() {
            true => index..index + 1,
            false => self.layout.buckets[bucket].parameters.clone(),
        };
        let first = index - (reach.start..index).rev().take_while(is_stale).count();
        let last = index + (index + 1..reach.end).take_while(is_stale).count();
        let elements = parameters[first].range.start..parameters[last].range.end;
        let gradients = &mut GradBucket::at(self.grads, bucket).gradients;
        DeviceSliceMut::of(gradients, self.layout.stored(&elements))?.zero()?;
        self.marks.is_blank[first..=last].fill(true);
        Ok(())
    }

    /// Keeps an open parameter's bucket from travelling before `fence`.
    pub fn fence(&mut self, index: usize, fence: impl Fence) {
        let slot = &mut self.grads[self.layout.parameters[index].bucket];
        *slot = slot.take().map(|grads| GradBucket {
            gradients: grads.gradients.after(fence),
            ..grads
        });
    }

    pub fn zero(&mut self) -> Result<()> {
        self.marks.expect_none("zero the gradients")?;
        for grads in self.grads.iter_mut().flatten() {
            DeviceSliceMut::all_of(&mut grads.gradients)?.zero()?;
        }
        for index in 0..self.marks.of.len() {
            self.marks.is_blank[index] = self.is_unwritten(index);
        }
        Ok(())
    }

    /// Closes an open parameter, and sets its bucket going if it was the last.
    pub fn mark(&mut self, index: usize, mark: Mark) -> Result<()> {
        self.close(index, mark)?;
        let bucket = self.layout.parameters[index].bucket;
        let is_full = self.marks.marked[bucket] == self.layout.buckets[bucket].parameters.len();
        if let Some(overlap) = self.overlap.filter(|_| is_full) {
            overlap.offer(bucket, self.grads[bucket].take(), self.marks.samples);
        }
        Ok(())
    }

    /// Marks every parameter that is still open. A framework writes its own buffers unseen.
    pub fn close_all(&mut self) -> Result<()> {
        for index in 0..self.marks.of.len() {
            match (
                self.marks.of[index],
                self.layout.parameters[index].declared.is_foreign,
            ) {
                (Mark::Ready | Mark::Absent, _) => {}
                (Mark::Untouched, false) => self.close(index, Mark::Absent)?,
                _ => self.close(index, Mark::Ready)?,
            }
        }
        Ok(())
    }

    /// Puts in the bucket what is to be summed for this parameter.
    fn close(&mut self, index: usize, mark: Mark) -> Result<()> {
        // A mean over no samples may well be NaN, which a weight of zero would not hide.
        let mark = if self.marks.samples == 0 {
            Mark::Absent
        } else {
            mark
        };
        if mark == Mark::Ready {
            self.start_from_zero(index)?;
        }
        let parameter = &self.layout.parameters[index];
        let (GradBucket { gradients, rounded }, bytes) = (
            GradBucket::at(self.grads, parameter.bucket),
            self.layout.stored(&parameter.range),
        );
        let halved = bytes_of(&parameter.range, size_of::<u16>());
        match (rounded, mark) {
            (None, Mark::Absent) if !self.marks.is_blank[index] => {
                gradients.synchronize(self.marks.timeout)?;
                DeviceSliceMut::of(gradients, bytes)?.zero()?;
                self.marks.is_blank[index] = !parameter.declared.is_foreign;
            }
            (None, _) => {}
            (Some(rounded), Mark::Absent) => {
                if !self.marks.is_rounded_blank[index] {
                    DeviceSliceMut::of(rounded, halved)?.zero()?;
                    self.marks.is_rounded_blank[index] = true;
                }
            }
            (Some(rounded), _) => {
                self.marks.is_rounded_blank[index] = false;
                let residuals = &mut self.residuals[parameter.bucket];
                gradients.synchronize(self.marks.timeout)?;
                match self.backend {
                    Backend::Host => compress(
                        cast(&gradients.as_bytes()?[bytes.clone()]),
                        cast_mut(&mut residuals.as_bytes_mut()?[bytes]),
                        cast_mut(&mut rounded.as_bytes_mut()?[halved]),
                    ),
                    Backend::Device(accelerator) => accelerator.compress(
                        &DeviceSlice::of(gradients, bytes.clone())?,
                        &DeviceSliceMut::of(residuals, bytes)?,
                        &DeviceSliceMut::of(rounded, halved)?,
                    )?,
                }
            }
        }
        self.marks.of[index] = mark;
        self.marks.marked[parameter.bucket] += 1;
        self.marks.has_any = true;
        Ok(())
    }
}
