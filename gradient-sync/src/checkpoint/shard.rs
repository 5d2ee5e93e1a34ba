//! One rank's safetensors file. Its header has each tensor's checksum, and the manifest the header's.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tensor_transport::DType;

use super::{Result, cannot, open};
use crate::collective::chunks;
use crate::stretch::Stretch;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "safetensors is little-endian"
);

/// The header's length comes first, in so many bytes.
const PREFIX: usize = 8;
/// As in the safetensors crate.
const LONGEST_HEADER: u64 = 100_000_000;
/// The most of a file that is in memory at once.
const BLOCK: usize = 1 << 20;

/// Which of a parameter's values a tensor holds.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Weights,
    State(&'a str),
    Residual,
}

impl Values<'_> {
    pub fn name(self, parameter: &str) -> String {
        match self {
            Self::Weights => format!("weights/{parameter}"),
            Self::State(name) => format!("state/{name}/{parameter}"),
            Self::Residual => format!("residual/{parameter}"),
        }
    }
}

fn dtype_in_file(dtype: DType) -> Dtype {
    match dtype {
        DType::F64 => Dtype::F64,
        _ => Dtype::F32,
    }
}

/// Writes flat tensors to a new file, syncs it, and returns the checksum of its header.
pub(crate) fn write_shard(
    path: &Path,
    dtype: DType,
    tensors: &[(String, Stretch<'_>)],
) -> Result<u32> {
    let header = header(dtype, tensors).map_err(cannot("write", path))?;
    let file = File::create_new(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => format!(
            "cannot find the folder for {path:?}; every rank must give the same folder, on a file system that they share"
        ),
        _ => cannot("create", path)(error),
    })?;
    let write = || -> io::Result<()> {
        let mut writer = BufWriter::with_capacity(BLOCK, &file);
        writer.write_all(&(header.len() as u64).to_le_bytes())?;
        writer.write_all(&header)?;
        for (_, bytes) in tensors {
            for_blocks(bytes, |block| writer.write_all(block))?;
        }
        writer.flush()?;
        file.sync_all()
    };
    write().map_err(cannot("write", path))?;
    Ok(crc32fast::hash(&header))
}

fn header(dtype: DType, tensors: &[(String, Stretch<'_>)]) -> Result<Vec<u8>> {
    let (mut infos, mut checksums, mut end) = (Vec::new(), HashMap::new(), 0);
    for (name, bytes) in tensors {
        let info = TensorInfo {
            dtype: dtype_in_file(dtype),
            shape: vec![bytes.len() / dtype.size()],
            data_offsets: (end, end + bytes.len()),
        };
        end += bytes.len();
        infos.push((name.clone(), info));
        let mut checksum = crc32fast::Hasher::new();
        let summed = for_blocks(bytes, |block| {
            checksum.update(block);
            Ok(())
        });
        summed.map_err(|error| error.to_string())?;
        checksums.insert(name.clone(), checksum_text(checksum.finalize()));
    }
    let metadata = Metadata::new(Some(checksums), infos).map_err(|error| error.to_string())?;
    let mut json = serde_json::to_vec(&metadata).map_err(|error| error.to_string())?;
    // The padding keeps the tensors aligned for readers that map the file.
    json.resize(json.len().next_multiple_of(PREFIX), b' ');
    match json.len() as u64 {
        ..=LONGEST_HEADER => Ok(json),
        _ => Err("the parameters' names do not fit a safetensors header".into()),
    }
}

fn for_blocks(
    bytes: &Stretch<'_>,
    mut visit: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut room = Vec::new();
    chunks(0..bytes.len(), BLOCK).try_for_each(|block| {
        visit(
            bytes
                .part(block)
                .read(&mut room)
                .map_err(io::Error::other)?,
        )
    })
}

fn checksum_text(checksum: u32) -> String {
    format!("{checksum:08x}")
}

pub(crate) struct ShardReader {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_at: usize,
    dtype: DType,
}

impl ShardReader {
    pub fn open(path: PathBuf, dtype: DType, header_crc32: u32) -> Result<Self> {
        let (mut file, size) = open(&path).map_err(cannot("open", &path))?;
        let damaged = |what: &str| format!("{path:?} is damaged: {what}");
        let mut read = |bytes: &mut [u8]| match file.read_exact(bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(damaged("it ends within its header"))
            }
            read => read.map_err(cannot("read", &path)),
        };
        let mut prefix = [0; PREFIX];
        read(&mut prefix)?;
        let mut json = match u64::from_le_bytes(prefix) {
            len if len > size => return Err(damaged("it ends within its header")),
            len if len > LONGEST_HEADER => return Err(damaged("its header is too long")),
            len => vec![0; len as usize],
        };
        read(&mut json)?;
        if crc32fast::hash(&json) != header_crc32 {
            return Err(damaged("its header does not match its checksum"));
        }
        let header: Metadata =
            serde_json::from_slice(&json).map_err(|error| damaged(&error.to_string()))?;
        let data_at = PREFIX + json.len();
        let expected = data_at.saturating_add(header.data_len());
        if size != expected as u64 {
            return Err(damaged(&format!("it has {size} bytes, not {expected}")));
        }
        Ok(Self {
            path,
            file,
            header,
            data_at,
            dtype,
        })
    }

    /// Gives `sink` a tensor of `count` elements in blocks, each with the index of its first
    /// element. Only the end shows whether they were sound.
    pub fn read(&self, name: &str, count: usize, mut sink: impl FnMut(usize, &[u8])) -> Result<()> {
        let (path, element) = (&self.path, self.dtype.size());
        let fits =
            |info: &&TensorInfo| info.dtype == dtype_in_file(self.dtype) && info.shape == [count];
        let info = self.header.info(name).filter(fits);
        let info =
            info.ok_or_else(|| format!("{path:?} has no {name:?} of {}[{count}]", self.dtype))?;
        let mut checksum = crc32fast::Hasher::new();
        let mut room = vec![0; BLOCK.min(count * element)];
        for part in chunks(0..count * element, BLOCK) {
            let block = &mut room[..part.len()];
            let at = self.data_at + info.data_offsets.0 + part.start;
            self.file
                .read_exact_at(block, at as u64)
                .map_err(cannot("read", path))?;
            checksum.update(block);
            sink(part.start / element, block);
        }
        let stored = self
            .header
            .metadata()
            .as_ref()
            .and_then(|all| all.get(name));
        match stored == Some(&checksum_text(checksum.finalize())) {
            true => Ok(()),
            false => Err(format!(
                "{path:?} is damaged: {name:?} does not match its checksum"
            )),
        }
    }
}
