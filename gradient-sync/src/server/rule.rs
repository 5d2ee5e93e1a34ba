//! Optimizers of either precision behind one interface, and the groups that they serve.

use smallvec::SmallVec;
use tensor_transport::Element;

use crate::collective::Backend;
use crate::kernels::{cast, cast_mut};
#[cfg(feature = "cuda")]
use crate::optimizer::DeviceRule;
use crate::optimizer::require_non_negative;
use crate::{Optimizer, Step};

pub(super) const DEFAULT_GROUP: &str = "default";

/// [`Optimizer::update`], on the bytes of the weights, the gradients and each row of the state.
type Rule = dyn Fn(Step, &mut [u8], &[u8], &mut Rows<'_, '_>) + Send + Sync;
type Rows<'i, 'a> = dyn Iterator<Item = &'a mut [u8]> + 'i;

pub(super) struct ParameterGroup {
    pub name: String,
    pub rule: Box<Rule>,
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
            rule: Box::new(move |step, weights, gradients, state| {
                let mut state: SmallVec<[_; 4]> = state.map(cast_mut).collect();
                optimizer.update(step, cast_mut(weights), cast(gradients), &mut state);
            }),
        }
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
}
