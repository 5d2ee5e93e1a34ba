//! Update rules for the parameter server, with the formulas and defaults of `torch.optim`.

mod adamw;
mod sgd;

#[cfg(test)]
mod tests;

pub use adamw::AdamW;
pub use sgd::Sgd;

/// An element-wise update rule. Each rank runs it on its own shard of the weights.
///
/// ```
/// use gradient_sync::Optimizer;
///
/// /// Moves each weight a fixed distance against the sign of its gradient.
/// struct SignDescent(f32);
///
/// impl Optimizer for SignDescent {
///     fn state_len(&self) -> usize {
///         0
///     }
///
///     fn begin_step(&mut self, _step: u64) {}
///
///     fn update(&self, weights: &mut [f32], gradients: &[f32], _state: &mut [&mut [f32]]) {
///         for (weight, gradient) in weights.iter_mut().zip(gradients) {
///             *weight -= self.0 * gradient.signum();
///         }
///     }
///
///     fn set_learning_rate(&mut self, rate: f32) {
///         self.0 = rate;
///     }
/// }
///
/// let mut weights = [1.0, 1.0];
/// SignDescent(0.25).update(&mut weights, &[3.0, -0.1], &mut []);
/// assert_eq!(weights, [0.75, 1.25]);
/// ```
pub trait Optimizer: Send + 'static {
    /// How many `f32` values of state the rule keeps for each weight. They start at zero.
    fn state_len(&self) -> usize;

    /// Checks the hyperparameters. The error names the first bad one.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }

    /// Called once before the updates of each step. Steps count from 1.
    fn begin_step(&mut self, step: u64);

    /// Updates one chunk of the weights. A step may be cut into chunks anywhere.
    ///
    /// `state` holds [`state_len`](Self::state_len) slices. They and `gradients` are as long as
    /// `weights`, and an implementation may panic otherwise.
    fn update(&self, weights: &mut [f32], gradients: &[f32], state: &mut [&mut [f32]]);

    /// Sets the learning rate for the updates that follow.
    fn set_learning_rate(&mut self, rate: f32);
}

fn require_non_negative(name: &str, value: f32) -> Result<(), String> {
    if value.is_finite() && value >= 0.0 {
        Ok(())
    } else {
        Err(format!(
            "{name} must be finite and not negative, but is {value}"
        ))
    }
}

fn assert_chunk_fits(weights: &[f32], gradients: &[f32], state: &[&mut [f32]], state_len: usize) {
    assert!(
        gradients.len() == weights.len()
            && state.len() == state_len
            && state.iter().all(|values| values.len() == weights.len()),
        "an update needs a gradient and {state_len} values of state for each weight"
    );
}
