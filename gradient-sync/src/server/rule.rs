//! Optimizers of either precision behind one interface, and the groups that they serve.

use std::any::Any;

use tensor_transport::Element;

use crate::Optimizer;
use crate::collective::Backend;
#[cfg(feature = "cuda")]
use crate::optimizer::DeviceRule;
use crate::optimizer::require_non_negative;

pub(super) const DEFAULT_GROUP: &str = "default";

pub(super) struct ParameterGroup {
    pub name: String,
    optimizer: Box<dyn Any + Send + Sync>,
    pub learning_rate: f64,
    pub state_names: &'static [&'static str],
    pub description: String,
    #[cfg(feature = "cuda")]
    pub device_rule: Option<DeviceRule>,
    validity: Result<(), String>,
}

impl ParameterGroup {
    pub fn new<F: Element>(name: String, optimizer: impl Optimizer<F>) -> Self {
        Self {
            name,
            learning_rate: optimizer.learning_rate(),
            state_names: optimizer.state_names(),
            description: optimizer.describe(),
            #[cfg(feature = "cuda")]
            device_rule: DeviceRule::of(&optimizer),
            validity: optimizer.validate(),
            optimizer: Box::new(Box::new(optimizer) as Box<dyn Optimizer<F>>),
        }
    }

    /// `F` is the type of the server's master weights.
    pub fn optimizer<F: Element>(&self) -> &dyn Optimizer<F> {
        let optimizer = self.optimizer.downcast_ref::<Box<dyn Optimizer<F>>>();
        &**optimizer.expect("the builder takes only optimizers of that type")
    }

    pub fn runs_on(&self, backend: &Backend) -> bool {
        match backend {
            Backend::Host => true,
            #[cfg(feature = "cuda")]
            Backend::Device(_) => self.device_rule.is_some(),
        }
    }

    pub fn validate(&self) -> Result<(), String> {
        require_non_negative("the learning rate", self.learning_rate)?;
        for (index, name) in self.state_names.iter().enumerate() {
            let is_plain =
                !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            if !is_plain || self.state_names[..index].contains(name) {
                return Err(format!(
                    "the optimizer's state is named {name:?}, but each name must be its own, and have only letters, digits and _"
                ));
            }
        }
        self.validity.clone()
    }

    /// What must be the same on every rank.
    pub fn describe(&self) -> String {
        format!(
            "{:?} with {} at {:?}, keeping {:?}",
            self.name, self.description, self.learning_rate, self.state_names
        )
    }
}
