//! The smallest job: every rank contributes numbers, and every rank gets their sum.
//!
//! `tensorverbs launch --ranks 4 -- target/debug/examples/all_reduce` starts it, as does mpirun.

use tensorverbs::ReduceOp;

pub(crate) fn main() -> tensorverbs::Result<()> {
    let group = tensorverbs::join_from_env()?;
    let (rank, size) = (group.rank() as u64, group.size() as u64);

    let mut values = [1, rank];
    group.all_reduce(&mut values, ReduceOp::Sum)?;
    println!("rank {rank} of {size} has {values:?}");
    assert_eq!(values, [size, (0..size).sum()]);
    Ok(())
}
