//! `tensorverbs serve`, `fetch` and `export`: a safetensors model, from one process to many, or from
//! a checkpoint.

pub mod export;
pub mod fetch;
pub mod serve;

use anyhow::Result;

use crate::{LinkChoice, NodeBuilder};

/// The name that the model is published under, for programs that read it with the library.
const PUBLICATION: &str = "model";
/// The line of metadata with the header of the file that is served, where a header made anew would
/// have other bytes.
const HEADER: &str = "__header__";
/// The name of a second publication, of its one tensor, and of the line of metadata that tells of it.
/// It has the bytes of all the tensors in the order of a new header, so that one read takes many.
const PACKED: &str = "__packed__";

fn node_builder(link: Option<LinkChoice>) -> Result<NodeBuilder> {
    let builder = NodeBuilder::from_env()?;
    Ok(link.into_iter().fold(builder, NodeBuilder::link))
}
