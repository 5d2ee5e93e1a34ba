//! `tensorverbs serve`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tensorverbs::tensor_transport::Publication;
use tensorverbs::{LinkChoice, Pool, Tensor};

use super::file::ModelFile;
use super::{PUBLICATION, node_builder, shards};
use crate::options;

const EXAMPLES: &str = "\
Examples:
  tensorverbs serve model.safetensors --listen 0.0.0.0:29700
  tensorverbs serve models/llama/ --listen trainer:29700     # shards, with their index";

/// Serve a safetensors model to any number of readers, until stopped.
///
/// The model is read once, at the start. Readers need the same key: see TENSORVERBS_KEY.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A .safetensors file, the index of several, or a folder that holds either.
    #[arg(value_name = "FILE|FOLDER")]
    model: PathBuf,

    /// Where to listen, such as 0.0.0.0:29700. Port 0 picks a free port.
    #[arg(long, value_name = "HOST:PORT", value_parser = options::address_to_listen_on)]
    listen: SocketAddr,

    /// The link to use [default: TENSORVERBS_LINK, or auto].
    #[arg(long, value_parser = options::link())]
    link: Option<LinkChoice>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let node = node_builder(arguments.link)?
        .listen(arguments.listen)
        .checksums(true)
        .build()?;
    let files = shards::open(&arguments.model)?;
    let mut model = Publication::new();
    for (name, value) in common_metadata(&files) {
        model = model.metadata(name, value);
    }
    let (mut count, mut size) = (0, ByteSize(0));
    for (name, tensor) in load(files, node.pool())? {
        (count, size) = (count + 1, size + tensor.byte_len() as u64);
        model = model.tensor(name, tensor);
    }
    node.publish(PUBLICATION, model)?;

    // Readers are served whether or not anyone still reads these lines.
    let say = |line: String| drop(writeln!(io::stdout(), "{line}"));
    say(format!(
        "serving {count} tensors ({size}) at {}",
        node.peer()
    ));
    loop {
        let reader = node.accept().timeout(Duration::MAX).wait()?;
        if let Some(report) = node.report(reader) {
            say(format!("{reader} has connected over {}", report.link));
        }
    }
}

/// The tensors, in the order in which `fetch` writes them.
fn load(files: Vec<ModelFile>, pool: &Pool) -> Result<Vec<(String, Tensor)>> {
    let mut tensors = Vec::new();
    for file in files {
        let loaded = file.load(pool);
        tensors.extend(loaded.with_context(|| format!("cannot serve {:?}", file.path))?);
    }
    // The format allows no padding, so only this order keeps every tensor aligned in one file.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    Ok(tensors)
}

/// An entry that shards give different values describes them, and not the model.
fn common_metadata(files: &[ModelFile]) -> BTreeMap<&String, &String> {
    let entries = || {
        files
            .iter()
            .flat_map(|file| file.header.metadata())
            .flatten()
    };
    let mut common = BTreeMap::from_iter(entries());
    for (name, value) in entries() {
        if common.get(name).is_some_and(|&kept| kept != value) {
            common.remove(name);
        }
    }
    common
}
