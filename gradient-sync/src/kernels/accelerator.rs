//! The same arithmetic on a GPU. Each call returns when its kernel is done, unless it says otherwise.
//!
//! A wait that times out leaves its kernel running. The pools then keep what it may touch.

use tensor_transport::communicator::DeviceId;
use tensor_transport::gpu_direct::kernels::{
    self as device, Reduction, SQUARES_PER_SUM, Shard, Update,
};
use tensor_transport::gpu_direct::{self, Stream};
use tensor_transport::{DType, Gpu, Layout, Pool, Tensor};

use super::{Arrays, Fold};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::optimizer::Formula;
use crate::{Error, ReduceOp, Result, Step};

pub(crate) struct Accelerator {
    gpu: Gpu,
    /// Of its own, so that a kernel waits for no work of the user's.
    stream: Stream,
}

impl Accelerator {
    pub fn new(id: DeviceId) -> Result<Self> {
        let gpu = Gpu::with_id(id).map_err(|error| blame(id, error))?;
        let stream = gpu.stream().map_err(|error| blame(id, error))?;
        Ok(Self { gpu, stream })
    }

    fn id(&self) -> DeviceId {
        self.gpu.id()
    }

    pub fn pool(&self) -> &Pool {
        self.gpu.pool()
    }

    fn finish(&self, launched: gpu_direct::Result<()>) -> Result<()> {
        let finished = launched.and(self.stream.synchronize());
        finished.map_err(|error| blame(self.id(), error))
    }

    /// # Safety
    /// As [`Fold::run`], with all the memory on this GPU.
    pub unsafe fn fold(
        &self,
        fold: &Fold<'_>,
        sources: &[*const u8],
        targets: &[*mut u8],
        count: usize,
    ) -> Result<()> {
        let mut reduction =
            Reduction::new(element(fold.dtype), operator(fold.op)).divided_by(fold.divisor);
        if !fold.weights.is_empty() {
            reduction = reduction.weighted(fold.weights);
        }
        if fold.form.takes_partials {
            reduction = reduction.of_partials();
        }
        if fold.form.gives_partial {
            reduction = reduction.unrounded();
        }
        // SAFETY: passed on to the caller, whose memory outlasts the kernel.
        self.finish(unsafe {
            self.gpu
                .reduce(self.stream.as_raw(), &reduction, sources, targets, count)
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        self.finish(Ok(()))
    }

    /// Returns at once.
    ///
    /// # Safety
    /// The arrays are on this GPU, and are the kernel's alone until [`synchronize`](Self::synchronize).
    pub unsafe fn start_update(
        &self,
        formula: Formula,
        step: Step,
        scale: f64,
        arrays: &Arrays<'_>,
    ) -> Result<()> {
        let (number, rate) = (step.number(), step.learning_rate());
        let update = match formula {
            Formula::Sgd {
                momentum,
                nesterov,
                decay,
            } => Update::sgd(rate, momentum, nesterov, decay),
            Formula::Adam {
                betas,
                epsilon,
                decay,
                is_decoupled: false,
            } => Update::adam(number, rate, betas, epsilon, decay),
            Formula::Adam {
                betas,
                epsilon,
                decay,
                ..
            } => Update::adamw(number, rate, betas, epsilon, decay),
        };
        let shard = Shard::new(
            element(arrays.dtype),
            arrays.weights,
            arrays.gradients,
            arrays.count,
        )
        .state(arrays.state);
        let shard = arrays.master.map_or(shard, |master| shard.master(master));
        // SAFETY: passed on to the caller.
        let launched = unsafe {
            self.gpu
                .update(self.stream.as_raw(), &update.gradient_scale(scale), &shard)
        };
        launched.map_err(|error| blame(self.id(), error))
    }

    /// `values` are on this GPU.
    pub fn sum_of_squares(&self, dtype: DType, values: &DeviceSlice<'_>) -> Result<f64> {
        let count = values.len() / dtype.size();
        let layout = Layout::new(DType::F64, [count.div_ceil(SQUARES_PER_SUM)])?;
        let room = self
            .pool()
            .alloc(layout.byte_len())
            .map_err(tensor_transport::Error::from)?;
        let sums = Tensor::from_buffer(room, layout)?;
        let (stream, element) = (self.stream.as_raw(), element(dtype));
        // SAFETY: the values are borrowed, and the sums have room for each run of them.
        self.finish(unsafe {
            self.gpu.sum_squares(
                stream,
                element,
                values.as_ptr(),
                count,
                sums.as_ptr().cast(),
            )
        })?;
        Ok(sums.to_vec::<f64>()?.into_iter().sum())
    }

    /// As [`compress`](super::compress). All are on this GPU, and have the same number of elements.
    pub fn compress(
        &self,
        gradients: &DeviceSlice<'_>,
        residuals: &DeviceSliceMut<'_>,
        rounded: &DeviceSliceMut<'_>,
    ) -> Result<()> {
        let (count, from) = (
            gradients.len() / size_of::<f32>(),
            gradients.as_ptr().cast(),
        );
        assert_eq!(
            (residuals.len(), rounded.len()),
            (gradients.len(), count * size_of::<u16>())
        );
        let (residuals, rounded) = (residuals.as_ptr().cast(), rounded.as_ptr().cast());
        // SAFETY: all three hold `count` elements, and are borrowed until the kernel is done.
        self.finish(unsafe {
            self.gpu
                .compress(self.stream.as_raw(), from, residuals, rounded, count)
        })
    }
}

fn blame(device: DeviceId, error: gpu_direct::Error) -> Error {
    Error::Transport(tensor_transport::communicator::device_error(device, error))
}

fn element(dtype: DType) -> device::DType {
    match dtype {
        DType::Bool => device::DType::Bool,
        DType::U8 => device::DType::U8,
        DType::I8 => device::DType::I8,
        DType::U16 => device::DType::U16,
        DType::I16 => device::DType::I16,
        DType::U32 => device::DType::U32,
        DType::I32 => device::DType::I32,
        DType::U64 => device::DType::U64,
        DType::I64 => device::DType::I64,
        DType::F16 => device::DType::F16,
        DType::BF16 => device::DType::BF16,
        DType::F32 => device::DType::F32,
        DType::F64 => device::DType::F64,
        other => unreachable!("{other} has no reduction on the host either"),
    }
}

fn operator(op: ReduceOp) -> device::ReduceOp {
    match op {
        ReduceOp::Sum | ReduceOp::Avg => device::ReduceOp::Sum,
        ReduceOp::Product => device::ReduceOp::Product,
        ReduceOp::Min => device::ReduceOp::Min,
        ReduceOp::Max => device::ReduceOp::Max,
        ReduceOp::And => device::ReduceOp::And,
        ReduceOp::Or => device::ReduceOp::Or,
        ReduceOp::Xor => device::ReduceOp::Xor,
    }
}
