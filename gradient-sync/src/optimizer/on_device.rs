//! This crate's optimizers as a GPU's kernels.

use std::any::Any;

use tensor_transport::gpu_direct::kernels::Update;

use super::{Adam, AdamW, Sgd, Step, adam, sgd};

pub(crate) enum DeviceRule {
    Sgd(sgd::Settings),
    Adam(adam::Settings),
}

impl DeviceRule {
    /// `None` for an optimizer that is not this crate's.
    pub fn of(optimizer: &dyn Any) -> Option<Self> {
        (optimizer.downcast_ref().map(|&Sgd(it)| Self::Sgd(it)))
            .or(optimizer.downcast_ref().map(|&Adam(it)| Self::Adam(it)))
            .or(optimizer.downcast_ref().map(|&AdamW(it)| Self::Adam(it)))
    }

    pub fn update(&self, step: Step) -> Update {
        let (number, rate) = (step.number(), step.learning_rate());
        match self {
            Self::Sgd(it) => Update::sgd(rate, it.momentum, it.nesterov, it.weight_decay),
            Self::Adam(it) if it.is_decoupled => {
                Update::adamw(number, rate, it.betas, it.epsilon, it.weight_decay)
            }
            Self::Adam(it) => Update::adam(number, rate, it.betas, it.epsilon, it.weight_decay),
        }
    }
}
