//! Stochastic gradient descent.

use super::{Optimizer, assert_chunk_fits, require_non_negative};
use crate::kernels::{Canonical, InstructionSet};

/// Stochastic gradient descent, as `torch.optim.SGD` without dampening.
///
/// ```
/// use gradient_sync::{Optimizer, Sgd};
///
/// let optimizer = Sgd::new(0.1).momentum(0.9).nesterov(true).weight_decay(1e-4);
/// assert_eq!(optimizer.validate(), Ok(()));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd {
    learning_rate: f32,
    momentum: f32,
    nesterov: bool,
    weight_decay: f32,
}

impl Sgd {
    /// Plain descent, with no momentum and no weight decay.
    pub fn new(learning_rate: f32) -> Self {
        Self {
            learning_rate,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
        }
    }

    /// Sets the share of the velocity that is kept each step. Above 0, it costs one `f32` of state
    /// per weight.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// Turns on Nesterov's variant, which needs a [`momentum`](Self::momentum).
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Sets the L2 penalty: this multiple of each weight is added to its gradient.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self {
            weight_decay,
            ..self
        }
    }

    pub(super) fn update_with(
        &self,
        set: InstructionSet,
        weights: &mut [f32],
        gradients: &[f32],
        state: &mut [&mut [f32]],
    ) {
        assert_chunk_fits(weights, gradients, state, self.state_len());
        set.run(
            #[inline(always)]
            |_| match state {
                [velocities] => self.descend_with_momentum(weights, gradients, velocities),
                _ => self.descend(weights, gradients),
            },
        );
    }

    #[inline(always)]
    fn descend(&self, weights: &mut [f32], gradients: &[f32]) {
        for (weight, &gradient) in weights.iter_mut().zip(gradients) {
            let direction = self.with_penalty(gradient, *weight);
            *weight = (*weight - self.learning_rate * direction).canonical();
        }
    }

    #[inline(always)]
    fn descend_with_momentum(
        &self,
        weights: &mut [f32],
        gradients: &[f32],
        velocities: &mut [f32],
    ) {
        for ((weight, &gradient), velocity) in weights.iter_mut().zip(gradients).zip(velocities) {
            let gradient = self.with_penalty(gradient, *weight);
            *velocity = (self.momentum * *velocity + gradient).canonical();
            let direction = if self.nesterov {
                gradient + self.momentum * *velocity
            } else {
                *velocity
            };
            *weight = (*weight - self.learning_rate * direction).canonical();
        }
    }

    #[inline(always)]
    fn with_penalty(&self, gradient: f32, weight: f32) -> f32 {
        // Zero times an infinite weight would be NaN.
        if self.weight_decay == 0.0 {
            gradient
        } else {
            gradient + self.weight_decay * weight
        }
    }
}

impl Optimizer for Sgd {
    fn state_len(&self) -> usize {
        usize::from(self.momentum != 0.0)
    }

    fn validate(&self) -> Result<(), String> {
        require_non_negative("the learning rate", self.learning_rate)?;
        require_non_negative("momentum", self.momentum)?;
        require_non_negative("weight_decay", self.weight_decay)?;
        if self.nesterov && self.momentum == 0.0 {
            return Err("nesterov needs a momentum above 0".to_owned());
        }
        Ok(())
    }

    fn begin_step(&mut self, _step: u64) {}

    fn update(&self, weights: &mut [f32], gradients: &[f32], state: &mut [&mut [f32]]) {
        self.update_with(InstructionSet::best(), weights, gradients, state);
    }

    fn set_learning_rate(&mut self, rate: f32) {
        self.learning_rate = rate;
    }
}
