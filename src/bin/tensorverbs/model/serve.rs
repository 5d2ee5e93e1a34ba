//! `tensorverbs serve`.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use safetensors::tensor::Metadata;
use tensorverbs::tensor_transport::{Buffer, Layout, Publication};
use tensorverbs::{LinkChoice, Pool, Tensor};

use super::{PUBLICATION, dtypes, node_builder};
use crate::options;

/// As in the safetensors crate.
const LONGEST_HEADER: u64 = 100_000_000;

const EXAMPLES: &str = "\
Examples:
  tensorverbs serve model.safetensors --listen 0.0.0.0:29700
  tensorverbs serve models/llama/ --listen trainer:29700     # shards, with their index";

/// Serve a safetensors model to any number of readers, until stopped.
///
/// The file is read once, at the start. Readers need the same key: see TENSORVERBS_KEY.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_name = "FILE.safetensors")]
    file: PathBuf,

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
    let path = &arguments.file;
    let (header, file) =
        read(path, node.pool()).with_context(|| format!("cannot read {path:?}"))?;
    let (model, count) =
        publication(&header, &file).with_context(|| format!("cannot serve {path:?}"))?;
    node.publish(PUBLICATION, model)?;

    // Readers are served whether or not anyone still reads these lines.
    let say = |line: String| drop(writeln!(io::stdout(), "{line}"));
    say(format!(
        "serving {count} tensors ({}) at {}",
        ByteSize(file.len() as u64),
        node.peer()
    ));
    loop {
        let reader = node.accept().timeout(Duration::MAX).wait()?;
        if let Some(report) = node.report(reader) {
            say(format!("{reader} has connected over {}", report.link));
        }
    }
}

/// Reads the header, and only then the tensors. Pool memory, unlike a mapping of the file, reaches
/// readers on this host with no staging, and is safe from the file being changed.
fn read(path: &Path, pool: &Pool) -> Result<(Metadata, Buffer)> {
    // Opening a pipe would wait for its writer.
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut file = File::open(path)?;
    let header = read_header(&mut file)?;
    // The whole file, so that each tensor is aligned as it is there.
    let size = file.stream_position()? as usize + header.data_len();
    let mut buffer = pool.alloc(size)?;
    file.read_exact_at(buffer.as_mut_slice()?, 0)?;
    Ok((header, buffer.into_read_only()))
}

fn read_header(file: &mut File) -> Result<Metadata> {
    let size = file.metadata()?.len();
    let truncated =
        || format!("its {size} bytes are not as many as its header says; it may be truncated");
    let mut prefix = [0; 8];
    ensure!(size >= 8, "it is not a safetensors file (it has no header)");
    file.read_exact(&mut prefix)?;
    ensure!(
        prefix != *b"version ",
        "it is a Git LFS pointer; get the model itself with `git lfs pull`"
    );
    let len = u64::from_le_bytes(prefix);
    ensure!(
        len <= LONGEST_HEADER,
        "it is not a safetensors file (its header would be over the limit of {LONGEST_HEADER} bytes)"
    );
    let data_len = (size - 8).checked_sub(len).with_context(truncated)?;
    let mut json = vec![0; len as usize];
    file.read_exact(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|error| anyhow!("it is not a safetensors file ({error})"))?;
    ensure!(header.data_len() as u64 == data_len, truncated());
    Ok(header)
}

fn publication(header: &Metadata, file: &Buffer) -> Result<(Publication, usize)> {
    let data = file.len() - header.data_len();
    let mut tensors = Vec::from_iter(header.tensors());
    tensors.sort_by(|(one, info), (other, others)| {
        (info.data_offsets, one).cmp(&(others.data_offsets, other))
    });

    let (mut model, count) = (Publication::new(), tensors.len());
    for (name, info) in tensors {
        let dtype = dtypes::from_file(info.dtype).with_context(|| {
            format!(
                "{name:?} holds {}, which is smaller than a byte",
                info.dtype
            )
        })?;
        let layout =
            Layout::new(dtype, &info.shape).with_context(|| format!("the shape of {name:?}"))?;
        let (start, end) = info.data_offsets;
        model = model.tensor(
            name,
            Tensor::from_buffer(file.view(data + start..data + end)?, layout)?,
        );
    }
    let metadata = header.metadata().iter().flatten();
    Ok((
        metadata.fold(model, |model, (name, value)| model.metadata(name, value)),
        count,
    ))
}
