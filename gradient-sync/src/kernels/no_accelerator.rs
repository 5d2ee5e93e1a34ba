//! What stands for a GPU in a build without the `cuda` feature.

use tensor_transport::communicator::DeviceId;
use tensor_transport::{DType, ErrorKind, Pool};

use super::{Arrays, Fold};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::optimizer::Formula;
use crate::{Error, Result, Step};

pub(crate) enum Accelerator {}

impl Accelerator {
    pub fn new(id: DeviceId) -> Result<Self> {
        let reason =
            format!("a tensor is on {id}; build with the `cuda` feature to reduce it there");
        Err(Error::Transport(ErrorKind::Aborted(reason.into()).into()))
    }

    pub fn pool(&self) -> &Pool {
        match *self {}
    }

    pub unsafe fn fold(
        &self,
        _: &Fold<'_>,
        _: &[*const u8],
        _: &[*mut u8],
        _: usize,
    ) -> Result<()> {
        match *self {}
    }

    pub fn synchronize(&self) -> Result<()> {
        match *self {}
    }

    pub unsafe fn start_update(&self, _: Formula, _: Step, _: f64, _: &Arrays<'_>) -> Result<()> {
        match *self {}
    }

    pub fn sum_of_squares(&self, _: DType, _: &DeviceSlice<'_>) -> Result<f64> {
        match *self {}
    }

    pub fn compress(
        &self,
        _: &DeviceSlice<'_>,
        _: &DeviceSliceMut<'_>,
        _: &DeviceSliceMut<'_>,
    ) -> Result<()> {
        match *self {}
    }
}
