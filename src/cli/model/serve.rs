//! `tensorverbs serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;

use super::{HEADER, PACKED, PUBLICATION, node_builder};
use crate::cli::options;
use crate::model::{Header, ModelReader};
use crate::tensor_transport::{Layout, Publication};
use crate::{DType, LinkChoice, Pool, Tensor};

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
    /// A .safetensors file, the index of several, a folder that holds either, or a checkpoint.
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
    let mut reader = ModelReader::open(&arguments.model)?;
    let mut metadata = reader.metadata();
    metadata.retain(|name, _| name != HEADER && name != PACKED);
    let header = Header::new(reader.tensors(), &metadata)?;
    if let Some(own) = reader.header().filter(|own| own.json() != header.json()) {
        metadata.insert(HEADER.into(), own.json().into());
    }
    metadata.insert(PACKED.into(), String::new());
    let (model, packed) = load(&mut reader, &header, node.pool())
        .with_context(|| format!("cannot serve {:?}", arguments.model))?;
    let model =
        (metadata.into_iter()).fold(model, |model, (name, value)| model.metadata(name, value));
    let (count, size) = (header.tensors().len(), ByteSize(header.data_len() as u64));
    node.publish(PACKED, Publication::new().tensor(PACKED, packed))?;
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

/// Pool memory, unlike a mapping of the files, reaches readers on this host with no staging, and is
/// safe from the files being changed. The order of `header` keeps every tensor aligned.
fn load(reader: &mut ModelReader, header: &Header, pool: &Pool) -> Result<(Publication, Tensor)> {
    let (mut buffer, mut places) = (pool.alloc_lasting(header.data_len())?, Vec::new());
    let mut start = 0;
    for (name, layout) in header.tensors() {
        let place = start..start + layout.byte_len();
        reader.read_into(name, &mut buffer.as_mut_slice()?[place.clone()])?;
        start = place.end;
        places.push(place);
    }
    let (buffer, mut model) = (buffer.into_read_only(), Publication::new());
    for ((name, layout), place) in header.tensors().zip(places) {
        let tensor = Tensor::from_buffer(buffer.view(place)?, layout.clone())?;
        model = model.tensor(name, tensor);
    }
    let all = Layout::new(DType::U8, [header.data_len()])?;
    Ok((model, Tensor::from_buffer(buffer, all)?))
}
