//! Makes one rank's problem an error on all, so that none is left waiting. The group survives.

use candle_core::{Result, bail};

use super::wrap;
use crate::{Group, ReduceOp};

/// Fails on every rank if `own` has failed on any, with the words of the lowest.
pub(super) fn on_every_rank<T>(group: &Group, own: Result<T>) -> Result<T> {
    let mut lowest = [own.as_ref().map_or(group.rank() as u64, |_| u64::MAX)];
    group.all_reduce(&mut lowest, ReduceOp::Min).map_err(wrap)?;
    let [rank] = lowest;
    if rank == u64::MAX {
        return own;
    }
    let problem = own.err().map(|it| it.to_string()).unwrap_or_default();
    let problem = text_of_rank(group, rank as usize, problem)?;
    bail!("on rank {rank}, {problem}")
}

/// Broadcasts text whose length only `root` knows.
pub(super) fn text_of_rank(group: &Group, root: usize, own: String) -> Result<String> {
    let mut len = [own.len() as u64];
    group.broadcast(&mut len, root).map_err(wrap)?;
    let mut bytes = own.into_bytes();
    bytes.resize(len[0] as usize, 0);
    group.broadcast(&mut bytes, root).map_err(wrap)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
