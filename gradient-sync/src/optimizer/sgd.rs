//! Stochastic gradient descent.

use super::interface::{Step, optimizer, require_non_negative};
use crate::kernels::{Float, InstructionSet};

/// Stochastic gradient descent, as `torch.optim.SGD` without dampening.
///
/// ```
/// let optimizer = gradient_sync::Sgd::new(0.1).momentum(0.9).nesterov(true).weight_decay(1e-4);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd(pub(super) Settings);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    learning_rate: f64,
    pub momentum: f64,
    pub nesterov: bool,
    pub weight_decay: f64,
}

impl Sgd {
    /// Plain descent, with no momentum and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self(Settings {
            learning_rate,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
        })
    }

    /// Sets the share of the velocity that is kept each step. Above 0, it costs one value of state
    /// per weight.
    pub fn momentum(self, momentum: f64) -> Self {
        Self(Settings { momentum, ..self.0 })
    }

    /// Turns on Nesterov's variant, which needs a [`momentum`](Self::momentum).
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self(Settings { nesterov, ..self.0 })
    }

    /// Sets the L2 penalty: this multiple of each weight is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self(Settings {
            weight_decay,
            ..self.0
        })
    }
}

optimizer!(Sgd);

impl Settings {
    pub fn state_names(&self) -> &'static [&'static str] {
        match self.momentum {
            0.0 => &[],
            _ => &["momentum_buffer"],
        }
    }

    fn validate(&self) -> Result<(), String> {
        require_non_negative("momentum", self.momentum)?;
        require_non_negative("weight_decay", self.weight_decay)?;
        if self.nesterov && self.momentum == 0.0 {
            return Err("nesterov needs a momentum above 0".to_owned());
        }
        Ok(())
    }

    pub fn update<F: Float>(
        &self,
        set: InstructionSet,
        step: Step,
        weights: &mut [F],
        gradients: &[F],
        state: &mut [&mut [F]],
    ) {
        let rate = F::nearest(step.learning_rate());
        set.run(
            #[inline(always)]
            |_| match state {
                [velocities] => self.descend_with_momentum(rate, weights, gradients, velocities),
                _ => self.descend(rate, weights, gradients),
            },
        );
    }

    #[inline(always)]
    fn descend<F: Float>(&self, rate: F, weights: &mut [F], gradients: &[F]) {
        for (weight, &gradient) in weights.iter_mut().zip(gradients) {
            let direction = penalised(gradient, *weight, self.weight_decay);
            *weight = (*weight - rate * direction).canonical();
        }
    }

    #[inline(always)]
    fn descend_with_momentum<F: Float>(
        &self,
        rate: F,
        weights: &mut [F],
        gradients: &[F],
        velocities: &mut [F],
    ) {
        let momentum = F::nearest(self.momentum);
        for ((weight, &gradient), velocity) in weights.iter_mut().zip(gradients).zip(velocities) {
            let gradient = penalised(gradient, *weight, self.weight_decay);
            *velocity = (momentum * *velocity + gradient).canonical();
            let direction = if self.nesterov {
                gradient + momentum * *velocity
            } else {
                *velocity
            };
            *weight = (*weight - rate * direction).canonical();
        }
    }
}

/// The gradient with an L2 penalty.
#[inline(always)]
pub(super) fn penalised<F: Float>(gradient: F, weight: F, penalty: f64) -> F {
    // Zero times an infinite weight would be NaN.
    if penalty == 0.0 {
        gradient
    } else {
        gradient + F::nearest(penalty) * weight
    }
}
