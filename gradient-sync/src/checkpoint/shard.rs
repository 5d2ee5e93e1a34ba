//! One rank's safetensors file. Its header has each tensor's checksum, and the manifest the header's.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use tensor_transport::{DType, Layout};

use crate::collective::bytes_of;
use crate::device_slice::DeviceSlice;
use crate::disk::{BLOCK, Progress, Result, Sink, Writeback, cannot};
use crate::tensor_file::{Header, TensorFile};

/// One sync of a whole shard could outlast the timeout of the ranks that wait for it.
const SYNCED_AT_ONCE: usize = 64 << 20;

/// Which of a tensor's values a shard holds.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Weights,
    State(&'a str),
    Residual,
}

impl Values<'_> {
    pub fn name(self, tensor: &str) -> String {
        match self {
            Self::Weights => format!("weights/{tensor}"),
            Self::State(name) => format!("state/{name}/{tensor}"),
            Self::Residual => format!("residual/{tensor}"),
        }
    }
}

/// Writes flat tensors to a new file, syncs it, and returns the checksum of its header.
pub(crate) fn write_shard(
    path: &Path,
    tensors: &HashMap<String, (DType, DeviceSlice<'_>)>,
    progress: Progress<'_>,
) -> Result<u32> {
    let header = header(tensors, progress).map_err(cannot("write", path))?;
    let file = File::create_new(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => format!(
            "cannot find the folder for {path:?}; every rank must give the same folder, on a file system that they share"
        ),
        _ => cannot("create", path)(error),
    })?;
    let write = || -> io::Result<()> {
        let (mut writer, mut unsynced) = (BufWriter::with_capacity(BLOCK, Writeback::new(file)), 0);
        writer.write_all(&header.to_bytes())?;
        for (name, _) in header.tensors() {
            for_blocks(&tensors[name].1, progress, |block| {
                unsynced += block.len();
                if unsynced > SYNCED_AT_ONCE {
                    writer.get_ref().file.sync_data()?;
                    unsynced = block.len();
                }
                writer.write_all(block)
            })?;
        }
        writer.flush()?;
        progress();
        writer.get_ref().file.sync_all()
    };
    write().map_err(cannot("write", path))?;
    Ok(crc32fast::hash(header.json().as_bytes()))
}

fn header(
    tensors: &HashMap<String, (DType, DeviceSlice<'_>)>,
    progress: Progress<'_>,
) -> Result<Header> {
    let (mut layouts, mut checksums) = (Vec::new(), BTreeMap::new());
    for (name, (dtype, bytes)) in tensors {
        let layout = Layout::new(*dtype, [bytes.len() / dtype.size()]);
        layouts.push((name, layout.map_err(|error| error.to_string())?));
        let mut checksum = crc32fast::Hasher::new();
        let summed = for_blocks(bytes, progress, |block| {
            checksum.update(block);
            Ok(())
        });
        summed.map_err(|error| error.to_string())?;
        checksums.insert(name.clone(), checksum_text(checksum));
    }
    let layouts = layouts.iter().map(|(name, layout)| (name.as_str(), layout));
    Header::compose(layouts, &checksums)
}

fn for_blocks(
    bytes: &DeviceSlice<'_>,
    progress: Progress<'_>,
    mut visit: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut room = Vec::new();
    bytes.blocks(BLOCK).try_for_each(|block| {
        progress();
        visit(block.read(&mut room).map_err(io::Error::other)?)
    })
}

fn checksum_text(checksum: crc32fast::Hasher) -> String {
    format!("{:08x}", checksum.finalize())
}

/// Gives `sink` what is `wanted` of the elements that a shard has `held` under a name. All of those
/// are read, for the sake of their checksum, so only the end shows whether the blocks were sound.
pub(super) fn read_checked(
    file: &TensorFile,
    (name, dtype): (&str, DType),
    [held, wanted]: [&Range<usize>; 2],
    progress: Progress<'_>,
    sink: Sink<'_>,
) -> Result<()> {
    let (path, count) = (&file.path, held.len());
    let fits = |layout: &Layout| layout.dtype() == dtype && layout.shape() == [count];
    if !file.header.find(name).is_some_and(|(it, _)| fits(it)) {
        return Err(format!("{path:?} has no {name:?} of {dtype}[{count}]"));
    }
    let mut checksum = crc32fast::Hasher::new();
    file.read(name, 0..count, &mut |at, block| {
        progress();
        checksum.update(block);
        let first = held.start + at;
        let within = |at: usize| at.saturating_sub(first).min(block.len() / dtype.size());
        let part = within(wanted.start)..within(wanted.end);
        match part.is_empty() {
            true => Ok(()),
            false => sink(first + part.start, &block[bytes_of(&part, dtype.size())]),
        }
    })?;
    match file.header.metadata().get(name) == Some(&checksum_text(checksum)) {
        true => Ok(()),
        false => Err(format!(
            "{path:?} is damaged: {name:?} does not match its checksum"
        )),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn every_block_counts_as_progress_even_if_it_is_not_wanted() {
        let (folder, bytes) = (tempfile::tempdir().unwrap(), vec![7; 5 * BLOCK]);
        let (path, calls) = (folder.path().join("shard"), Cell::new(0));
        let progress = || calls.set(calls.get() + 1);
        let tensors = [("w".into(), (DType::U8, DeviceSlice::on_host(&bytes)))].into();
        let checksum = write_shard(&path, &tensors, &progress).unwrap();
        // Once for the checksum, once to write, and before the sync.
        assert_eq!(calls.take(), 11);

        let (file, mut given) = (TensorFile::open(&path, Some(checksum)).unwrap(), Vec::new());
        let ranges = [&(10..10 + bytes.len()), &(BLOCK + 8..BLOCK + 13)];
        read_checked(
            &file,
            ("w", DType::U8),
            ranges,
            &progress,
            &mut |at, block| {
                given.push((at, block.len()));
                Ok(())
            },
        )
        .unwrap();
        assert_eq!(
            (calls.get(), given),
            (5, vec![(BLOCK + 8, 2), (BLOCK + 10, 3)])
        );
    }
}
