//! `tensorverbs serve` and `tensorverbs fetch`: a safetensors model, from one process to many.

mod dtypes;
pub mod fetch;
mod file;
pub mod serve;
mod shards;

use anyhow::Result;
use tensorverbs::{LinkChoice, NodeBuilder};

/// The name that the model is published under, for programs that read it with the library.
const PUBLICATION: &str = "model";

fn node_builder(link: Option<LinkChoice>) -> Result<NodeBuilder> {
    let builder = NodeBuilder::from_env()?;
    Ok(link.into_iter().fold(builder, NodeBuilder::link))
}
