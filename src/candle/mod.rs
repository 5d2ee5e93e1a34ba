//! Trains the models of [candle](https://docs.rs/candle-core/0.11) on many ranks, and sends its tensors.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor};
//! use candle_nn::{AdamW, Module, Optimizer, ParamsAdamW, VarBuilder, VarMap};
//! use tensorverbs::candle::DataParallel;
//!
//! fn main() -> candle_core::Result<()> {
//!     let group = tensorverbs::candle::join_from_env()?;
//!     let map = VarMap::new();
//!     let model = candle_nn::linear(8, 1, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
//!     let mut optimizer = DataParallel::<AdamW>::from_varmap(&group, &map, ParamsAdamW::default())?;
//!     for _ in 0..100 {
//!         let own_batch = Tensor::randn(0f32, 1., (32, 8), &Device::Cpu)?;
//!         optimizer.backward_step(&model.forward(&own_batch)?.sqr()?.mean_all()?)?;
//!     }
//!     Ok(())
//! }
//! ```
//!
//! [`DataParallel`] wraps any optimizer of candle's. [`ShardedOptimizer`] uses the parameter server
//! instead, so that each rank keeps only its share of the optimizer's state, and has checkpoints.
//!
//! Everything here returns candle's `Result`. A failure of the group or the transport is
//! [`WrappedContext`](candle_core::Error::WrappedContext), whose `wrapped` downcasts to
//! [`crate::Error`]. For the library's other calls, use [`candle_core::Context`].
//!
//! Tensors on candle's GPUs go through host memory. This module is for candle 0.11 and will stay
//! so: a later candle would come as another feature.

mod agreement;
mod buckets;
mod data_parallel;
mod replica;
mod sharded;
mod tensors;

pub use self::data_parallel::DataParallel;
pub use self::sharded::ShardedOptimizer;
pub use self::tensors::{Unconverted, from_candle, recv, send, to_candle};
use crate::Group;

/// [`crate::join_from_env`], for a function that returns candle's `Result`.
///
/// # Errors
/// As [`Group::from_env`].
pub fn join_from_env() -> candle_core::Result<Group> {
    crate::join_from_env().map_err(wrap)
}

/// Unlike `candle_core::Error::wrap`, this keeps the error's type, for a caller who asks it which
/// rank was at fault.
fn wrap(error: impl Into<crate::Error>) -> candle_core::Error {
    candle_core::Error::WrappedContext {
        wrapped: Box::new(error.into()),
        context: "in tensorverbs".into(),
    }
}
