//! The same arithmetic on a GPU. Each call returns when its kernels are done.
//!
//! A wait that times out leaves its kernel running. The pools then keep what it may touch.

use mr_registry::device::CopyRange;
use tensor_transport::communicator::DeviceId;
use tensor_transport::gpu_direct::kernels::{self as device, Operands, Reduction};
use tensor_transport::gpu_direct::{self, Stream};
use tensor_transport::{DType, Gpu, Pool};

use super::Fold;

use crate::{Error, ReduceOp, Result};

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

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn pool(&self) -> &Pool {
        self.gpu.pool()
    }

    fn finish(&self, launched: gpu_direct::Result<()>) -> Result<()> {
        let finished = launched.and(self.stream.synchronize());
        finished.map_err(|error| blame(self.gpu.id(), error))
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
        let reduction = device_reduction(fold);
        // SAFETY: passed on to the caller, whose memory outlasts the kernel.
        self.finish(unsafe {
            self.gpu
                .reduce(self.stream.as_raw(), &reduction, sources, targets, count)
        })
    }

    /// # Safety
    /// As [`Gpu::reduce_many`].
    pub unsafe fn fold_many(&self, fold: &Fold<'_>, sets: &[Operands<'_>]) -> Result<()> {
        let (stream, reduction) = (self.stream.as_raw(), device_reduction(fold));
        // SAFETY: passed on to the caller, whose memory outlasts the kernel.
        let finished = unsafe { self.gpu.reduce_many(stream, &reduction, sets) };
        finished.map_err(|error| blame(self.gpu.id(), error))
    }

    /// # Safety
    /// As [`Gpu::copy_many`].
    pub unsafe fn copy_many(&self, copies: &[CopyRange]) -> Result<()> {
        // SAFETY: passed on to the caller, whose memory outlasts the kernel.
        self.finish(unsafe { self.gpu.copy_many(self.stream.as_raw(), copies) })
    }
}

pub(crate) fn device_reduction<'a>(fold: &Fold<'a>) -> Reduction<'a> {
    let (dtype, op) = (device_dtype(fold.reduction.dtype), fold.reduction.op);
    let mut reduction = Reduction::new(dtype, operator(op)).divided_by(fold.divisor);
    if !fold.weights.is_empty() {
        reduction = reduction.weighted(fold.weights);
    }
    if fold.takes_partials {
        reduction = reduction.of_partials();
    }
    if !fold.reduction.rounds {
        reduction = reduction.unrounded();
    }
    reduction
}

pub(crate) fn blame(device: DeviceId, error: gpu_direct::Error) -> Error {
    Error::Transport(tensor_transport::communicator::device_error(device, error))
}

pub(crate) fn device_dtype(dtype: DType) -> device::DType {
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
