//! `tensorverbs fetch`.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use safetensors::tensor::{Metadata, TensorInfo};
use tensorverbs::LinkChoice;
use tensorverbs::tensor_transport::Version;

use super::{PUBLICATION, dtypes, node_builder};
use crate::options;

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
    let path = &arguments.output;
    let cannot_write = || format!("cannot write {path:?}");
    ensure!(
        path.metadata().map_or(true, |it| it.is_file()),
        "{}: it is not a regular file",
        cannot_write()
    );
    let mut file = BufWriter::new(AtomicWriteFile::open(path).with_context(cannot_write)?);

    let node = node_builder(arguments.link)?.no_listener().build()?;
    let server = node.connect(&arguments.server).wait()?;
    let link = node.report(server).context("the server has gone")?.link;
    let model = node.latest(server, PUBLICATION).wait()?;
    let (header, size) = header(&model)?;

    let started = Instant::now();
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} over {msg}",
    )?;
    let progress = ProgressBar::new(size as u64)
        .with_style(style)
        .with_message(link.to_string());
    file.write_all(&header).with_context(cannot_write)?;
    stream(&model, |bytes| {
        progress.inc(bytes.len() as u64);
        file.write_all(bytes).with_context(cannot_write)
    })?;
    file.into_inner()
        .map_err(io::Error::from)
        .and_then(AtomicWriteFile::commit)
        .with_context(cannot_write)?;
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

/// The start of the file, and the number of bytes that follow.
fn header(model: &Version) -> Result<(Vec<u8>, usize)> {
    let (mut tensors, mut size) = (Vec::new(), 0usize);
    for (name, layout) in model.tensors() {
        ensure!(
            name != "__metadata__",
            "safetensors cannot hold a tensor named {name:?}"
        );
        let dtype = dtypes::to_file(layout.dtype())
            .with_context(|| format!("safetensors has no {}", layout.dtype()))?;
        let end = size
            .checked_add(layout.byte_len())
            .context("the model is too large")?;
        tensors.push((
            name.into(),
            TensorInfo {
                dtype,
                shape: layout.shape().into(),
                data_offsets: (size, end),
            },
        ));
        size = end;
    }
    let metadata = Some(model.metadata()).filter(|lines| !lines.is_empty());
    let mut json = serde_json::to_vec(&Metadata::new(
        metadata.map(|lines| lines.clone().into_iter().collect()),
        tensors,
    )?)?;
    // The padding keeps the tensors aligned for readers that map the file.
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok((
        [&(json.len() as u64).to_le_bytes()[..], &json].concat(),
        size,
    ))
}

/// Gives `sink` the bytes of every tensor in order, and checks each tensor at its end.
fn stream(model: &Version, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut chunks = model.tensors().flat_map(|(name, layout)| {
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
