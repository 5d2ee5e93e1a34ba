//! Summing a bucket's gradients to their owners, with each rank weighted by its samples.

use tensor_transport::DType;

use super::memory::Load;
use super::outline::Settings;
use crate::channel::Communicator;
use crate::collective::{
    Aside, Call, Destination, Job, Operand, Owners, Recipe, Shards, Source, Store, Workspace,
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
        communicator: &Communicator,
        space: &mut Workspace,
        call: Call,
        own: u64,
        is_weighted: bool,
    ) -> Result<()> {
        self.weights.clear();
        self.total = communicator.size();
        if is_weighted {
            self.weights.resize(communicator.size(), 0.0);
            self.weights[communicator.rank()] = own as f64;
            space
                .combine(communicator, call, &mut self.weights, ReduceOp::Max)
                .await?;
            self.total = self.weights.iter().sum::<f64>() as usize;
        }
        Ok(())
    }

    pub fn are_none(&self) -> bool {
        self.total == 0
    }

    pub fn source(&self, settings: &Settings) -> Source<'_> {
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
        Source::Everyone(Recipe {
            reduction: if settings.compresses {
                reduction.unrounded()
            } else {
                reduction
            },
            weights: &self.weights,
            total: self.total.max(1),
        })
    }
}

/// Puts the combined gradients of each rank's shard in place of its own.
pub(super) async fn sum_to_owners(
    communicator: &Communicator,
    space: &mut Workspace,
    call: Call,
    load: &mut Load,
    shards: Shards,
    source: Source<'_>,
) -> Result<()> {
    let (owners, element) = (Owners::Even(shards), load.gradients.dtype().size());
    match &mut load.rounded {
        None => {
            let job = Job {
                owners,
                element,
                source,
                destination: Destination::Owner,
                stage: Store,
            };
            space
                .by_shards(
                    communicator,
                    call,
                    Operand::all_of(&mut load.gradients).into(),
                    job,
                )
                .await?
        }
        Some(rounded) => {
            let stage = Aside::new(
                communicator.node(),
                Operand::all_of(&mut load.gradients),
                0,
                element,
            )?;
            let job = Job {
                owners,
                element: rounded.dtype().size(),
                source,
                destination: Destination::Stage,
                stage,
            };
            space
                .by_shards(communicator, call, Operand::all_of(rounded).into(), job)
                .await?
        }
    };
    Ok(())
}
