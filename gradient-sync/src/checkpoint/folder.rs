//! What a checkpoint's folder holds, and when it holds no checkpoint.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::disk::{self, Result, cannot};

pub(super) const MANIFEST: &str = "checkpoint.json";
/// Room for about 20 million pieces.
pub(super) const LONGEST_MANIFEST: u64 = 1 << 30;
pub(super) const ID_DIGITS: usize = 15;
pub(super) const SHARDS: &str = "shards-";
/// Among the shards until their save ends, when it becomes the manifest.
pub(super) const UNFINISHED: &str = "unfinished";

/// Paths are made from numbers alone, so that nothing in a manifest can lead out of the folder.
pub(super) fn numbered(folder: &Path, prefix: &str, id: u64) -> PathBuf {
    folder.join(format!("{prefix}{id:0ID_DIGITS$}"))
}

pub(crate) fn shard_path(folder: &Path, id: u64, rank: usize) -> PathBuf {
    numbered(folder, SHARDS, id).join(shard_name(rank))
}

fn shard_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

/// The ids of what is in the folder under this prefix.
pub(super) fn ids_in(folder: &Path, prefix: &str) -> Result<Vec<u64>> {
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(cannot("list", folder))?,
    };
    let mut ids = Vec::new();
    for entry in entries {
        let entry = entry.map_err(cannot("list", folder))?;
        let name = entry.file_name();
        let id = (name.to_str()).and_then(|name| name.strip_prefix(prefix)?.parse().ok());
        ids.extend(id.filter(|&id| entry.path() == numbered(folder, prefix, id)));
    }
    Ok(ids)
}

/// Whether these shards are certainly those of a save that has not ended.
pub(super) fn is_unfinished(folder: &Path, id: u64) -> bool {
    let shards = numbered(folder, SHARDS, id);
    let is_empty = || shards.read_dir().is_ok_and(|mut it| it.next().is_none());
    shards.join(UNFINISHED).exists() || is_empty()
}

/// The manifest's text, or `None` if there is no such file.
pub(super) fn manifest_text(folder: &Path) -> Result<Option<Vec<u8>>> {
    let path = folder.join(MANIFEST);
    match disk::read_whole(&path, LONGEST_MANIFEST) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            Err("it is a file; give the folder that was saved to".into())
        }
        read => read.map(Some).map_err(cannot("read", &path)),
    }
}

/// The manifest's text, or `None` if no save to this folder has finished.
pub(crate) fn read_manifest(folder: &Path) -> Result<Option<Vec<u8>>> {
    let text = manifest_text(folder)?;
    if text.is_none()
        && let Some(&id) = (ids_in(folder, SHARDS)?.iter()).find(|&&id| !is_unfinished(folder, id))
    {
        return Err(format!(
            "it holds the shards {:?}, but their {MANIFEST} is missing; put it back, or move the \
             shards away to start afresh",
            numbered(folder, SHARDS, id)
        ));
    }
    Ok(text)
}

/// As [`read_manifest`], for a path that may also be a model of another kind.
pub(crate) fn manifest_if_checkpoint(path: &Path) -> Result<Option<Vec<u8>>> {
    let name = path.file_name().and_then(|name| name.to_str());
    if name.is_some_and(|name| name.starts_with(SHARDS)) && path.join(shard_name(0)).exists() {
        return Err("it holds a checkpoint's shards; give the folder above it".into());
    }
    match path.is_dir() || path.ends_with(MANIFEST) {
        true => read_manifest(path),
        false => Ok(None),
    }
}
