//! A parameter server of any dtype: what it holds, and when that may be used.

use std::collections::BTreeMap;

use super::backward::Marks;
use super::batch::ServerKernels;
use super::headroom::Headroom;
use super::layout::ModelLayout;
use super::membership::Membership;
use super::memory::ServerMemory;
use super::ring::Neighbours;
use super::rule::ParameterGroup;
use super::settings::ServerSettings;
use super::tally::StepTally;
use super::untrained::UntrainedTensors;
use super::update::Tiles;
use crate::collective::{Backend, Call, ServerCall};
use crate::group::CompoundCall;
use crate::{Error, Group, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Every rank has the same weights.
    Whole,
    /// Between the halves of a step.
    Summed,
    /// Part of a checkpoint has been loaded, or part of an elastic step's weights handed out.
    Torn,
}

pub(super) struct Core {
    /// That of the layout. An elastic server may have yet to move to a later one.
    pub group: Group,
    pub elastic: Option<Membership>,
    pub was_admitted: bool,
    /// Tells the servers of one group apart.
    pub number: u32,
    pub settings: ServerSettings,
    pub backend: Backend,
    pub kernels: ServerKernels,
    pub layout: ModelLayout,
    pub groups: Vec<ParameterGroup>,
    pub loss_scale: f64,
    /// The loss scale of the gradients that compression left its residuals of.
    pub residual_scale: f64,
    pub metadata: BTreeMap<String, String>,
    /// `None` within a step, and after one that failed while it handed out the weights.
    pub memory: Option<ServerMemory>,
    pub untrained: UntrainedTensors,
    pub phase: Phase,
    pub steps: u64,
    /// How often each parameter has been updated.
    pub updates: Vec<u64>,
    pub marks: Marks,
    pub tally: StepTally,
    pub tiles: Box<Tiles>,
}

impl Core {
    pub fn signature(&self, kind: ServerCall) -> Call {
        Call::of_server(kind, self.number, self.steps)
    }

    /// It is a collective of `group`.
    pub fn headroom(&self, call: &mut CompoundCall<'_>, group: &Group) -> Result<Option<Headroom>> {
        if !(self.backend.is_host() && group.is_moved_by_cores()) {
            return Ok(None);
        }
        let headroom = Headroom::new(call, group.size(), self.layout.buckets.len())?;
        Ok(Some(headroom).filter(|_| !self.settings.always_overlaps))
    }

    pub fn neighbours(&self) -> Option<Neighbours> {
        self.elastic.as_ref()?.ring.neighbours(self.layout.shard)
    }

    /// Whether the optimizer's state is all there.
    pub fn expect_state(&self) -> Result<()> {
        match self.elastic.as_ref().filter(|it| !it.lost.is_empty()) {
            Some(it) => Err(Error::StateLost {
                ranks: it.lost.clone(),
            }),
            None => Ok(()),
        }
    }

    /// For what would change only one of a shard's two copies.
    pub fn expect_one_copy(&self, action: &'static str) -> Result<()> {
        self.elastic.as_ref().map_or(Ok(()), |_| {
            Err(Error::OutOfTurn {
                action,
                when: "of an elastic server, whose shards have two owners; use its own optimizers",
            })
        })
    }

    /// The memory, if the weights in it are those of one step.
    pub fn whole_memory(&self, action: &'static str) -> Result<&ServerMemory> {
        match (self.phase, &self.memory) {
            (Phase::Whole, Some(memory)) => Ok(memory),
            (Phase::Summed, Some(_)) => Err(Error::OutOfTurn {
                action,
                when: "between sum_gradients and hand_out_weights",
            }),
            _ => Err(Error::StepFailed),
        }
    }

    /// The memory, if no step has begun.
    pub fn resting_memory(&self, action: &'static str) -> Result<&ServerMemory> {
        let memory = self.whole_memory(action)?;
        self.marks.expect_none(action).map(|()| memory)
    }

    /// Whether the gradients may be written, or summed.
    pub fn expect_gradients(&self, action: &'static str) -> Result<()> {
        match self.whole_memory(action)?.lacks_gradients() {
            true => Err(Error::StepFailed),
            false => Ok(()),
        }
    }

    /// Comes before gradients are compressed, which adds the residuals to them. Residuals of another
    /// loss scale would have the wrong size.
    pub fn prepare_gradients(&mut self, action: &'static str) -> Result<()> {
        self.expect_gradients(action)?;
        if self.residual_scale != self.loss_scale && self.marks.expect_none(action).is_ok() {
            (self.memory.iter_mut()).try_for_each(|it| it.forget_residuals(&self.kernels))?;
        }
        self.residual_scale = self.loss_scale;
        Ok(())
    }

    /// Gives up a step that can never end, and leaves the weights as they were before it. No peer
    /// has been let at them, and none writes gradients.
    pub fn abandon_step(&mut self) {
        self.marks.forget_step();
        let Some(memory) = &mut self.memory else {
            return;
        };
        if let Some(overlap) = memory.overlap.take() {
            overlap.stop(&mut memory.gradients);
        }
        if self.phase == Phase::Summed
            && let Err(error) = self.discard_sums()
        {
            tracing::debug!(%error, "the weights from before the step could not be restored");
        }
    }

    /// Goes back from between the halves of a step. A failure leaves the weights torn.
    pub fn discard_sums(&mut self) -> Result<()> {
        let memory = self.memory.as_mut().ok_or(Error::StepFailed)?;
        self.phase = Phase::Torn;
        if let Some(backup) = &mut memory.backup {
            backup.restore(&self.layout, &mut memory.weights)?;
        }
        self.phase = Phase::Whole;
        Ok(())
    }

    pub fn find_group(&self, name: &str) -> Result<usize> {
        let names = || self.groups.iter().map(|group| &group.name);
        let index = names().position(|it| it == name);
        index.ok_or_else(|| Error::Setting {
            name: "the parameter group",
            value: name.into(),
            expected: format!("one of {:?}", Vec::from_iter(names())),
        })
    }

    pub fn set_learning_rate(&mut self, name: Option<&str>, rate: f64) -> Result<()> {
        if !(rate.is_finite() && rate >= 0.0) {
            return Err(Error::Setting {
                name: "the learning rate",
                value: rate.to_string(),
                expected: "finite and not negative".into(),
            });
        }
        let meant = match name {
            Some(name) => self.find_group(name).map(|index| index..index + 1)?,
            None => 0..self.groups.len(),
        };
        for group in &mut self.groups[meant] {
            group.learning_rate = rate;
        }
        Ok(())
    }
}
