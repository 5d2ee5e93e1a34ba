//! A step among GPUs that map each other, in which all buckets travel together.

use super::buckets::GradientBucket;
use super::core::Core;
use super::memory::ServerMemory;
use super::sums::pass_sums_on;
use crate::Result;
use crate::collective::{Bucket, Destination};
use crate::group::CompoundCall;

impl Core {
    /// Sums what is left to sum, if the GPUs can.
    pub fn sum_mapped(
        &mut self,
        call: &mut CompoundCall<'_>,
        memory: &mut ServerMemory,
    ) -> Result<()> {
        let (layout, tally, signature) = (&self.layout, &self.tally, call.signature);
        let is_due = |bucket| tally.has_live(layout, bucket) && !tally.is_summed[bucket];
        let due = Vec::from_iter((0..layout.buckets.len()).filter(|&it| is_due(it)));
        let gradients = memory
            .gradients
            .iter_mut()
            .enumerate()
            .filter(|it| is_due(it.0));
        let buckets = Vec::from_iter(gradients.map(|(index, gradients)| {
            let gradients = gradients.as_mut().expect("the overlap has ended");
            let (input, output, destination) = gradients.operands();
            Bucket {
                input: input.map(|it| &*it),
                output,
                shards: layout.shards(index),
                is_part: destination == Destination::OwnersPart,
                known: None,
            }
        }));
        let sum = Some(tally.samples.reduce_spec(&self.settings));
        if call.guard.run(signature, async |executor| {
            executor.exchange_mapped(signature, &buckets, sum).await
        })? {
            let neighbours = self.neighbours();
            for bucket in due {
                let gradients = GradientBucket::at(&mut memory.gradients, bucket);
                (call.guard).run(signature, async |it| {
                    pass_sums_on(it, gradients, neighbours).await
                })?;
                self.tally.is_summed[bucket] = true;
            }
        }
        Ok(())
    }

    /// Returns false if the GPUs cannot. This rank has the `known` shard already.
    pub fn hand_out_mapped(
        &self,
        call: &mut CompoundCall<'_>,
        memory: &mut ServerMemory,
        known: Option<usize>,
    ) -> Result<bool> {
        let (layout, signature) = (&self.layout, call.signature);
        let weights = memory
            .weights
            .iter_mut()
            .enumerate()
            .filter(|it| self.tally.has_live(layout, it.0));
        let buckets = Vec::from_iter(weights.map(|(index, output)| Bucket {
            input: None,
            output,
            shards: layout.shards(index),
            is_part: false,
            known,
        }));
        (call.guard).run(signature, async |executor| {
            executor.exchange_mapped(signature, &buckets, None).await
        })
    }
}
