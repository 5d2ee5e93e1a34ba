//! candle's tensors as ours, and back.

use std::fmt;

use candle_core::{CpuStorage, Device, Result, Storage, bail};
use tensor_transport::{DType, Key, Layout, Node, Peer, Tensor, View};
use zerocopy::IntoBytes;

use super::wrap;

/// The dtypes that both sides have.
const DTYPES: [(candle_core::DType, DType); 11] = [
    (candle_core::DType::U8, DType::U8),
    (candle_core::DType::U32, DType::U32),
    (candle_core::DType::I16, DType::I16),
    (candle_core::DType::I32, DType::I32),
    (candle_core::DType::I64, DType::I64),
    (candle_core::DType::F16, DType::F16),
    (candle_core::DType::BF16, DType::BF16),
    (candle_core::DType::F32, DType::F32),
    (candle_core::DType::F64, DType::F64),
    (candle_core::DType::F8E4M3, DType::F8E4M3),
    (candle_core::DType::F8E8M0, DType::F8E8M0),
];

/// Sends `tensor`, and blocks until `peer` has accepted it. The peer need not use candle.
///
/// Two nodes that both send before they receive will time out. To send without blocking, give the
/// result of [`from_candle`] to [`Node::send`].
///
/// # Errors
/// For a dtype that is smaller than a byte, and as [`Node::send_from`].
pub fn send(
    node: &Node,
    peer: Peer,
    key: impl Into<Key>,
    tensor: &candle_core::Tensor,
) -> Result<()> {
    with_view(tensor, |view| node.send_from(peer, key, view))
}

/// Blocks until `peer` has sent a tensor under `key`, and puts it on `device`.
///
/// # Errors
/// If the peer dies or the node's timeout passes, and as [`to_candle`]. In that case the error wraps
/// the tensor that arrived, as [`Unconverted`].
pub fn recv(
    node: &Node,
    peer: Peer,
    key: impl Into<Key>,
    device: &Device,
) -> Result<candle_core::Tensor> {
    let on_host = node.with_pool(node.pool());
    let tensor = on_host.recv(peer, key).wait().map_err(wrap)?;
    to_candle(&tensor, device).map_err(|error| candle_core::Error::WrappedContext {
        wrapped: Box::new(Unconverted(tensor)),
        context: error.to_string(),
    })
}

/// A tensor that [`recv`] has accepted, and could not give to candle.
#[derive(Debug)]
pub struct Unconverted(pub Tensor);

impl fmt::Display for Unconverted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this error holds the {} that arrived", self.0.layout())
    }
}

impl std::error::Error for Unconverted {}

/// A copy of `tensor` in `node`'s pool, in logical order, to send, publish or reduce.
///
/// # Errors
/// For a dtype that is smaller than a byte, or if the memory cannot be had.
pub fn from_candle(node: &Node, tensor: &candle_core::Tensor) -> Result<Tensor> {
    with_view(tensor, |view| node.copy_of(&view))
}

/// A copy of `tensor` on `device`.
///
/// # Errors
/// For a dtype that candle lacks, or if `tensor` is not in host memory.
pub fn to_candle(tensor: &Tensor, device: &Device) -> Result<candle_core::Tensor> {
    let Some(&(dtype, _)) = DTYPES.iter().find(|(_, ours)| *ours == tensor.dtype()) else {
        bail!(
            "candle has no dtype for {}; convert it where it is made",
            tensor.layout()
        )
    };
    // An empty tensor may have other dimensions of any length, on which candle would overflow.
    let mut lens = tensor.shape().iter().filter(|&&len| len != 0);
    if lens
        .try_fold(1usize, |all, &len| all.checked_mul(len))
        .is_none()
    {
        bail!("the shape of {} is too large for candle", tensor.layout())
    }
    let bytes = tensor.as_bytes().map_err(wrap)?;
    candle_core::Tensor::from_raw_buffer(bytes, dtype, tensor.shape(), device)
}

pub(super) fn dtype_of(dtype: candle_core::DType) -> Result<DType> {
    match DTYPES.iter().find(|(theirs, _)| *theirs == dtype) {
        Some(&(_, ours)) => Ok(ours),
        None => Err(cannot_travel(dtype)),
    }
}

fn cannot_travel(dtype: candle_core::DType) -> candle_core::Error {
    candle_core::Error::msg(format!(
        "{} tensors cannot travel, since their elements are not whole bytes; pack them into u8",
        dtype.as_str()
    ))
}

fn with_view<R>(
    tensor: &candle_core::Tensor,
    read: impl FnOnce(View<'_>) -> tensor_transport::Result<R>,
) -> Result<R> {
    let layout = Layout::new(dtype_of(tensor.dtype())?, tensor.dims()).map_err(wrap)?;
    with_bytes(tensor, |bytes| read(View::from_bytes(bytes, layout)?))?.map_err(wrap)
}

/// Lends the elements in logical order, with no copy if they lie so in host memory.
pub(super) fn with_bytes<R>(
    tensor: &candle_core::Tensor,
    read: impl FnOnce(&[u8]) -> R,
) -> Result<R> {
    // Its offset may lie beyond its storage.
    if tensor.elem_count() == 0 {
        return Ok(read(&[]));
    }
    let tensor = match tensor.dtype() {
        // candle only stores these, and cannot rearrange them.
        candle_core::DType::F8E8M0 => tensor.detach(),
        _ => tensor.detach().contiguous()?,
    };
    let tensor = tensor.to_device(&Device::Cpu)?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        bail!("a tensor did not move to the CPU")
    };
    let dense = layout.start_offset()..layout.start_offset() + tensor.elem_count();
    Ok(match storage {
        CpuStorage::U8(all) => read(&all[dense]),
        CpuStorage::U32(all) => read(all[dense].as_bytes()),
        CpuStorage::I16(all) => read(all[dense].as_bytes()),
        CpuStorage::I32(all) => read(all[dense].as_bytes()),
        CpuStorage::I64(all) => read(all[dense].as_bytes()),
        CpuStorage::F16(all) => read(all[dense].as_bytes()),
        CpuStorage::BF16(all) => read(all[dense].as_bytes()),
        CpuStorage::F32(all) => read(all[dense].as_bytes()),
        CpuStorage::F64(all) => read(all[dense].as_bytes()),
        CpuStorage::F8E4M3(all) => read(&Vec::from_iter(all[dense].iter().map(|it| it.to_bits()))),
        CpuStorage::F8E8M0(all) => read(&Vec::from_iter(tensor.strided_index().map(|at| all[at]))),
        _ => return Err(cannot_travel(tensor.dtype())),
    })
}

/// A tensor with the dtype, the shape and the device of `model`, and these bytes.
pub(super) fn like(model: &candle_core::Tensor, bytes: &[u8]) -> Result<candle_core::Tensor> {
    candle_core::Tensor::from_raw_buffer(bytes, model.dtype(), model.dims(), model.device())
}
