//! Sums buckets while the backward pass goes on.
//!
//! Ranks may fill their buckets in different orders, so they meet in rounds on a communicator of the
//! server's own. Each says which buckets it has ready, and those that all have are summed. A rank
//! comes to a round when it has a bucket left, or has entered the step. After a round for nothing,
//! the next waits until some rank has marked more. The round in which all have entered the step is
//! the last, and leaves the remaining buckets to it.
//!
//! A program that marks nothing has no rounds. While no rank has offered a bucket in the last step,
//! one that has offered none in this step comes only if the tally shows that another has.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use fixedbitset::FixedBitSet;
use parking_lot::Mutex;
use tensor_transport::communicator::{Communicator, Task};
use zerocopy::IntoBytes;

use super::buckets::GradientBucket;
use super::layout::ModelLayout;
use super::ring::Neighbours;
use super::settings::ServerSettings;
use super::sums::{Samples, sum_to_owners};
use crate::collective::{Call, Executor, Partition, ServerCall};
use crate::group::{supervise, supervise_until};
use crate::{Error, Group, ReduceOp, Result};

/// Flags that travel after the buckets' bits.
const IS_STEPPING: usize = 0;
const HAS_ONE_SAMPLE: usize = 1;
const FLAGS: usize = 2;

/// What the training thread and the task tell each other.
#[derive(Default)]
struct OverlapState {
    /// The buckets that are ready, but for the one that is travelling.
    buckets: Vec<Option<GradientBucket>>,
    is_summed: Vec<bool>,
    samples: u64,
    is_stepping: bool,
    /// Whether this rank has offered a bucket before the step.
    has_offered: bool,
    /// Whether anything has changed since the last report.
    has_changed: bool,
    /// Set by the last round, or for good by a failure.
    outcome: Option<Result<()>>,
}

impl OverlapState {
    /// Fills in this rank's part of a round, and returns its number of samples.
    fn report(&mut self, bits: &mut FixedBitSet) -> u64 {
        (self.unsummed().enumerate()).for_each(|(bucket, is_ready)| bits.set(bucket, is_ready));
        bits.set(self.buckets.len() + IS_STEPPING, self.is_stepping);
        bits.set(self.buckets.len() + HAS_ONE_SAMPLE, self.samples == 1);
        self.has_changed = false;
        self.samples
    }

    /// Ready once this rank has a reason to come to a round.
    fn poll_work(&self) -> Poll<()> {
        let has_work = self.is_stepping || self.unsummed().any(|is_left| is_left);
        match has_work && self.outcome.is_none() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    fn unsummed(&self) -> impl Iterator<Item = bool> {
        let buckets = self.buckets.iter().zip(&self.is_summed);
        buckets.map(|(gradients, is_summed)| gradients.is_some() && !is_summed)
    }
}

pub(super) struct Overlap {
    task: Task,
    communicator: Arc<Communicator>,
    state: Arc<Mutex<OverlapState>>,
    /// Whether any rank offered a bucket in the last step. It is the same on all.
    pub was_used: bool,
}

impl Overlap {
    pub fn new(
        group: &Group,
        server: u32,
        settings: ServerSettings,
        layout: &ModelLayout,
        neighbours: Option<Neighbours>,
    ) -> Result<Self> {
        let (communicator, executor) = group.communicator_for_server(server)?;
        let count = layout.buckets.len();
        let state = Arc::new(Mutex::new(OverlapState {
            buckets: (0..count).map(|_| None).collect(),
            is_summed: vec![false; count],
            ..OverlapState::default()
        }));
        let rounds = Rounds {
            communicator: communicator.clone(),
            executor,
            state: state.clone(),
            call: Call::of_server(ServerCall::SumEarly, server, 0),
            settings,
            neighbours,
            shards: (0..count).map(|bucket| layout.shards(bucket)).collect(),
        };
        let task = Task::new(communicator.clone(), rounds.attend());
        Ok(Self {
            task,
            communicator,
            state,
            was_used: false,
        })
    }

    pub fn offer(&self, bucket: usize, gradients: Option<GradientBucket>, samples: u64) {
        let mut state = self.state.lock();
        (state.buckets[bucket], state.samples, state.has_changed) = (gradients, samples, true);
        state.has_offered = true;
        drop(state);
        self.task.resume();
    }

    pub fn has_offered(&self) -> bool {
        self.state.lock().has_offered
    }

    /// Offers all the rest, for the sake of ranks that are still computing.
    pub fn enter_step(&self, buckets: &mut [Option<GradientBucket>], samples: u64) {
        let mut state = self.state.lock();
        for (offered, held) in state.buckets.iter_mut().zip(buckets) {
            *offered = held.take().or(offered.take());
        }
        (state.samples, state.is_stepping, state.has_changed) = (samples, true, true);
        drop(state);
        self.task.resume();
    }

    /// Waits for the last round, takes every bucket back, and says which have been summed.
    pub fn finish(
        &self,
        buckets: &mut [Option<GradientBucket>],
        is_summed: &mut [bool],
    ) -> Result<()> {
        self.task.wait(Some(self.communicator.timeout()), || {
            self.state.lock().outcome.is_some()
        })?;
        let mut state = self.state.lock();
        state.outcome.take().transpose()?;
        state.buckets.swap_with_slice(buckets);
        is_summed.copy_from_slice(&state.is_summed);
        state.is_summed.fill(false);
        state.has_offered = false;
        Ok(())
    }

    /// Ends the rounds for good, and takes every bucket back. One that was travelling stays away only
    /// if the task has panicked, or is stuck.
    pub fn stop(self, buckets: &mut [Option<GradientBucket>]) {
        let mut has_all = || {
            for (held, offered) in buckets.iter_mut().zip(&mut self.state.lock().buckets) {
                *held = held.take().or(offered.take());
            }
            buckets.iter().all(Option::is_some)
        };
        if !has_all() {
            self.communicator.seal("the step was given up");
            self.task.resume();
            if let Err(error) = self.task.wait(Some(self.communicator.timeout()), has_all) {
                tracing::warn!(%error, "a bucket of gradients never came back");
            }
        }
    }
}

struct Rounds {
    communicator: Arc<Communicator>,
    executor: Executor,
    state: Arc<Mutex<OverlapState>>,
    call: Call,
    settings: ServerSettings,
    shards: Vec<Partition>,
    neighbours: Option<Neighbours>,
}

impl Rounds {
    async fn attend(mut self) {
        let Err(error) = self.until_failure().await;
        self.state.lock().outcome = Some(Err(error));
    }

    async fn until_failure(&mut self) -> Result<Infallible> {
        let (call, count) = (self.call, self.shards.len());
        // Which buckets are ready, and the flags: on this rank, and on every rank.
        let mut own = FixedBitSet::with_capacity(count + FLAGS);
        let mut common = own.clone();
        let (mut samples, mut knows_samples) = (Samples::default(), false);
        // Whether the last round was for nothing.
        let mut is_stalled = false;
        loop {
            // Whoever changes the state resumes the task.
            poll_fn(|_| self.state.lock().poll_work()).await;
            let meeting = async {
                if is_stalled {
                    let has_changed = || self.state.lock().has_changed;
                    self.executor.wait_any_ready(has_changed).await?;
                }
                let own_samples = self.state.lock().report(&mut own);
                common.clone_from(&own);
                let bitmap = common.as_mut_slice().as_mut_bytes();
                self.executor.combine(call, bitmap, ReduceOp::And).await?;
                // The result may be only another rank's word, and this one acts on what it says.
                common.intersect_with(&own);
                Ok(own_samples)
            };
            // The others may compute for any length of time. It is the step that has a deadline.
            let own_samples =
                supervise_until(&self.communicator, call, None, pin!(meeting)).await?;
            let is_last = common.contains(count + IS_STEPPING);
            is_stalled = !(is_last || common.contains_any_in_range(..count));
            if is_last {
                let mut state = self.state.lock();
                (state.is_stepping, state.outcome) = (false, Some(Ok(())));
                knows_samples = false;
                continue;
            }
            if !is_stalled && !knows_samples {
                let is_weighted = !common.contains(count + HAS_ONE_SAMPLE);
                let exchange = samples.exchange(&mut self.executor, call, own_samples, is_weighted);
                supervise(&self.communicator, call, pin!(exchange)).await?;
                knows_samples = true;
            }
            // A backward pass starts with the last parameters.
            for bucket in (0..count).rev().filter(|&bucket| common.contains(bucket)) {
                self.sum(bucket, &samples).await?;
            }
        }
    }

    async fn sum(&mut self, bucket: usize, samples: &Samples) -> Result<()> {
        let gradients = self.state.lock().buckets[bucket].take();
        // This rank said that it has the bucket, so the overlap has been stopped since.
        let mut gradients = gradients.ok_or(Error::StepFailed)?;
        let (communicator, call) = (&self.communicator, self.call);
        let summing = async {
            let fences = async { Ok(communicator.fences_passed(&gradients.values).await?) };
            supervise(communicator, call, pin!(fences)).await?;
            let shards = (&self.shards[bucket], self.neighbours);
            let spec = samples.reduce_spec(&self.settings);
            let sum = sum_to_owners(&mut self.executor, call, &mut gradients, shards, spec);
            supervise(communicator, call, pin!(sum)).await
        };
        let summed = summing.await;
        let mut state = self.state.lock();
        (state.buckets[bucket], state.is_summed[bucket]) = (Some(gradients), true);
        summed
    }
}
