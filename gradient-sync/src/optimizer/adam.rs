//! Adam, with its weight decay in the gradient or apart from it.

use super::interface::{Step, optimizer, require_non_negative};
use super::sgd::penalised;
use crate::kernels::{Float, InstructionSet};

/// Adam, as `torch.optim.Adam`. It keeps two values of state per weight.
#[derive(Clone, Debug)]
#[must_use]
pub struct Adam(pub(super) Settings);

/// Adam with decoupled weight decay, as `torch.optim.AdamW`. It keeps two values of state per weight.
///
/// ```
/// let optimizer = gradient_sync::AdamW::new(3e-4).betas(0.9, 0.95).weight_decay(0.1);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamW(pub(super) Settings);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    learning_rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub is_decoupled: bool,
}

macro_rules! adam {
    ($type:ty, decoupled: $is_decoupled:literal, decay: $decay:literal, $meaning:literal) => {
        impl $type {
            #[doc = concat!("Starts from PyTorch's defaults: betas 0.9 and 0.999, epsilon 1e-8, weight decay ", $decay, ".")]
            pub fn new(learning_rate: f64) -> Self {
                Self(Settings {
                    learning_rate,
                    betas: [0.9, 0.999],
                    epsilon: 1e-8,
                    weight_decay: $decay,
                    is_decoupled: $is_decoupled,
                })
            }

            /// Sets how much of the running means of the gradient, and of its square, is kept each step.
            pub fn betas(self, beta1: f64, beta2: f64) -> Self {
                Self(Settings { betas: [beta1, beta2], ..self.0 })
            }

            /// Sets the term that keeps the denominator from zero.
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self(Settings { epsilon, ..self.0 })
            }

            #[doc = $meaning]
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self(Settings { weight_decay, ..self.0 })
            }
        }

        optimizer!($type);
    };
}

adam!(
    Adam, decoupled: false, decay: 0.0,
    "Sets the L2 penalty: this multiple of each weight is added to its gradient."
);
adam!(
    AdamW, decoupled: true, decay: 0.01,
    "Sets the decay: each step first scales the weights by `1 - learning_rate * weight_decay`."
);

impl Settings {
    pub fn state_names(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn validate(&self) -> Result<(), String> {
        for (name, beta) in ["beta1", "beta2"].into_iter().zip(self.betas) {
            if !(0.0..1.0).contains(&beta) {
                return Err(format!(
                    "{name} must be at least 0 and below 1, but is {beta}"
                ));
            }
        }
        require_non_negative("epsilon", self.epsilon)?;
        require_non_negative("weight_decay", self.weight_decay)
    }

    pub fn update<F: Float>(
        &self,
        set: InstructionSet,
        step: Step,
        weights: &mut [F],
        gradients: &[F],
        state: &mut [&mut [F]],
    ) {
        if let [means, squares] = state {
            set.run(
                #[inline(always)]
                |_| self.descend(step, weights, gradients, means, squares),
            );
        }
    }

    #[inline(always)]
    fn descend<F: Float>(
        &self,
        step: Step,
        weights: &mut [F],
        gradients: &[F],
        means: &mut [F],
        squares: &mut [F],
    ) {
        let (rate, [beta1, beta2]) = (step.learning_rate(), self.betas);
        let (penalty, decay) = match self.is_decoupled {
            true => (0.0, F::nearest(1.0 - rate * self.weight_decay)),
            false => (self.weight_decay, F::nearest(1.0)),
        };
        let step_size = F::nearest(rate / (1.0 - power(beta1, step.number())));
        let deviation_scale = F::nearest((1.0 - power(beta2, step.number())).sqrt().recip());
        let [mean_gain, square_gain, beta2, epsilon] =
            [1.0 - beta1, 1.0 - beta2, beta2, self.epsilon].map(F::nearest);

        let moments = means.iter_mut().zip(squares);
        for ((weight, &gradient), (mean, square)) in weights.iter_mut().zip(gradients).zip(moments)
        {
            let gradient = penalised(gradient, *weight, penalty);
            *mean = (*mean + mean_gain * (gradient - *mean)).canonical();
            *square = (beta2 * *square + square_gain * gradient * gradient).canonical();
            let denominator = square.sqrt() * deviation_scale + epsilon;
            *weight = (*weight * decay - step_size * *mean / denominator).canonical();
        }
    }
}

/// By repeated squaring, because the bits of `powi` and `powf` vary by platform.
#[inline(always)]
fn power(mut base: f64, mut exponent: u64) -> f64 {
    /// Too small to change a difference from 1, and above the subnormals, which are slow.
    const NEGLIGIBLE: f64 = 1e-30;
    let mut result = 1.0;
    while exponent > 0 {
        if base < NEGLIGIBLE {
            return 0.0;
        }
        if exponent & 1 == 1 {
            result *= base;
        }
        base *= base;
        exponent >>= 1;
    }
    result
}
