//! Checkpoints on disk. `docs/checkpoints.md` gives the format, which is fixed for each version.

mod draft;
mod folder;
mod manifest;
mod reader;
mod shard;

pub(crate) use self::draft::Draft;
pub(crate) use self::folder::{manifest_if_checkpoint, read_manifest, shard_path};
pub(crate) use self::manifest::{
    GroupEntry, Manifest, ParameterEntry, PieceEntry, ShardEntry, UntrainedEntry,
};
pub(crate) use self::reader::Checkpoint;
pub(crate) use self::shard::{Values, write_shard};
