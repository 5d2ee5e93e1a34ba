//! The pages of the manual that have Rust examples, so that those are doctests.

#[doc = include_str!("../docs/checkpoints.md")]
mod checkpoints {}

#[doc = include_str!("../docs/collectives.md")]
mod collectives {}

#[doc = include_str!("../docs/configuration.md")]
mod configuration {}

#[doc = include_str!("../docs/connections.md")]
mod connections {}

#[doc = include_str!("../docs/elastic.md")]
mod elastic {}

#[cfg(feature = "candle")]
#[doc = include_str!("../docs/frameworks.md")]
mod frameworks {}

#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/gpu.md")]
mod gpu {}

#[doc = include_str!("../docs/status.md")]
mod status {}

#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/streams.md")]
mod streams {}

#[doc = include_str!("../docs/training.md")]
mod training {}

#[doc = include_str!("../docs/transport.md")]
mod transport {}

#[doc = include_str!("../docs/tutorial.md")]
mod tutorial {}

#[doc = include_str!("../docs/weights.md")]
mod weights {}
