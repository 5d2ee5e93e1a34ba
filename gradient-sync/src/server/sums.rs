//! Summing a bucket's gradients to their owners, with each rank weighted by its samples.

use tensor_transport::DType;

use super::buckets::GradBucket;
use super::fingerprint::Settings;
use crate::collective::{
    Arithmetic, Call, Destination, Executor, Operand, Operands, Partition, Planner, ReduceOnly,
    ReduceSpec,
};
use crate::kernels::Reduction;
use crate::{ReduceOp, Result};

/// Every rank's number of samples in one step.
#[derive(Default)]
pub(super) struct Samples {
    /// Empty if each is 1.
    weights: Vec<f64>,
    total: usize,
}

impl Samples {
    /// `is_weighted` says whether any rank's number is not 1.
    pub async fn exchange(
        &mut self,
        executor: &mut Executor,
        call: Call,
        own: u64,
        is_weighted: bool,
    ) -> Result<()> {
        let Planner { rank, size } = executor.planner();
        self.weights.clear();
        self.total = size;
        if is_weighted {
            self.weights.resize(size, 0.0);
            self.weights[rank] = own as f64;
            executor
                .combine(call, &mut self.weights, ReduceOp::Max)
                .await?;
            self.total = self.weights.iter().sum::<f64>() as usize;
        }
        Ok(())
    }

    pub fn are_none(&self) -> bool {
        self.total == 0
    }

    pub fn spec(&self, settings: &Settings) -> ReduceSpec<'_> {
        let dtype = if settings.compresses {
            DType::BF16
        } else {
            settings.dtype
        };
        let reduction = match self.weights.is_empty() {
            true => Reduction::new(dtype, settings.op),
            false => Reduction::weighted(dtype, settings.op),
        };
        let reduction = reduction.expect("the builder allows only sums of floats");
        ReduceSpec {
            reduction: if settings.compresses {
                reduction.unrounded()
            } else {
                reduction
            },
            weights: &self.weights,
            total: self.total.max(1),
        }
    }
}

/// Puts the combined gradients of each rank's shard in place of its own.
pub(super) async fn sum_to_owners(
    executor: &mut Executor,
    call: Call,
    grads: &mut GradBucket,
    shards: &Partition,
    spec: ReduceSpec<'_>,
) -> Result<()> {
    let input = grads.rounded.as_mut().map(Operand::of);
    let operands = Operands::new(input, Operand::of(&mut grads.gradients));
    let sharding = (shards, Destination::Owner);
    (executor.update(
        call,
        operands,
        sharding,
        Arithmetic::new(Some(spec), &mut ReduceOnly),
    ))
    .await
}
