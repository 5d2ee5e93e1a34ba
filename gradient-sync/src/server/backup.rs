//! An owner's weights from before a framework's optimizer changed them in place, in case the second
//! half of the step is refused.

use std::ops::Range;

use tensor_transport::{DType, Pool, Tensor};

use super::buckets::zeros;
use super::layout::ModelLayout;
use crate::Result;
use crate::device_slice::{DeviceSlice, DeviceSliceMut};

pub(super) struct Backup {
    copies: Tensor,
    /// For each parameter, the place of the rank's own part in the copies.
    places: Vec<Range<usize>>,
    is_taken: Vec<bool>,
}

impl Backup {
    pub fn new(pool: &Pool, layout: &ModelLayout) -> Result<Self> {
        let mut end = 0;
        let places = Vec::from_iter(layout.parameters.iter().map(|parameter| {
            let start = end;
            end += parameter.bytes(&parameter.own).len();
            start..end
        }));
        Ok(Self {
            copies: zeros(pool, DType::U8, end)?,
            is_taken: vec![false; places.len()],
            places,
        })
    }

    /// Copies the rank's own part of a parameter, once in a step.
    pub fn take(&mut self, layout: &ModelLayout, weights: &[Tensor], index: usize) -> Result<()> {
        if !self.is_taken[index] {
            let parameter = &layout.parameters[index];
            let own = parameter.slice(weights, &parameter.own)?;
            DeviceSliceMut::of(&mut self.copies, self.places[index].clone())?.copy_from(&own)?;
            self.is_taken[index] = true;
        }
        Ok(())
    }

    /// The rank's own part of a parameter, if it may have been changed since.
    pub fn of(&self, index: usize) -> Result<Option<DeviceSlice<'_>>> {
        let copy = || DeviceSlice::of(&self.copies, self.places[index].clone());
        self.is_taken[index].then(copy).transpose()
    }

    pub fn restore(&mut self, layout: &ModelLayout, weights: &mut [Tensor]) -> Result<()> {
        for (index, parameter) in layout.parameters.iter().enumerate() {
            if let Some(copy) = self.of(index)? {
                parameter
                    .slice_mut(weights, &parameter.own)?
                    .copy_from(&copy)?;
            }
        }
        self.forget();
        Ok(())
    }

    pub fn forget(&mut self) {
        self.is_taken.fill(false);
    }
}
