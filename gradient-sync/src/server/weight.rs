//! The types of weights.

use half::{bf16, f16};
use tensor_transport::Element;

/// A type in which a [`ParameterServer`](crate::ParameterServer) can keep weights and gradients.
pub trait Weight: Element {
    /// The type in which they are updated.
    type Master: Element;
}

impl Weight for f64 {
    type Master = f64;
}

impl Weight for f32 {
    type Master = f32;
}

impl Weight for bf16 {
    type Master = f32;
}

impl Weight for f16 {
    type Master = f32;
}
