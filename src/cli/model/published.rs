//! A version that a program has published, as a safetensors file.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use crate::model::{Header, ModelWriter};
use crate::tensor_transport::weights::{Targets, WeightSubscriber};
use crate::{Layout, Node, Version};

const CHUNK_BYTES: usize = 2 << 20;
/// What is fetched ahead of the writing, which bounds the memory in use.
const BYTES_AHEAD: usize = 16 << 20;
const CHUNKS_AHEAD: usize = 256;

/// Writes the version whole or not at all, and returns its header.
pub fn write_version(
    version: &Version,
    mut file: ModelWriter,
    progress: &ProgressBar,
) -> Result<Header> {
    let header = Header::new(version.tensors(), version.metadata())?;
    progress.set_length(header.data_len() as u64);
    progress.set_position(0);
    file.start(&header)?;
    let mut chunks = header.tensors().flat_map(|(name, layout)| {
        let end = layout.byte_len();
        let starts = (0..end).step_by(CHUNK_BYTES);
        starts.map(move |start| (name, start..end.min(start + CHUNK_BYTES), end))
    });
    let (mut ahead, mut bytes_ahead) = (VecDeque::new(), 0);
    let mut checksum = crc32fast::Hasher::new();
    loop {
        while bytes_ahead < BYTES_AHEAD
            && ahead.len() < CHUNKS_AHEAD
            && let Some((name, range, end)) = chunks.next()
        {
            bytes_ahead += range.len();
            ahead.push_back((name, range.end == end, version.fetch_bytes(name, range)));
        }
        let Some((name, is_last, fetching)) = ahead.pop_front() else {
            break;
        };
        let chunk = fetching.wait().map_err(crate::TransportError::from)?;
        bytes_ahead -= chunk.byte_len();
        checksum.update(chunk.as_bytes()?);
        if is_last {
            let arrived = std::mem::take(&mut checksum).finalize();
            ensure!(
                version.checksum(name).is_none_or(|sent| sent == arrived),
                "{name:?} arrived with another checksum than it left with"
            );
        }
        file.write(chunk.as_bytes()?)?;
        progress.inc(chunk.byte_len() as u64);
    }
    drop(chunks);
    file.commit()?;
    Ok(header)
}

/// Writes the newest version of sharded weights, and returns its header and its number. An update is
/// whole, so all of it is in memory at once.
pub fn write_weights(
    node: &Node,
    mut subscriber: WeightSubscriber,
    layouts: &[(String, Layout)],
    mut file: ModelWriter,
) -> Result<(Header, u64)> {
    let mut tensors = BTreeMap::new();
    for (name, layout) in layouts {
        tensors.insert(name.as_str(), node.zeros_of(layout.clone())?);
    }
    let mut targets =
        (tensors.iter_mut()).fold(Targets::new(), |all, (name, it)| all.tensor(*name, it));
    let update = subscriber.update(&mut targets)?;
    drop(targets);
    drop(subscriber);

    let layouts = layouts.iter().map(|(name, layout)| (name.as_str(), layout));
    let header = Header::new(layouts, &update.metadata)?;
    file.start(&header)?;
    for (name, _) in header.tensors() {
        file.write(tensors[name].as_bytes()?)?;
    }
    file.commit()?;
    Ok((header, update.number))
}
