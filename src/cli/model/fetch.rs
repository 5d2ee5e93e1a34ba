//! `tensorverbs fetch`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};

use super::{HEADER, PUBLICATION, node_builder};
use crate::LinkChoice;
use crate::cli::options;
use crate::model::{Header, ModelWriter};
use crate::tensor_transport::Version;

const CHUNK_BYTES: usize = 8 << 20;
/// What is fetched ahead of the writing, which bounds the memory in use.
const BYTES_AHEAD: usize = 48 << 20;
const CHUNKS_AHEAD: usize = 256;

const EXAMPLES: &str = "\
Examples:
  tensorverbs fetch trainer:29700 --output model.safetensors
  TENSORVERBS_KEY_FILE=job.key tensorverbs fetch 192.0.2.1:29700 --output model.safetensors --link rdma";

/// Fetch the model from `tensorverbs serve`, and write it whole or not at all.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Where the server listens.
    #[arg(value_name = "HOST:PORT", value_parser = options::host_and_port)]
    server: String,

    /// The file to write. One that is there is replaced, once the model has arrived.
    #[arg(long, value_name = "FILE.safetensors")]
    output: PathBuf,

    /// The link to use [default: TENSORVERBS_LINK, or auto].
    #[arg(long, value_parser = options::link())]
    link: Option<LinkChoice>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut file = ModelWriter::create(&arguments.output)?;

    let node = node_builder(arguments.link)?.no_listener().build()?;
    let server = node.connect(&arguments.server).wait()?;
    let link = node.report(server).context("the server has gone")?.link;
    let model = node.latest(server, PUBLICATION).wait()?;
    let header = header(&model)?;
    let size = header.data_len();

    let started = Instant::now();
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} over {msg}",
    )?;
    let progress = ProgressBar::new(size as u64)
        .with_style(style)
        .with_message(link.to_string());
    file.start(&header)?;
    stream(&model, &header, |bytes| {
        progress.inc(bytes.len() as u64);
        Ok(file.write(bytes)?)
    })?;
    file.commit()?;
    progress.finish_and_clear();

    let (count, size, time) = (
        model.tensors().len(),
        ByteSize(size as u64),
        started.elapsed(),
    );
    // The file is in place, whether or not anyone reads this.
    let _ = writeln!(
        io::stdout(),
        "fetched {count} tensors ({size}) over {link} in {time:.2?}"
    );
    Ok(())
}

/// The header of the file that is served, if the server gives it, and otherwise a new one.
fn header(model: &Version) -> Result<Header> {
    let mut metadata = model.metadata().clone();
    let own = metadata.remove(HEADER);
    let header = Header::new(model.tensors(), &metadata)?;
    let Some(own) = own else {
        return Ok(header);
    };
    let own = Header::parse(&own, header.data_len() as u64)?;
    ensure!(
        BTreeMap::from_iter(own.tensors()) == BTreeMap::from_iter(header.tensors()),
        "the server's header does not describe its tensors"
    );
    Ok(own)
}

/// Gives `sink` the bytes of every tensor in the header's order, and checks each tensor at its end.
fn stream(
    model: &Version,
    header: &Header,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut chunks = header.tensors().flat_map(|(name, layout)| {
        let size = layout.byte_len();
        (0..size)
            .step_by(CHUNK_BYTES)
            .map(move |start| (name, start..size.min(start + CHUNK_BYTES), size))
    });
    let (mut ahead, mut bytes_ahead) = (VecDeque::new(), 0);
    let mut checksum = crc32fast::Hasher::new();
    loop {
        while bytes_ahead < BYTES_AHEAD
            && ahead.len() < CHUNKS_AHEAD
            && let Some((name, range, size)) = chunks.next()
        {
            bytes_ahead += range.len();
            ahead.push_back((name, range.end == size, model.fetch_bytes(name, range)));
        }
        let Some((name, is_last, fetching)) = ahead.pop_front() else {
            return Ok(());
        };
        let chunk = fetching.wait()?;
        bytes_ahead -= chunk.byte_len();
        checksum.update(chunk.as_bytes()?);
        if is_last {
            let arrived = std::mem::take(&mut checksum).finalize();
            ensure!(
                model.checksum(name).is_none_or(|sent| sent == arrived),
                "{name:?} arrived with another checksum than it left with"
            );
        }
        sink(chunk.as_bytes()?)?;
    }
}
