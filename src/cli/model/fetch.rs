//! `tensorverbs fetch`.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};

use super::{HEADER, PACKED, PUBLICATION, node_builder};
use crate::LinkChoice;
use crate::cli::options;
use crate::model::{Header, ModelWriter};
use crate::tensor_transport::Version;

const CHUNK_BYTES: usize = 2 << 20;
/// What is fetched ahead of the writing, which bounds the memory in use.
const BYTES_AHEAD: usize = 16 << 20;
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
    let packed = (model.metadata().contains_key(PACKED))
        .then(|| node.latest(server, PACKED).timeout(node.timeout()).wait())
        .transpose()?;
    let (fresh, own) = headers(&model)?;
    let header = own.as_ref().unwrap_or(&fresh);
    let size = header.data_len();
    let (source, ranges) = match &packed {
        Some(packed) => (packed, packed_ranges(&fresh, header)),
        None => (
            &model,
            header
                .tensors()
                .map(|(name, it)| (name, 0..it.byte_len()))
                .collect(),
        ),
    };

    let started = Instant::now();
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} over {msg}",
    )?;
    let progress = ProgressBar::new(size as u64)
        .with_style(style)
        .with_message(link.to_string());
    let mut check = checker(&model, header);
    file.start(header)?;
    stream(source, ranges, |bytes| {
        check(bytes)?;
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

/// A new header, and that of the file that is served, if the server gives it.
fn headers(model: &Version) -> Result<(Header, Option<Header>)> {
    let mut metadata = model.metadata().clone();
    metadata.remove(PACKED);
    let own = metadata.remove(HEADER);
    let fresh = Header::new(model.tensors(), &metadata)?;
    let Some(own) = own else {
        return Ok((fresh, None));
    };
    let own = Header::parse(&own, fresh.data_len() as u64)?;
    ensure!(
        BTreeMap::from_iter(own.tensors()) == BTreeMap::from_iter(fresh.tensors()),
        "the server's header does not describe its tensors"
    );
    Ok((fresh, Some(own)))
}

/// Bytes of published tensors, in the order in which they are written.
type Ranges<'a> = Vec<(&'a str, Range<usize>)>;

/// Where the tensors of `wanted` lie when they are packed as in `fresh`. Neighbours share a range.
fn packed_ranges(fresh: &Header, wanted: &Header) -> Ranges<'static> {
    let mut end = 0;
    let places = HashMap::<_, _>::from_iter(fresh.tensors().map(|(name, layout)| {
        end += layout.byte_len();
        (name, end - layout.byte_len()..end)
    }));
    let mut ranges = Ranges::new();
    for place in wanted.tensors().map(|(name, _)| &places[name]) {
        match ranges.last_mut() {
            Some((_, last)) if last.end == place.start => last.end = place.end,
            _ => ranges.push((PACKED, place.clone())),
        }
    }
    ranges
}

/// Gives `sink` the bytes of `ranges`, in chunks.
fn stream(
    source: &Version,
    ranges: Ranges<'_>,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut chunks = ranges.into_iter().flat_map(|(name, range)| {
        let end = range.end;
        (range.step_by(CHUNK_BYTES)).map(move |start| (name, start..end.min(start + CHUNK_BYTES)))
    });
    let (mut ahead, mut bytes_ahead) = (VecDeque::new(), 0);
    loop {
        while bytes_ahead < BYTES_AHEAD
            && ahead.len() < CHUNKS_AHEAD
            && let Some((name, range)) = chunks.next()
        {
            bytes_ahead += range.len();
            ahead.push_back(source.fetch_bytes(name, range));
        }
        let Some(fetching) = ahead.pop_front() else {
            return Ok(());
        };
        let chunk = fetching.wait()?;
        bytes_ahead -= chunk.byte_len();
        sink(chunk.as_bytes()?)?;
    }
}

/// Takes the bytes of the header's tensors in any pieces, and checks each tensor at its end.
fn checker(model: &Version, header: &Header) -> impl FnMut(&[u8]) -> Result<()> {
    let tensors = header.tensors().map(|(name, it)| (name, it.byte_len()));
    let mut tensors = tensors.filter(|&(_, len)| len > 0).peekable();
    let mut checksum = crc32fast::Hasher::new();
    move |mut bytes| {
        while let Some((name, left)) = tensors.peek_mut().filter(|_| !bytes.is_empty()) {
            let own;
            (own, bytes) = bytes.split_at(bytes.len().min(*left));
            checksum.update(own);
            *left -= own.len();
            if *left == 0 {
                let arrived = std::mem::take(&mut checksum).finalize();
                ensure!(
                    model.checksum(name).is_none_or(|sent| sent == arrived),
                    "{name:?} arrived with another checksum than it left with"
                );
                tensors.next();
            }
        }
        Ok(())
    }
}
