//! The gradients while they are computed, and what makes each ready to travel.

use std::mem;
use std::ops::Range;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use tensor_transport::{Fence, Tensor};

use super::batch::ServerKernels;
use super::buckets::GradientBucket;
use super::headroom::Headroom;
use super::layout::ModelLayout;
use super::memory::ServerMemory;
use super::overlap::Overlap;
use crate::collective::bytes_of;
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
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
    kernels: &'a ServerKernels,
    pub marks: &'a mut Marks,
    buckets: &'a mut [Option<GradientBucket>],
    residuals: &'a mut [Tensor],
    overlap: Option<&'a Overlap>,
}

impl<'a> Backward<'a> {
    pub fn split(
        layout: &'a ModelLayout,
        kernels: &'a ServerKernels,
        marks: &'a mut Marks,
        memory: &'a mut ServerMemory,
    ) -> (&'a [Tensor], Self) {
        let backward = Self {
            layout,
            kernels,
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

    fn is_stale(&self, index: usize) -> bool {
        self.is_unwritten(index) && !self.marks.is_blank[index]
    }

    /// Clears what the last step left, on the first use in this one. On a device each call costs
    /// more than its bytes, so the rest of the bucket is cleared in the same one.
    pub fn start_from_zero(&mut self, index: usize) -> Result<()> {
        if !self.is_stale(index) {
            return Ok(());
        }
        let bucket = self.layout.parameters[index].bucket;
        let reach = match self.kernels.is_host() {
            true => index..index + 1,
            false => self.layout.buckets[bucket].parameters.clone(),
        };
        let mut batch = self.kernels.batch();
        for index in reach.clone() {
            if self.is_stale(index) {
                let parameter = &self.layout.parameters[index];
                let gradients = &mut GradientBucket::at(self.buckets, bucket).values;
                let bytes = DeviceSliceMut::of(gradients, parameter.bytes(&parameter.range))?;
                // SAFETY: parameters are apart, and the bucket is borrowed for longer than the batch.
                unsafe { batch.zero(bytes) };
            }
        }
        batch.finish()?;
        for index in reach {
            self.marks.is_blank[index] |= self.is_unwritten(index);
        }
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
        let mut batch = self.kernels.batch();
        for bucket in self.buckets.iter_mut().flatten() {
            // SAFETY: the buckets are borrowed for longer than the batch.
            unsafe { batch.zero(DeviceSliceMut::all_of(&mut bucket.values)?) };
        }
        batch.finish()?;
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
            if !self.kernels.is_host() {
                self.prepare(self.layout.buckets[bucket].parameters.clone())?;
            }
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
        match self.kernels.is_host() {
            true => Ok(()),
            false => self.prepare(0..self.layout.parameters.len()),
        }
    }

    /// The host prepares a parameter now, while it is in the cache. A device prepares all of a
    /// bucket just before that travels.
    fn close(&mut self, index: usize, mark: Mark) -> Result<()> {
        // A mean over no samples may well be NaN, which a weight of zero would not hide.
        let mark = match self.marks.samples {
            0 => Mark::Absent,
            _ => mark,
        };
        if mark == Mark::Ready {
            self.start_from_zero(index)?;
        }
        let before = mem::replace(&mut self.marks.of[index], mark);
        if self.kernels.is_host() {
            (self.prepare(index..index + 1)).inspect_err(|_| self.marks.of[index] = before)?;
        }
        self.marks.marked[self.layout.parameters[index].bucket] += 1;
        Ok(())
    }

    /// Puts in the buckets what is to be summed for some marked parameters. It skips the buckets
    /// that have left already.
    fn prepare(&mut self, indices: Range<usize>) -> Result<()> {
        let (marks, mut batch) = (&mut *self.marks, self.kernels.batch());
        let parameters = indices.clone().zip(&self.layout.parameters[indices]);
        for (index, parameter) in parameters.clone() {
            let Some(GradientBucket {
                values, rounded, ..
            }) = &mut self.buckets[parameter.bucket]
            else {
                continue;
            };
            let bytes = parameter.bytes(&parameter.range);
            let halved = bytes_of(&parameter.range, size_of::<u16>());
            // SAFETY: parameters are apart, the user's work on them is waited for, and the buckets
            // and residuals are borrowed for longer than the batch.
            unsafe {
                match (rounded, marks.of[index]) {
                    (None, Mark::Absent) if !marks.is_blank[index] => {
                        values.synchronize(marks.timeout)?;
                        batch.zero(DeviceSliceMut::of(values, bytes)?);
                    }
                    (None, _) => {}
                    (Some(_), Mark::Absent) if marks.is_rounded_blank[index] => {}
                    (Some(rounded), Mark::Absent) => {
                        batch.zero(DeviceSliceMut::of(rounded, halved)?)
                    }
                    (Some(rounded), _) => {
                        marks.is_rounded_blank[index] = false;
                        values.synchronize(marks.timeout)?;
                        batch.compress(
                            DeviceSlice::of(values, bytes.clone())?,
                            DeviceSliceMut::of(&mut self.residuals[parameter.bucket], bytes)?,
                            DeviceSliceMut::of(rounded, halved)?,
                        );
                    }
                }
            }
        }
        batch.finish()?;
        for (index, parameter) in parameters.filter(|(index, _)| marks.of[*index] == Mark::Absent) {
            match &self.buckets[parameter.bucket] {
                Some(bucket) if bucket.rounded.is_some() => marks.is_rounded_blank[index] = true,
                Some(_) => marks.is_blank[index] |= !parameter.is_foreign,
                None => {}
            }
        }
        Ok(())
    }
}
