//! What the parameter server asks of an update rule.

/// An element-wise update rule for weights of type `F`, which is `f32` or `f64`. Each rank runs it
/// on its own shard.
///
/// ```
/// use gradient_sync::{Optimizer, Step};
///
/// /// Moves each weight a fixed distance against the sign of its gradient.
/// struct SignDescent;
///
/// impl Optimizer for SignDescent {
///     fn learning_rate(&self) -> f64 {
///         0.25
///     }
///
///     fn update(&self, step: Step, weights: &mut [f32], gradients: &[f32], _: &mut [&mut [f32]]) {
///         for (weight, gradient) in weights.iter_mut().zip(gradients) {
///             *weight -= step.learning_rate() as f32 * gradient.signum();
///         }
///     }
/// }
///
/// let mut weights = [1.0, 1.0];
/// SignDescent.update(Step::new(1, 0.25), &mut weights, &[3.0, -0.1], &mut []);
/// assert_eq!(weights, [0.75, 1.25]);
/// ```
pub trait Optimizer<F = f32>: Send + Sync + 'static {
    /// The learning rate until the server is given another.
    fn learning_rate(&self) -> f64;

    /// Updates one chunk of a parameter, which may be cut anywhere.
    ///
    /// `state` has a slice for each of the [`state_names`](Self::state_names). They and `gradients`
    /// are as long as `weights`, and an implementation may panic otherwise.
    fn update(&self, step: Step, weights: &mut [F], gradients: &[F], state: &mut [&mut [F]]);

    /// The values that the rule keeps for each weight, by their names in a checkpoint. They start at
    /// zero. A name has only letters, digits and `_`.
    fn state_names(&self) -> &'static [&'static str] {
        &[]
    }

    /// The rule and its hyperparameters. A server is built only if this is the same on every rank.
    fn describe(&self) -> String {
        std::any::type_name::<Self>().to_owned()
    }

    /// Checks the hyperparameters.
    ///
    /// # Errors
    /// A description of the first bad one.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

/// Which update of a parameter this is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    number: u64,
    learning_rate: f64,
}

impl Step {
    /// For running an [`Optimizer`] without a server.
    pub fn new(number: u64, learning_rate: f64) -> Self {
        Self {
            number,
            learning_rate,
        }
    }

    /// From 1. Steps that were skipped, or in which the parameter had no gradient, do not count.
    #[inline]
    pub fn number(self) -> u64 {
        self.number
    }

    /// The present learning rate of the parameter's group.
    #[inline]
    pub fn learning_rate(self) -> f64 {
        self.learning_rate
    }
}

/// Implements [`Optimizer`] for both types, so that the kernels are compiled with this crate.
macro_rules! optimizer {
    ($type:ty) => {
        optimizer!($type, f32);
        optimizer!($type, f64);
    };
    ($type:ty, $float:ty) => {
        impl $crate::Optimizer<$float> for $type {
            fn learning_rate(&self) -> f64 {
                self.0.learning_rate
            }

            fn update(
                &self,
                step: Step,
                weights: &mut [$float],
                gradients: &[$float],
                state: &mut [&mut [$float]],
            ) {
                let state_len = self.0.state_names().len();
                assert!(
                    gradients.len() == weights.len()
                        && state.len() == state_len
                        && state.iter().all(|values| values.len() == weights.len()),
                    "an update needs a gradient and {state_len} values of state for each weight"
                );
                self.0
                    .update(InstructionSet::best(), step, weights, gradients, state);
            }

            fn state_names(&self) -> &'static [&'static str] {
                self.0.state_names()
            }

            fn describe(&self) -> String {
                format!("{self:?}")
            }

            fn validate(&self) -> Result<(), String> {
                self.0.validate()
            }
        }
    };
}
pub(super) use optimizer;

pub(crate) fn require_non_negative(name: &str, value: f64) -> Result<(), String> {
    match value.is_finite() && value >= 0.0 {
        true => Ok(()),
        false => Err(format!(
            "{name} must be finite and not negative, but is {value}"
        )),
    }
}
