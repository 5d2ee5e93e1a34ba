//! Sums buckets while the backward pass goes on.
//!
//! Ranks may fill their buckets in different orders, so they meet in rounds on a communicator of the
//! server's own. Each says which buckets it has ready, and those that all have are summed. A rank
//! comes to a round when it has a bucket left, or has entered the step. After a round for nothing,
//! the next waits until some rank has marked more. The round in which all have entered the step is
//! the last, and leaves the remaining buckets to it.
//!
//! A program that marks nothing has no rounds. While no rank has offered a bucket in the last step,
//! one that has offered none in this step comes only if the census shows that another has.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::bits::Bits;
use super::layout::Layout;
use super::memory::Load;
use super::outline::Settings;
use super::sums::{Samples, sum_to_owners};
use crate::collective::{Call, Executor, Partition, ServerCall};
use crate::group::{supervise, supervise_until};
use crate::{Error, Group, ReduceOp, Result};
use tensor_transport::communicator::{Communicator, Task};

/// What the training thread and the task tell each other.
#[derive(Default)]
struct Board {
    /// The buckets that are ready, but for the one that is travelling.
    loads: Vec<Option<Load>>,
    is_summed: Vec<bool>,
    samples: u64,
    is_stepping: bool,
    /// Whether this rank has offered a bucket before the step.
    has_offered: bool,
    /// Whether anything has changed since the last report.
    has_news: bool,
    /// Set by the last round, or for good by a failure.
    verdict: Option<Result<()>>,
}

impl Board {
    /// Fills in this rank's part of a round, and returns its number of samples.
    fn report(&mut self, bits: &mut Bits) -> u64 {
        bits.assign(self.unsummed().chain([self.is_stepping, self.samples == 1]));
        self.has_news = false;
        self.samples
    }

    fn unsummed(&self) -> impl Iterator<Item = bool> {
        let buckets = self.loads.iter().zip(&self.is_summed);
        buckets.map(|(load, is_summed)| load.is_some() && !is_summed)
    }
}

pub(super) struct Overlap {
    task: Task,
    communicator: Arc<Communicator>,
    board: Arc<Mutex<Board>>,
    /// Whether any rank offered a bucket in the last step. It is the same on all.
    pub was_used: bool,
}

impl Overlap {
    pub fn new(group: &Group, server: u32, settings: Settings, layout: &Layout) -> Result<Self> {
        let (communicator, executor) = group.communicator_for_server(server)?;
        let count = layout.buckets.len();
        let board = Arc::new(Mutex::new(Board {
            loads: (0..count).map(|_| None).collect(),
            is_summed: vec![false; count],
            ..Board::default()
        }));
        let rounds = Rounds {
            communicator: communicator.clone(),
            executor,
            board: board.clone(),
            call: Call::of_server(ServerCall::SumEarly, server, 0),
            settings,
            shards: (0..count).map(|bucket| layout.shards(bucket)).collect(),
            own: Bits::new(count + 2),
            common: Bits::new(count + 2),
            samples: Samples::default(),
            knows_samples: false,
            is_stalled: false,
        };
        let task = Task::new(communicator.clone(), rounds.attend());
        Ok(Self {
            task,
            communicator,
            board,
            was_used: false,
        })
    }

    pub fn offer(&self, bucket: usize, load: Option<Load>, samples: u64) {
        let mut board = self.board.lock();
        (board.loads[bucket], board.samples, board.has_news) = (load, samples, true);
        board.has_offered = true;
        drop(board);
        self.task.resume();
    }

    pub fn has_offered(&self) -> bool {
        self.board.lock().has_offered
    }

    /// Offers all the rest, for the sake of ranks that are still computing.
    pub fn enter_step(&self, loads: &mut [Option<Load>], samples: u64) {
        let mut board = self.board.lock();
        for (offered, load) in board
            .loads
            .iter_mut()
            .zip(loads)
            .filter(|(_, load)| load.is_some())
        {
            *offered = load.take();
        }
        (board.samples, board.is_stepping, board.has_news) = (samples, true, true);
        drop(board);
        self.task.resume();
    }

    /// Waits for the last round, takes every load back, and says which have been summed.
    pub fn finish(&self, loads: &mut [Option<Load>], is_summed: &mut [bool]) -> Result<()> {
        self.task.wait(Some(self.communicator.timeout()), || {
            self.board.lock().verdict.is_some()
        })?;
        let mut board = self.board.lock();
        board.verdict.take().transpose()?;
        board.loads.swap_with_slice(loads);
        is_summed.copy_from_slice(&board.is_summed);
        board.is_summed.fill(false);
        board.has_offered = false;
        Ok(())
    }

    /// Ends the rounds for good, and takes every load back. One that was travelling stays away only
    /// if the task has panicked, or is stuck.
    pub fn stop(self, loads: &mut [Option<Load>]) {
        let mut has_all = || {
            for (load, offered) in loads.iter_mut().zip(&mut self.board.lock().loads) {
                *load = load.take().or(offered.take());
            }
            loads.iter().all(Option::is_some)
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
    board: Arc<Mutex<Board>>,
    call: Call,
    settings: Settings,
    shards: Vec<Partition>,
    /// What holds on this rank: each bucket is ready, it is stepping, and it has one sample.
    own: Bits,
    /// What holds on every rank.
    common: Bits,
    samples: Samples,
    knows_samples: bool,
    /// Whether the last round was for nothing.
    is_stalled: bool,
}

impl Rounds {
    async fn attend(mut self) {
        let error = loop {
            if let Err(error) = self.round().await {
                break error;
            }
        };
        self.board.lock().verdict = Some(Err(error));
    }

    async fn round(&mut self) -> Result<()> {
        let Self {
            communicator,
            executor,
            board,
            own,
            common,
            samples,
            ..
        } = self;
        let (call, count) = (self.call, self.shards.len());
        let has_reason = || {
            let board = board.lock();
            let has_work = board.is_stepping || board.unsummed().any(|is_left| is_left);
            has_work && board.verdict.is_none()
        };
        // Whoever changes the board resumes the task.
        poll_fn(|_| {
            if has_reason() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        let meeting = async {
            if self.is_stalled {
                executor
                    .wait_any_ready(communicator, || board.lock().has_news)
                    .await?;
            }
            let own_samples = board.lock().report(own);
            common.0.copy_from_slice(&own.0);
            executor
                .combine(communicator, call, &mut common.0, ReduceOp::And)
                .await?;
            // The result may be only another rank's word, and this one acts on what it says.
            (common.0.iter_mut().zip(&own.0)).for_each(|(common, own)| *common &= own);
            Ok(own_samples)
        };
        // The others may compute for any length of time. It is the step that has a deadline.
        let own_samples = supervise_until(communicator, call, None, pin!(meeting)).await?;
        self.is_stalled = !(0..=count).any(|bit| common.has(bit));
        if common.has(count) {
            let mut board = board.lock();
            (board.is_stepping, board.verdict) = (false, Some(Ok(())));
            self.knows_samples = false;
            return Ok(());
        }

        // A backward pass starts with the last parameters.
        for bucket in (0..count).rev().filter(|&bucket| common.has(bucket)) {
            if !std::mem::replace(&mut self.knows_samples, true) {
                let exchange = samples.exchange(
                    communicator,
                    executor,
                    call,
                    own_samples,
                    !common.has(count + 1),
                );
                supervise(communicator, call, pin!(exchange)).await?;
            }
            let load = board.lock().loads[bucket].take();
            // This rank said that it has the bucket, so the overlap has been stopped since.
            let mut load = load.ok_or(Error::StepFailed)?;
            let (shards, spec) = (&self.shards[bucket], samples.spec(&self.settings));
            let summing = async {
                let fences = async { Ok(communicator.fences_passed(&load.gradients).await?) };
                supervise(communicator, call, pin!(fences)).await?;
                let sum = sum_to_owners(communicator, executor, call, &mut load, shards, spec);
                supervise(communicator, call, pin!(sum)).await
            };
            let summed = summing.await;
            let mut board = board.lock();
            (board.loads[bucket], board.is_summed[bucket]) = (Some(load), true);
            summed?;
        }
        Ok(())
    }
}
