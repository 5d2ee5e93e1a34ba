//! Checkpoints on disk. `docs/checkpoints.md` gives the format, which is fixed for each version.

mod folder;
mod manifest;
mod shard;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;

pub(crate) use self::folder::{Draft, read_manifest, shard_path};
pub(crate) use self::manifest::{GroupEntry, Manifest, ParameterEntry, PieceEntry, ShardEntry};
pub(crate) use self::shard::{ShardReader, Values, write_shard};

/// The error is a description, which ranks pass on to each other.
pub(crate) type Result<T> = std::result::Result<T, String>;

/// Says what could not be done to which file.
fn cannot<E: Display>(action: &str, path: &Path) -> impl Fn(E) -> String {
    move |cause| format!("cannot {action} {path:?}: {cause}")
}

/// Opens a regular file, and gives its size. A pipe or a device in its place might never end.
fn open(path: &Path) -> io::Result<(File, u64)> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    Ok((file, size))
}
