//! A save under way. Renaming its manifest into the folder is the one moment at which that changes.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::Manifest;
use super::folder::{
    ID_DIGITS, LONGEST_MANIFEST, MANIFEST, SHARDS, UNFINISHED, ids_in, is_unfinished,
    manifest_text, numbered, shard_path,
};
use crate::disk::{self, Progress, Result, cannot};

/// Shards get this name before they are removed, so that a kill leaves none of unknown standing.
const DISCARDED: &str = "discarded-";

/// A checkpoint that is being written beside the last. Dropping it uncommitted removes it.
pub(crate) struct Draft {
    folder: PathBuf,
    pub id: u64,
    /// The last save, and those before it that could not be removed yet.
    pub replaces: Vec<u64>,
    is_committed: bool,
    /// The folder, locked against other savers, who would take this draft for a leftover.
    handle: File,
}

impl Draft {
    pub fn begin(folder: &Path, progress: Progress<'_>) -> Result<Self> {
        create_durably(folder)?;
        let handle = File::open(folder).map_err(cannot("open", folder))?;
        // Some cluster file systems have no locks, and saving must work there too.
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            return Err("another job is saving there".into());
        }
        let last = manifest_text(folder)?.map(|text| Manifest::decode(&text));
        let last = last.transpose().map_err(|problem| {
            format!("what is there would be lost, and {problem}; move the whole folder away")
        })?;
        // The rename of an earlier save must be on disk before what it replaced is removed.
        handle.sync_all().map_err(cannot("sync", folder))?;
        progress();
        sweep(folder, last.as_ref(), progress);
        let earlier = last
            .iter()
            .flat_map(|it| it.replaces.iter().chain([&it.id]));
        let is_there = |id: &u64| numbered(folder, SHARDS, *id).exists();
        let replaces = earlier.copied().filter(is_there).collect();

        let id =
            RandomState::new().hash_one(std::time::SystemTime::now()) % 10u64.pow(ID_DIGITS as u32);
        let shards = numbered(folder, SHARDS, id);
        fs::create_dir(&shards).map_err(cannot("create", &shards))?;
        let draft = Self {
            folder: folder.into(),
            id,
            replaces,
            is_committed: false,
            handle,
        };
        let marker = shards.join(UNFINISHED);
        File::create_new(&marker).map_err(cannot("create", &marker))?;
        sync(&shards).map(|()| draft)
    }

    /// Every shard has been written and synced.
    pub fn commit(mut self, manifest: &Manifest, progress: Progress<'_>) -> Result<()> {
        let shards = numbered(&self.folder, SHARDS, self.id);
        for rank in 0..manifest.shards.len() {
            let path = shard_path(&self.folder, self.id, rank);
            File::open(&path).map_err(cannot("find", &path)).map_err(|problem| {
                format!("{problem}; every rank must give the same folder, on a file system that they share")
            })?;
            progress();
        }
        let (draft, last) = (shards.join(UNFINISHED), self.folder.join(MANIFEST));
        let write = |mut file: File| {
            let text = manifest.encode();
            disk::check_size(text.len() as u64, LONGEST_MANIFEST)?;
            file.write_all(&text).and_then(|()| file.sync_all())
        };
        (File::options().write(true).open(&draft))
            .and_then(write)
            .map_err(cannot("write", &draft))?;
        for folder in [&shards, &self.folder] {
            progress();
            sync(folder)?;
        }
        fs::rename(&draft, &last).map_err(cannot("replace", &last))?;
        self.is_committed = true;
        progress();
        self.handle
            .sync_all()
            .map_err(cannot("sync", &self.folder))?;
        sweep(&self.folder, Some(manifest), progress);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            discard(&self.folder, self.id, &|| {});
        }
    }
}

/// Creates the folder and those above it, so that each survives a power cut.
fn create_durably(folder: &Path) -> Result<()> {
    let missing = folder
        .ancestors()
        .take_while(|path| !path.as_os_str().is_empty() && !path.exists());
    let missing = Vec::from_iter(missing);
    disk::refuse_dangling(folder)
        .and_then(|()| fs::create_dir_all(folder))
        .map_err(cannot("create", folder))?;
    missing
        .into_iter()
        .try_for_each(|path| sync(&path.join("..")))
}

fn sync(folder: &Path) -> Result<()> {
    File::open(folder)
        .and_then(|folder| folder.sync_all())
        .map_err(cannot("sync", folder))
}

/// Removes the shards that `manifest` replaces, and those of saves that never ended. Any others may
/// be all that is left of a checkpoint.
fn sweep(folder: &Path, manifest: Option<&Manifest>, progress: Progress<'_>) {
    for id in ids_in(folder, DISCARDED).unwrap_or_default() {
        remove(&numbered(folder, DISCARDED, id), progress);
    }
    for id in ids_in(folder, SHARDS).unwrap_or_default() {
        if manifest.is_some_and(|it| it.id == id) {
            continue;
        }
        if manifest.is_some_and(|it| it.replaces.contains(&id)) || is_unfinished(folder, id) {
            discard(folder, id, progress);
        } else {
            let shards = numbered(folder, SHARDS, id);
            tracing::warn!(?shards, "keeping shards that no manifest speaks of");
        }
    }
}

fn discard(folder: &Path, id: u64, progress: Progress<'_>) {
    let [shards, discarded] = [SHARDS, DISCARDED].map(|prefix| numbered(folder, prefix, id));
    // A full disk may have no room for the new name.
    match fs::rename(&shards, &discarded) {
        Ok(()) => remove(&discarded, progress),
        Err(_) => remove(&shards, progress),
    }
}

/// The next save tries again, so a failure only costs room.
fn remove(shards: &Path, progress: Progress<'_>) {
    // Removing a large file takes time. What a link leads to is not this folder's.
    let entries = (!shards.is_symlink()).then(|| shards.read_dir());
    for entry in entries.into_iter().flatten().flatten().flatten() {
        if entry.file_name() != UNFINISHED && fs::remove_file(entry.path()).is_ok() {
            progress();
        }
    }
    if let Err(error) = fs::remove_dir_all(shards) {
        tracing::warn!(?shards, %error, "could not remove shards that are no longer needed");
    }
}
