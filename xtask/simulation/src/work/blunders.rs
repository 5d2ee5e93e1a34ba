//! What one rank does wrong, and what that must and must not do to the others.

use std::thread::sleep;
use std::time::Duration;

use gradient_sync::{ParameterServer, ReduceOp, Sgd};

use super::collectives::Member;
use super::groups::TIMEOUT;
use crate::canaries::Memory;
use crate::rank::expect_same;
use crate::{os, verdict};

/// Too long to travel with the comparison of the calls.
const COUNT: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blunder {
    /// It drops the group with a call under way.
    Leaves,
    Aborts,
    Disagrees,
    StaysAway,
    StepsAtAnotherRate,
}

impl Blunder {
    pub const ALL: [Self; 5] = [
        Self::Leaves,
        Self::Aborts,
        Self::Disagrees,
        Self::StaysAway,
        Self::StepsAtAnotherRate,
    ];

    pub fn play(self, member: &Member<'_>, culprit: usize) -> Option<()> {
        tracing::info!(culprit, blunder = ?self);
        let Member { rank, group, .. } = *member;
        match self {
            Self::StaysAway => stay_away(member, culprit)?,
            Self::StepsAtAnotherRate => step_at_another_rate(member, culprit)?,
            _ => self.spoil_a_call(member, culprit)?,
        }
        let later = rank.timed("a call after a failure", Duration::ZERO, || group.barrier());
        if later.is_ok() {
            verdict::fail("a group that had failed passed a barrier");
        }
        None
    }

    /// `Some` if the call has failed.
    fn spoil_a_call(self, member: &Member<'_>, culprit: usize) -> Option<()> {
        let Member { rank, group, .. } = *member;
        let is_culprit = rank.number == culprit;
        let values = values(
            COUNT + usize::from(is_culprit && self == Self::Disagrees),
            rank.number,
        );
        let tensor = member.judge(group.transport().tensor_from(&values, [values.len()]))?;
        let pending = group.start_all_reduce(tensor, ReduceOp::Sum);
        match self {
            Self::Leaves if is_culprit => return None,
            Self::Aborts if is_culprit => group.transport().abort("a blunder"),
            _ => {}
        }
        let mut returned = None;
        let outcome = member.timed(|| {
            pending.wait().map_err(|failure| {
                let error = failure.error().clone();
                returned = failure.into_tensor();
                error
            })
        });
        if self == Self::Disagrees {
            match &returned {
                _ if outcome.is_some() => {
                    verdict::fail("a call succeeded though the ranks disagreed")
                }
                Some(tensor) => expect_same(
                    "a refused call",
                    tensor.as_slice().expect("it holds floats"),
                    &values,
                ),
                None if rank.job.is_disturbed() => {}
                None => verdict::fail("a refused call kept its tensor"),
            }
        }
        returned
            .into_iter()
            .for_each(|it| rank.canaries.reuse(Memory::Pool(it), true));
        outcome.is_none().then_some(())
    }
}

fn values(count: usize, rank: usize) -> Vec<f32> {
    Vec::from_iter((0..count).map(|at| (at + rank) as f32))
}

fn stay_away(member: &Member<'_>, culprit: usize) -> Option<()> {
    let Member { rank, group, .. } = *member;
    member.has_failed.set(true);
    if rank.number == culprit {
        // The others' timeouts do not run while the job is suspended.
        let until = os::time_awake() + TIMEOUT * 3 / 2;
        while os::time_awake() < until {
            sleep(TIMEOUT / 10);
        }
        // A fault may have kept the others' word from this rank.
        return (!rank.job.is_disturbed()).then_some(());
    }
    let start = os::time_awake();
    let Err(error) = group.all_reduce(&mut values(1 + culprit % 2 * COUNT, 0), ReduceOp::Sum)
    else {
        verdict::fail("a call succeeded without one of its ranks");
    };
    let taken = os::time_awake() - start;
    let blame = format!("is waiting for rank {culprit}, which has not called it;");
    let is_right = error.rank() == Some(culprit) && error.to_string().contains(&blame);
    if taken > TIMEOUT * 5 / 4 || !(is_right || rank.job.is_disturbed()) {
        verdict::fail(format_args!(
            "rank {culprit} was late, but after {taken:?}, {error}"
        ));
    }
    (is_right.then(|| verdict::count("late ranks named"))).or(Some(()))
}

fn step_at_another_rate(member: &Member<'_>, culprit: usize) -> Option<()> {
    let first = values(COUNT, 0);
    let builder = ParameterServer::builder(member.group).parameter("w", first.clone());
    let mut server = member.timed(|| builder.optimizer(Sgd::new(1.0)).build())?;
    member.judge(server.set_learning_rate(if member.rank.number == culprit {
        2.0
    } else {
        1.0
    }))?;
    member.judge(member.judge(server.split())?.1.set("w", &first))?;
    if member.timed(|| server.step()).is_some() {
        verdict::fail("a step succeeded though the rates differed");
    }
    match server.weights().and_then(|weights| weights.to_vec("w")) {
        Ok(weights) => expect_same("a refused step", &weights, &first),
        Err(error) => verdict::fail(format_args!("a refused step lost the weights: {error}")),
    }
    Some(())
}
