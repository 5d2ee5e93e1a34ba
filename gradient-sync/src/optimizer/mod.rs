//! Update rules for the parameter server, with the formulas and defaults of `torch.optim`.

mod adam;
mod interface;
#[cfg(feature = "cuda")]
mod on_device;
mod sgd;

#[cfg(test)]
mod tests;

pub use adam::{Adam, AdamW};
pub(crate) use interface::require_non_negative;
pub use interface::{Optimizer, Step};
#[cfg(feature = "cuda")]
pub(crate) use on_device::DeviceRule;
pub use sgd::Sgd;
