//! Adam with decoupled weight decay.

use super::{Optimizer, assert_chunk_fits, require_non_negative};
use crate::kernels::{Canonical, InstructionSet};

/// Adam with decoupled weight decay, as `torch.optim.AdamW`. It keeps two `f32` of state per weight.
///
/// ```
/// use gradient_sync::{AdamW, Optimizer};
///
/// let optimizer = AdamW::new(3e-4).betas(0.9, 0.95).weight_decay(0.1);
/// assert_eq!(optimizer.validate(), Ok(()));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamW {
    learning_rate: f32,
    beta1: f32,
    beta2: f32,
    epsilon: f32,
    weight_decay: f32,
    /// `1 - beta1^step`.
    mean_correction: f64,
    /// `1 / sqrt(1 - beta2^step)`.
    deviation_scale: f32,
}

impl AdamW {
    /// Starts from PyTorch's defaults: betas 0.9 and 0.999, epsilon 1e-8, weight decay 0.01.
    pub fn new(learning_rate: f32) -> Self {
        let without_averaging = Self {
            learning_rate,
            beta1: 0.0,
            beta2: 0.0,
            epsilon: 1e-8,
            weight_decay: 0.01,
            mean_correction: 1.0,
            deviation_scale: 1.0,
        };
        without_averaging.betas(0.9, 0.999)
    }

    /// Sets how much of the running means of the gradient, and of its square, is kept each step.
    pub fn betas(mut self, beta1: f32, beta2: f32) -> Self {
        (self.beta1, self.beta2) = (beta1, beta2);
        self.begin_step(1);
        self
    }

    /// Sets the term that keeps the denominator from zero.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the decay: each step first scales the weights by `1 - learning_rate * weight_decay`.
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
        if let [means, squares] = state {
            set.run(
                #[inline(always)]
                |_| self.descend(weights, gradients, means, squares),
            );
        }
    }

    #[inline(always)]
    fn descend(
        &self,
        weights: &mut [f32],
        gradients: &[f32],
        means: &mut [f32],
        squares: &mut [f32],
    ) {
        let rate = f64::from(self.learning_rate);
        let decay = (1.0 - rate * f64::from(self.weight_decay)) as f32;
        let step_size = (rate / self.mean_correction) as f32;
        let moments = means.iter_mut().zip(squares);
        for ((weight, &gradient), (mean, square)) in weights.iter_mut().zip(gradients).zip(moments)
        {
            *mean = (*mean + (1.0 - self.beta1) * (gradient - *mean)).canonical();
            *square = (self.beta2 * *square + (1.0 - self.beta2) * gradient * gradient).canonical();
            let denominator = square.sqrt() * self.deviation_scale + self.epsilon;
            *weight = (*weight * decay - step_size * *mean / denominator).canonical();
        }
    }
}

impl Optimizer for AdamW {
    fn state_len(&self) -> usize {
        2
    }

    fn validate(&self) -> Result<(), String> {
        require_non_negative("the learning rate", self.learning_rate)?;
        for (name, beta) in [("beta1", self.beta1), ("beta2", self.beta2)] {
            if !(0.0..1.0).contains(&beta) {
                return Err(format!(
                    "{name} must be at least 0 and below 1, but is {beta}"
                ));
            }
        }
        require_non_negative("epsilon", self.epsilon)?;
        require_non_negative("weight_decay", self.weight_decay)
    }

    fn begin_step(&mut self, step: u64) {
        self.mean_correction = 1.0 - power(self.beta1.into(), step);
        self.deviation_scale = (1.0 - power(self.beta2.into(), step)).sqrt().recip() as f32;
    }

    fn update(&self, weights: &mut [f32], gradients: &[f32], state: &mut [&mut [f32]]) {
        self.update_with(InstructionSet::best(), weights, gradients, state);
    }

    fn set_learning_rate(&mut self, rate: f32) {
        self.learning_rate = rate;
    }
}

/// By repeated squaring, because the bits of `powi` and `powf` vary by platform.
fn power(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent > 0 {
        if exponent & 1 == 1 {
            result *= base;
        }
        base *= base;
        exponent >>= 1;
    }
    result
}
