//! The gradients while they are computed, and what makes each ready to travel.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use tensor_transport::{Fence, Tensor};

use super::buckets::GradientBucket;
use super::headroom::Headroom;
use super::layout::ModelLayout;
use super::memory::ServerMemory;
use super::overlap::Overlap;
use crate::collective::{Backend, bytes_of};
#[cfg(feature = "cuda")]
use crate::device_slice::DeviceSlice;
use crate::device_slice::DeviceSliceMut;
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
    /// Whether a parameter's gradients are known to be zeros, so that they need not be zeroed again.
    is_blank: Vec<bool>,
    /// The same for their compressed copy.
    is_rounded_blank: Vec<bool>,
    pub samples: u64,
    /// How long the work behind a fence may take.
    pub timeout: Duration,
    /// Without it, every bucket is summed as soon as it is marked.
    pub headroom: Option<Headroom>,
}

impl Marks {
    pub fn new(layout: &ModelLayout, timeout: Duration) -> Self {
        Self {
            of: vec![Mark::Untouched; layout.parameters.len()],
            is_blank: (layout.parameters.iter().map(|it| !it.is_foreign)).collect(),
            is_rounded_blank: vec![true; layout.parameters.len()],
            marked: vec![0; layout.buckets.len()],
            samples: 1,
            timeout,
            headroom: None,
        }
    }

    pub fn clear(&mut self) {
        self.of.fill(Mark::Untouched);
        self.marked.fill(0);
        self.samples = 1;
        self.headroom.iter_mut().for_each(Headroom::end_pass);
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
        match self.marked.iter().any(|&count| count > 0) {
            true => Err(Error::OutOfTurn {
                action,
                when: "between marking a gradient and the step",
            }),
            false => Ok(()),
        }
    }
}

pub(super) struct Backward<'a> {
    pub layout: &'a ModelLayout,
    backend: &'a Backend,
    pub marks: &'a mut Marks,
    buckets: &'a mut [Option<GradientBucket>],
    residuals: &'a mut [Tensor],
    overlap: Option<&'a Overlap>,
}

impl<'a> Backward<'a> {
    pub fn split(
        layout: &'a ModelLayout,
        backend: &'a Backend,
        marks: &'a mut Marks,
        memory: &'a mut ServerMemory,
    ) -> (&'a [Tensor], Self) {
        let backward = Self {
            layout,
            backend,
            marks,
            buckets: &mut memory.gradients,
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
        for index in indices {
            self.start_from_zero(index)?;
        }
        let mut order: [usize; N] = std::array::from_fn(|place| place);
        order.sort_unstable_by_key(|&place| indices[place]);
        let mut parts = [(); N].map(|()| <&mut [u8]>::default());
        let mut buckets = self.buckets.iter_mut().enumerate();
        // What is left of the bucket that the last part came from, and where in it that starts.
        let (mut bucket, mut rest, mut rest_at) = (None, &mut [][..], 0);
        for place in order {
            self.marks.borrow(indices[place]);
            let parameter = &self.layout.parameters[indices[place]];
            if bucket.replace(parameter.bucket) != Some(parameter.bucket) {
                let slot = buckets.find(|(number, _)| *number == parameter.bucket);
                let gradients = slot.and_then(|(_, slot)| slot.as_mut());
                let gradients = gradients.expect("a bucket stays until all of it is marked");
                (rest, rest_at) = (gradients.values.as_bytes_mut()?, 0);
            }
            let bytes = parameter.bytes(&parameter.range);
            (parts[place], rest) = rest[bytes.start - rest_at..].split_at_mut(bytes.len());
            rest_at = bytes.end;
        }
        Ok(parts)
    }

    /// The gradients of an open parameter, wherever they are, and whatever they hold.
    pub fn borrow(&mut self, index: usize) -> Result<DeviceSliceMut<'_>> {
        self.marks.borrow(index);
        let parameter = &self.layout.parameters[index];
        let gradients = &mut GradientBucket::at(self.buckets, parameter.bucket).values;
        DeviceSliceMut::of(gradients, parameter.bytes(&parameter.range))
    }

    /// Whether a parameter is in pool memory, where nobody has had a chance to write it in this step.
    fn is_unwritten(&self, index: usize) -> bool {
        self.marks.of[index] == Mark::Untouched && !self.layout.parameters[index].is_foreign
    }

    /// Clears what the last step left, on the first use in this one. On a device each call costs
    /// more than its bytes, so the neighbours in the bucket are cleared in the same one.
    pub fn start_from_zero(&mut self, index: usize) -> Result<()> {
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
        let gradients = &mut GradientBucket::at(self.buckets, bucket).values;
        DeviceSliceMut::of(gradients, parameters[index].bytes(&elements))?.zero()?;
        self.marks.is_blank[first..=last].fill(true);
        Ok(())
    }

    /// Keeps an open parameter's bucket from travelling before `fence`.
    pub fn fence(&mut self, index: usize, fence: impl Fence) {
        let slot = &mut self.buckets[self.layout.parameters[index].bucket];
        *slot = slot.take().map(|bucket| GradientBucket {
            values: bucket.values.after(fence),
            ..bucket
        });
    }

    pub fn zero(&mut self) -> Result<()> {
        self.marks.expect_none("zero the gradients")?;
        for bucket in self.buckets.iter_mut().flatten() {
            DeviceSliceMut::all_of(&mut bucket.values)?.zero()?;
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
        if let Some(overlap) = self.overlap.filter(|_| is_full)
            && (self.marks.headroom.as_mut()).is_none_or(Headroom::admits_next)
        {
            overlap.offer(bucket, self.buckets[bucket].take(), self.marks.samples);
        }
        Ok(())
    }

    /// Marks every parameter that is still open. A framework writes its own buffers unseen.
    pub fn close_all(&mut self) -> Result<()> {
        for (index, parameter) in self.layout.parameters.iter().enumerate() {
            match (self.marks.of[index], parameter.is_foreign) {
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
        let mark = match self.marks.samples {
            0 => Mark::Absent,
            _ => mark,
        };
        if mark == Mark::Ready {
            self.start_from_zero(index)?;
        }
        let parameter = &self.layout.parameters[index];
        let GradientBucket { values, rounded } = GradientBucket::at(self.buckets, parameter.bucket);
        let bytes = parameter.bytes(&parameter.range);
        let halved = bytes_of(&parameter.range, size_of::<u16>());
        match (rounded, mark) {
            (None, Mark::Absent) if !self.marks.is_blank[index] => {
                values.synchronize(self.marks.timeout)?;
                DeviceSliceMut::of(values, bytes)?.zero()?;
                self.marks.is_blank[index] = !parameter.is_foreign;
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
                values.synchronize(self.marks.timeout)?;
                match self.backend {
                    Backend::Host => compress(
                        cast(&values.as_bytes()?[bytes.clone()]),
                        cast_mut(&mut residuals.as_bytes_mut()?[bytes]),
                        cast_mut(&mut rounded.as_bytes_mut()?[halved]),
                    ),
                    #[cfg(feature = "cuda")]
                    Backend::Device(accelerator) => accelerator.compress(
                        &DeviceSlice::of(values, bytes.clone())?,
                        &DeviceSliceMut::of(residuals, bytes)?,
                        &DeviceSliceMut::of(rounded, halved)?,
                    )?,
                }
            }
        }
        self.marks.of[index] = mark;
        self.marks.marked[parameter.bucket] += 1;
        Ok(())
    }
}
