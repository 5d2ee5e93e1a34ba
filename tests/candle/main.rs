//! The `candle` feature. All its tests are in this one target, because candle is slow to build.

mod data_parallel;
mod example;
mod sharded;
mod support;
mod tensors;
