//! One safetensors file: first its header, and only then its tensors.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::header::{Header, LONGEST_HEADER, PREFIX};
use crate::collective::{bytes_of, chunks};
use crate::disk::{self, BLOCK, Result, Sink, cannot};

/// A file whose header has been read, and fits its size.
#[derive(Debug)]
pub(crate) struct TensorFile {
    pub path: PathBuf,
    pub header: Header,
    file: Option<File>,
}

impl TensorFile {
    /// `checksum` is that of the header, where one is known.
    pub fn open(path: &Path, checksum: Option<u32>) -> Result<Self> {
        let (file, size) = disk::open(path).map_err(cannot("read", path))?;
        Ok(Self {
            path: path.into(),
            header: read_header(&file, size, checksum).map_err(cannot("read", path))?,
            file: Some(file),
        })
    }

    /// Frees the descriptor. Each read then opens the file anew.
    pub fn close(&mut self) {
        self.file = None;
    }

    /// Gives `sink` these elements of a tensor that the file has.
    pub fn read(&self, name: &str, elements: Range<usize>, sink: Sink<'_>) -> Result<()> {
        let (layout, place) = self.header.find(name).expect("the caller has looked");
        let (element, path) = (layout.dtype().size(), &self.path);
        let file = match &self.file {
            Some(file) => file,
            None => &disk::open(path).map_err(cannot("read", path))?.0,
        };
        let mut room = vec![0; BLOCK.min(elements.len() * element)];
        for part in chunks(bytes_of(&elements, element), BLOCK) {
            let block = &mut room[..part.len()];
            file.read_exact_at(block, (place.start + part.start) as u64)
                .map_err(cannot("read", path))?;
            sink(part.start / element, block)?;
        }
        Ok(())
    }
}

fn read_header(file: &File, size: u64, checksum: Option<u32>) -> Result<Header> {
    let cut = format!("it has {size} bytes, and ends within its header");
    let read_at = |at, bytes: &mut [u8]| file.read_exact_at(bytes, at).map_err(|it| it.to_string());
    let rest = (size.checked_sub(PREFIX as u64))
        .ok_or_else(|| format!("it is not a safetensors file, or is truncated ({cut})"))?;
    let mut prefix = [0; PREFIX];
    read_at(0, &mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    let mut json = match (len > LONGEST_HEADER, len > rest) {
        (true, true) => Err(format!("it is not a safetensors file ({cut})")),
        (true, false) => Err(format!(
            "its header is too long, over the limit of {LONGEST_HEADER} bytes"
        )),
        (false, true) => Err(format!("{cut}; it may be truncated")),
        (false, false) => Ok(vec![0; len as usize]),
    }?;
    read_at(PREFIX as u64, &mut json)?;
    if checksum.is_some_and(|known| known != crc32fast::hash(&json)) {
        return Err("its header does not match its checksum".into());
    }
    Header::decode(json, rest - len)
}
