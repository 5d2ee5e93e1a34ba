//! One safetensors file: first its header, and only then its tensors.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::tensor::Metadata;
use tensorverbs::tensor_transport::Layout;
use tensorverbs::{Pool, Tensor};

use super::dtypes;

/// As in the safetensors crate.
pub const LONGEST_HEADER: u64 = 100_000_000;
const PREFIX_BYTES: u64 = 8;

/// A file whose header has been read, and fits its size.
pub struct ModelFile {
    pub path: PathBuf,
    pub header: Metadata,
    file: File,
    size: u64,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<_> {
            let mut file = open_regular(path)?;
            let size = file.metadata()?.len();
            Ok(Self {
                path: path.into(),
                header: read_header(&mut file, size)?,
                file,
                size,
            })
        };
        open().with_context(|| format!("cannot read {path:?}"))
    }

    /// The tensors, in the file's order. Pool memory, unlike a mapping of the file, reaches readers
    /// on this host with no staging, and is safe from the file being changed.
    pub fn load(&self, pool: &Pool) -> Result<Vec<(String, Tensor)>> {
        // The whole file, so that each tensor is aligned as it is there.
        let mut buffer = pool.alloc_lasting(self.size as usize)?;
        self.file.read_exact_at(buffer.as_mut_slice()?, 0)?;
        let buffer = buffer.into_read_only();
        let data = buffer.len() - self.header.data_len();

        let mut listed = Vec::from_iter(self.header.tensors());
        listed.sort_by(|(one, info), (other, others)| {
            (info.data_offsets, one).cmp(&(others.data_offsets, other))
        });
        let mut tensors = Vec::new();
        for (name, info) in listed {
            let dtype = dtypes::from_file(info.dtype).with_context(|| {
                format!(
                    "{name:?} holds {}, which is smaller than a byte",
                    info.dtype
                )
            })?;
            let layout = Layout::new(dtype, &info.shape)
                .with_context(|| format!("the shape of {name:?}"))?;
            let (start, end) = info.data_offsets;
            let tensor = Tensor::from_buffer(buffer.view(data + start..data + end)?, layout)?;
            tensors.push((name, tensor));
        }
        Ok(tensors)
    }
}

/// Opens a file that is really there: no pipe, no broken link, and no stand-in of Git LFS.
pub fn open_regular(path: &Path) -> Result<File> {
    if let (Ok(target), Ok(false)) = (path.read_link(), path.try_exists()) {
        bail!("it is a link to {target:?}, which is missing; download the model again");
    }
    // Opening a pipe would wait for its writer.
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let (file, mut start) = (File::open(path)?, [0; 8]);
    ensure!(
        file.read_exact_at(&mut start, 0).is_err() || start != *b"version ",
        "it is a Git LFS pointer; get the model itself with `git lfs pull`"
    );
    Ok(file)
}

fn read_header(file: &mut File, size: u64) -> Result<Metadata> {
    let truncated = |expected: u128| {
        format!("it has {size} bytes and its header says {expected}; it may be truncated")
    };
    let mut prefix = [0; PREFIX_BYTES as usize];
    ensure!(
        size >= PREFIX_BYTES,
        "it is not a safetensors file, or is truncated (it has only {size} bytes)"
    );
    file.read_exact(&mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    ensure!(
        len <= LONGEST_HEADER,
        "it is not a safetensors file (its header would be over the limit of {LONGEST_HEADER} bytes)"
    );
    ensure!(
        PREFIX_BYTES + len <= size,
        truncated((PREFIX_BYTES + len).into())
    );
    let mut json = vec![0; len as usize];
    file.read_exact(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|error| anyhow!("it is not a safetensors file ({error})"))?;
    let expected = u128::from(PREFIX_BYTES + len) + header.data_len() as u128;
    ensure!(expected <= size.into(), truncated(expected));
    ensure!(
        expected == size.into(),
        "it has {size} bytes, which is more than the {expected} that its header says"
    );
    Ok(header)
}
