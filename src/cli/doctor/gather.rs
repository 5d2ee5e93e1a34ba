//! Collecting a value from every rank, even where some pairs of ranks cannot connect.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Element, Group, ReduceOp};

/// A reduction this short uses only connections that the join has made. A gather might need more.
const SHORT_BYTES: usize = 8 << 10;

pub fn from_all<T: Serialize + DeserializeOwned>(group: &Group, own: &T) -> Result<Vec<T>> {
    let own = serde_json::to_vec(own)?;
    let mut lengths = vec![0; group.size()];
    lengths[group.rank()] = own.len() as u32;
    merge(group, &mut lengths)?;

    let start_of = |rank| lengths[..rank].iter().map(|&len| len as usize).sum();
    let mut all = vec![0; start_of(group.size())];
    all[start_of(group.rank())..][..own.len()].copy_from_slice(&own);
    merge(group, &mut all)?;
    (0..group.size())
        .map(|rank| {
            Ok(serde_json::from_slice(
                &all[start_of(rank)..start_of(rank + 1)],
            )?)
        })
        .collect()
}

/// Each element is zero on all ranks but one.
fn merge<T: Element>(group: &Group, values: &mut [T]) -> crate::Result<()> {
    (values.chunks_mut(SHORT_BYTES / size_of::<T>()))
        .try_for_each(|part| group.all_reduce(part, ReduceOp::Max))
}
