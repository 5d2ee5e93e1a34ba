//! Carries many of candle's tensors through a few large collectives.

use candle_core::{Result, Tensor, Var};
use tensor_transport::Layout;

use super::tensors::{dtype_of, like, with_bytes};
use super::wrap;
use crate::Group;

/// The size of the parameter server's buckets. A larger variable is a bucket by itself.
const BUCKET_BYTES: usize = 25 << 20;

/// A variable, and this rank's tensor of its dtype and shape. `None` stands for zeros.
pub(super) type Entry<'a> = (&'a Var, Option<Tensor>);

/// Runs `collective` on buckets of the entries' tensors, and gives each variable's result to `take`.
/// Every rank has the same variables, in the same order.
pub(super) fn exchange<'a>(
    group: &Group,
    entries: impl Iterator<Item = Entry<'a>>,
    collective: impl Fn(crate::Tensor) -> crate::Result<crate::Tensor>,
    mut take: impl FnMut(&Var, Tensor) -> Result<()>,
) -> Result<()> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(var, _)| var.dtype().as_str());
    let mut rest = &mut entries[..];
    while !rest.is_empty() {
        let bucket;
        (bucket, rest) = rest.split_at_mut(first_bucket_len(rest));
        let results = collective(pack(group, bucket)?).map_err(wrap)?;
        let mut results = results.as_bytes().map_err(wrap)?;
        for (var, tensor) in bucket {
            // If this frees it, the result takes its place, and no new page is touched.
            *tensor = None;
            let own;
            (own, results) = results.split_at(byte_len(var));
            take(var, like(var, own)?)?;
        }
    }
    Ok(())
}

fn first_bucket_len(entries: &[Entry<'_>]) -> usize {
    let (dtype, mut bytes) = (entries[0].0.dtype(), 0);
    let fitting = entries.iter().take_while(|(var, _)| {
        bytes += byte_len(var);
        var.dtype() == dtype && bytes <= BUCKET_BYTES
    });
    fitting.count().max(1)
}

fn pack(group: &Group, bucket: &[Entry<'_>]) -> Result<crate::Tensor> {
    let count: usize = bucket.iter().map(|(var, _)| var.elem_count()).sum();
    let layout = Layout::new(dtype_of(bucket[0].0.dtype())?, [count]).map_err(wrap)?;
    let buffer = group.transport().pool().alloc(layout.byte_len());
    let buffer = buffer
        .map_err(tensor_transport::Error::from)
        .map_err(wrap)?;
    let mut packed = crate::Tensor::from_buffer(buffer, layout).map_err(wrap)?;
    let mut room = packed.as_bytes_mut().map_err(wrap)?;
    for (var, tensor) in bucket {
        let own;
        (own, room) = room.split_at_mut(byte_len(var));
        match tensor {
            Some(tensor) => with_bytes(tensor, |bytes| own.copy_from_slice(bytes))?,
            None => own.fill(0),
        }
    }
    Ok(packed)
}

fn byte_len(var: &Var) -> usize {
    var.elem_count() * var.dtype().size_in_bytes()
}
