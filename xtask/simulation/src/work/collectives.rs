//! Each call of a group, with its right result. The values are small whole numbers, so sums are exact.

use std::cell::Cell;
use std::fmt::Display;

use fastrand::Rng;
use gradient_sync::{Group, ParameterServer, Parts, ReduceOp, Sgd};

use super::groups::TIMEOUT;
use super::stream::beside_a_stream;
use crate::canaries::Memory;
use crate::rank::{Rank, expect_same};
use crate::run::pick;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Barrier,
    AllReduce,
    AllReduceTensor,
    /// Two at once, that do not block.
    Started,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Split,
    Train,
    BesideStream,
    /// The whole job is stopped for longer than its timeouts, while all but one rank wait.
    Suspended,
}

#[derive(Debug)]
pub struct Call {
    kind: Kind,
    count: usize,
    /// Makes its values its own, and picks the root.
    salt: usize,
}

impl Call {
    pub fn new(random: &mut Rng) -> Self {
        use Kind::*;
        Self {
            kind: pick(
                random,
                [
                    Barrier,
                    AllReduce,
                    AllReduce,
                    AllReduceTensor,
                    AllReduceTensor,
                    Started,
                    Broadcast,
                    AllGather,
                    ReduceScatter,
                    AllToAll,
                    Split,
                    BesideStream,
                    Suspended,
                    Train,
                    Train,
                ],
            ),
            count: super::any_len(random) / size_of::<f32>(),
            salt: random.usize(..1000),
        }
    }

    /// What `ranks` have together.
    fn sum(&self, ranks: impl Iterator<Item = usize> + Clone, count: usize) -> Vec<f32> {
        const PERIOD: usize = 1021;
        let value = |at: usize, rank: usize| ((at * (rank + 2) + self.salt) % PERIOD) as f32;
        let period =
            (0..PERIOD.min(count)).map(|at| ranks.clone().map(|rank| value(at, rank)).sum());
        let mut values = Vec::from_iter(period).repeat(count.div_ceil(PERIOD));
        values.truncate(count);
        values
    }

    fn of(&self, rank: usize, count: usize) -> Vec<f32> {
        self.sum(rank..rank + 1, count)
    }
}

pub struct Member<'a> {
    pub rank: &'a Rank,
    pub group: &'a Group,
    pub may_fail: bool,
    pub has_failed: Cell<bool>,
}

impl Member<'_> {
    pub fn judge<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        self.rank.judge(result, self.may_fail)
    }

    pub fn timed<T, E: Display>(&self, call: impl FnOnce() -> Result<T, E>) -> Option<T> {
        let outcome = self.judge(self.rank.timed("a collective", TIMEOUT * 2 / 3, call));
        self.has_failed
            .set(self.has_failed.get() || outcome.is_none());
        outcome
    }

    /// `None` if it has failed.
    pub fn make(&self, call: &Call) -> Option<()> {
        tracing::info!(?call, "BEGINS");
        let group = &self.group.with_timeout(self.rank.patience(TIMEOUT));
        let (own, size, count) = (group.rank(), group.size(), call.count);
        let (part, root) = (count / size, call.salt % size);
        let own_part = |values: Vec<f32>| values[own * part..][..part].to_vec();
        match call.kind {
            Kind::Barrier => self.timed(|| group.barrier()),
            Kind::AllReduce => self.on_heap(call.of(own, count), call.sum(0..size, count), |it| {
                group.all_reduce(it, ReduceOp::Sum)
            }),
            Kind::AllReduceTensor | Kind::Started => self.on_tensors(call),
            Kind::Broadcast => self.on_heap(call.of(own, count), call.of(root, count), |it| {
                group.broadcast(it, root)
            }),
            Kind::AllGather => {
                let all = Vec::from_iter((0..size).flat_map(|rank| call.of(rank, part)));
                self.on_heap(vec![0.0; all.len()], all, |it| {
                    group.all_gather(&call.of(own, part), it, Parts::Even)
                })
            }
            Kind::ReduceScatter => {
                self.on_heap(vec![0.0; part], own_part(call.sum(0..size, count)), |it| {
                    group.reduce_scatter(&call.of(own, part * size), it, Parts::Even, ReduceOp::Sum)
                })
            }
            Kind::AllToAll => {
                let all = Vec::from_iter((0..size).flat_map(|rank| own_part(call.of(rank, count))));
                self.on_heap(vec![0.0; all.len()], all, |it| {
                    group.all_to_all(&call.of(own, part * size), Parts::Even, it, Parts::Even)
                })
            }
            Kind::Split => {
                let half = self.timed(|| group.split(Some(own as u32 % 2)))??;
                let expected = call.sum((own % 2..size).step_by(2), count);
                let outcome = self.on_heap(call.of(own, count), expected, |it| {
                    half.all_reduce(it, ReduceOp::Sum)
                });
                // The whole group has not failed, so the other half learns only by this rank's leaving.
                self.has_failed.set(false);
                outcome
            }
            Kind::Train => self.train(call),
            Kind::BesideStream => beside_a_stream(self, || self.timed(|| group.barrier())),
            Kind::Suspended => {
                if own == root {
                    self.rank.job.suspend(2 * TIMEOUT);
                }
                self.on_heap(call.of(own, count), call.sum(0..size, count), |it| {
                    self.group.all_reduce(it, ReduceOp::Sum)
                })
            }
        }
    }

    fn on_heap(
        &self,
        mut values: Vec<f32>,
        expected: Vec<f32>,
        call: impl FnOnce(&mut [f32]) -> gradient_sync::Result<()>,
    ) -> Option<()> {
        let outcome = self.timed(|| call(&mut values));
        if outcome.is_some() {
            expect_same("a collective", &values, &expected);
        }
        self.rank
            .canaries
            .reuse(Memory::Floats(values), outcome.is_none());
        outcome
    }

    fn on_tensors(&self, call: &Call) -> Option<()> {
        let (group, count) = (self.group, call.count);
        let node = group.transport();
        let tensor = || self.judge(node.tensor_from(&call.of(group.rank(), count), [count]));
        let results = match (call.kind, tensor()?) {
            (Kind::Started, first) => {
                let [first, second] =
                    [first, tensor()?].map(|it| group.start_all_reduce(it, ReduceOp::Sum));
                let first = self.timed(|| pollster::block_on(first));
                vec![first, self.timed(|| second.wait())]
            }
            (_, only) => vec![self.timed(|| group.all_reduce_tensor(only, ReduceOp::Sum))],
        };
        results.into_iter().try_for_each(|result| {
            let Some(tensor) = result else {
                self.rank.canaries.reuse_any(node, count * size_of::<f32>());
                return None;
            };
            let values = tensor.as_slice().expect("it holds floats");
            expect_same("an all-reduce", values, &call.sum(0..group.size(), count));
            self.rank.canaries.reuse(Memory::Pool(tensor), false);
            Some(())
        })
    }

    /// Two steps, in which each rank marks other gradients as ready.
    fn train(&self, call: &Call) -> Option<()> {
        const NAMES: [&str; 2] = ["a", "b"];
        let (own, size, count) = (self.group.rank(), self.group.size(), call.count / 4 + 1);
        let builder = ParameterServer::builder(self.group).bucket_bytes(count * size_of::<f32>());
        let builder =
            (NAMES.iter()).fold(builder, |it, &name| it.parameter(name, vec![0f32; count]));
        let builder = builder.optimizer(Sgd::new(1.0)).reduce_op(ReduceOp::Sum);
        let mut server = self.timed(|| builder.always_overlap(true).build())?;
        let mut marks = Rng::with_seed((call.salt * 10 + own) as u64);
        for steps in [1.0, 2.0] {
            let (_, mut gradients) = self.judge(server.split())?;
            for name in NAMES {
                self.judge(gradients.set(name, &call.of(own, count)))?;
                if marks.bool() {
                    self.judge(gradients.mark_ready(name))?;
                }
            }
            self.timed(|| server.step())?;
            let expected = Vec::from_iter(call.sum(0..size, count).iter().map(|it| -steps * it));
            let weights = self.judge(server.weights())?;
            for name in NAMES {
                expect_same("a step", self.judge(weights.get(name))?, &expected);
            }
        }
        Some(())
    }
}
