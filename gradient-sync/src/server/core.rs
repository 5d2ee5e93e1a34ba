//! A parameter server of any dtype: what it holds, and when that may be used.

use std::collections::BTreeMap;

use tensor_transport::Tensor;

use super::backward::{Backward, Marks};
use super::fingerprint::Settings;
use super::layout::Layout;
use super::memory::ServerMemory;
use super::rule::ParameterGroup;
use super::tally::StepTally;
use super::untrained::UntrainedStore;
use super::update::Pieces;
use crate::collective::{Backend, Call, ServerCall};
use crate::{Error, Failure, Group, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Every rank has the same weights.
    Whole,
    /// Between the halves of a step.
    Summed,
    /// Part of a checkpoint has been loaded.
    Torn,
}

pub(super) struct Core {
    pub group: Group,
    number: u32,
    pub settings: Settings,
    pub backend: Backend,
    pub layout: Layout,
    pub groups: Vec<ParameterGroup>,
    pub loss_scale: f64,
    /// The loss scale of the gradients that compression left its residuals of.
    pub residual_scale: f64,
    pub metadata: BTreeMap<String, String>,
    /// `None` within a step, and after one that failed while it handed out the weights.
    pub memory: Option<ServerMemory>,
    pub untrained: UntrainedStore,
    pub phase: Phase,
    pub steps: u64,
    /// How often each parameter has been updated.
    pub updates: Vec<u64>,
    pub marks: Marks,
    pub tally: StepTally,
    pub pieces: Box<Pieces>,
}

impl Core {
    pub fn new(
        group: Group,
        number: u32,
        (settings, backend): (Settings, Backend),
        layout: Layout,
        groups: Vec<ParameterGroup>,
        (memory, untrained): (ServerMemory, UntrainedStore),
    ) -> Self {
        Self {
            updates: vec![0; layout.parameters.len()],
            marks: Marks::new(&layout, group.transport().timeout()),
            tally: StepTally::new(&layout),
            pieces: Box::default(),
            group,
            number,
            settings,
            backend,
            layout,
            groups,
            loss_scale: 1.0,
            residual_scale: 1.0,
            metadata: BTreeMap::new(),
            memory: Some(memory),
            untrained,
            phase: Phase::Whole,
            steps: 0,
        }
    }

    pub fn call(&self, kind: ServerCall) -> Call {
        Call::of_server(kind, self.number, self.steps)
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
    fn expect_gradients(&self, action: &'static str) -> Result<()> {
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
            (self.memory.iter_mut()).try_for_each(ServerMemory::forget_residuals)?;
        }
        self.residual_scale = self.loss_scale;
        Ok(())
    }

    pub fn split(&mut self) -> Result<(&[Tensor], &UntrainedStore, Backward<'_>)> {
        self.prepare_gradients("use the gradients")?;
        let memory = self.memory.as_mut().ok_or(Error::StepFailed)?;
        let (weights, backward) =
            Backward::split(&self.layout, &self.backend, &mut self.marks, memory);
        Ok((weights, &self.untrained, backward))
    }

    /// Gives up a step that can never end, and leaves the weights as they were before it. No peer
    /// has been let at them, and none writes gradients.
    pub fn abandon_step(&mut self) {
        self.marks.forget_step();
        let Some(memory) = &mut self.memory else {
            return;
        };
        if let Some(overlap) = memory.overlap.take() {
            overlap.stop(&mut memory.grads);
        }
        if self.phase == Phase::Summed {
            let backup = memory.backup.as_mut();
            self.phase = match backup.map(|it| it.restore(&self.layout, &mut memory.weights)) {
                None | Some(Ok(())) => Phase::Whole,
                Some(Err(_)) => Phase::Torn,
            };
        }
    }

    pub fn find_group(&self, name: &str) -> Result<usize> {
        let names = || self.groups.iter().map(|group| &group.name);
        names()
            .position(|it| it == name)
            .ok_or_else(|| Error::Setting {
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
        name.map(|name| self.find_group(name)).transpose()?;
        let is_meant = |group: &&mut ParameterGroup| name.is_none_or(|name| name == group.name);
        self.groups
            .iter_mut()
            .filter(is_meant)
            .for_each(|group| group.learning_rate = rate);
        Ok(())
    }

    pub fn set_loss_scale(&mut self, scale: f64) -> Result<()> {
        if !(scale.is_normal() && scale > 0.0) {
            return Err(Error::Setting {
                name: "the loss scale",
                value: scale.to_string(),
                expected: "finite and above 0".into(),
            });
        }
        self.loss_scale = scale;
        Ok(())
    }

    pub fn into_buffers(mut self) -> Result<Vec<(Tensor, Tensor)>, Failure> {
        self.abandon_step();
        let is_whole = self.expect_gradients("give the buffers back");
        let buffers = self.memory.map(|it| it.into_buffers(&self.layout, None));
        let mut buffers = buffers.into_iter().flatten().flatten();
        match is_whole {
            Ok(()) => Ok(std::iter::from_fn(|| buffers.next().zip(buffers.next())).collect()),
            Err(error) => Err(Failure::new(error, buffers)),
        }
    }
}
