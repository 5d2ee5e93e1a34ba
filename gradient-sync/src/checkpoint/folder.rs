//! A checkpoint's folder. Renaming the manifest into it is the one moment at which it changes.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use super::{Manifest, Result, cannot, open};

const MANIFEST: &str = "checkpoint.json";
/// Room for about 20 million pieces.
const LONGEST_MANIFEST: u64 = 1 << 30;
const SHARDS_PREFIX: &str = "shards-";
const ID_DIGITS: usize = 15;

/// Paths are made from numbers alone, so that nothing in a manifest can lead out of the folder.
fn shards_folder(folder: &Path, id: u64) -> PathBuf {
    folder.join(format!("{SHARDS_PREFIX}{id:0ID_DIGITS$}"))
}

pub(crate) fn shard_path(folder: &Path, id: u64, rank: usize) -> PathBuf {
    shards_folder(folder, id).join(format!("rank-{rank:05}.safetensors"))
}

/// The manifest's text, or `None` if no save to this folder has finished.
pub(crate) fn read_manifest(folder: &Path) -> Result<Option<Vec<u8>>> {
    let path = folder.join(MANIFEST);
    let read = |(file, size): (File, u64)| {
        check_length(size)?;
        let mut text = Vec::new();
        file.take(size).read_to_end(&mut text).map(|_| text)
    };
    match open(&path).and_then(read) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            Err("it is a file; give the folder that was saved to".into())
        }
        read => read.map(Some).map_err(cannot("read", &path)),
    }
}

fn check_length(manifest: u64) -> io::Result<()> {
    if manifest > LONGEST_MANIFEST {
        return Err(io::Error::other(format!(
            "its {manifest} bytes are over the limit of {LONGEST_MANIFEST}"
        )));
    }
    Ok(())
}

/// A checkpoint that is being written beside the last. Dropping it uncommitted removes it.
pub(crate) struct Draft {
    folder: PathBuf,
    pub id: u64,
    is_committed: bool,
    /// The folder, locked against other savers, who would take this draft for a leftover.
    handle: File,
}

impl Draft {
    pub fn begin(folder: &Path) -> Result<Self> {
        create_durably(folder)?;
        let handle = File::open(folder).map_err(cannot("open", folder))?;
        // Some cluster file systems have no locks, and saving must work there too.
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            return Err("another job is saving there".into());
        }
        let last = read_manifest(folder)?
            .map(|text| Manifest::decode(&text))
            .transpose();
        let last = last.map_err(|problem| {
            format!("what is there would be lost, and {problem}; move the whole folder away")
        })?;
        // The rename of an earlier save must be on disk before what it replaced is removed.
        handle.sync_all().map_err(cannot("sync", folder))?;
        sweep(folder, last.map(|manifest| manifest.id));

        let id =
            RandomState::new().hash_one(std::time::SystemTime::now()) % 10u64.pow(ID_DIGITS as u32);
        let shards = shards_folder(folder, id);
        fs::create_dir(&shards).map_err(cannot("create", &shards))?;
        Ok(Self {
            folder: folder.into(),
            id,
            is_committed: false,
            handle,
        })
    }

    /// Every shard has been written and synced.
    pub fn commit(mut self, manifest: &Manifest) -> Result<()> {
        let shards = shards_folder(&self.folder, self.id);
        for rank in 0..manifest.shards.len() {
            let path = shard_path(&self.folder, self.id, rank);
            File::open(&path).map_err(cannot("find", &path)).map_err(|problem| {
                format!("{problem}; every rank must give the same folder, on a file system that they share")
            })?;
        }
        let (draft, last) = (shards.join(MANIFEST), self.folder.join(MANIFEST));
        let write = |mut file: File| {
            let text = manifest.encode();
            check_length(text.len() as u64)?;
            file.write_all(&text).and_then(|()| file.sync_all())
        };
        File::create_new(&draft)
            .and_then(write)
            .map_err(cannot("write", &draft))?;
        sync(&shards)?;
        sync(&self.folder)?;
        fs::rename(&draft, &last).map_err(cannot("replace", &last))?;
        self.is_committed = true;
        self.handle
            .sync_all()
            .map_err(cannot("sync", &self.folder))?;
        sweep(&self.folder, Some(self.id));
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            remove(&shards_folder(&self.folder, self.id));
        }
    }
}

/// Creates the folder and those above it, so that each survives a power cut.
fn create_durably(folder: &Path) -> Result<()> {
    let missing = folder
        .ancestors()
        .take_while(|path| !path.as_os_str().is_empty() && !path.exists());
    let missing = Vec::from_iter(missing);
    fs::create_dir_all(folder).map_err(cannot("create", folder))?;
    missing
        .into_iter()
        .try_for_each(|path| sync(&path.join("..")))
}

fn sync(folder: &Path) -> Result<()> {
    File::open(folder)
        .and_then(|folder| folder.sync_all())
        .map_err(cannot("sync", folder))
}

/// Removes the shards of every save but one.
fn sweep(folder: &Path, kept: Option<u64>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let id = name
            .to_str()
            .and_then(|name| name.strip_prefix(SHARDS_PREFIX)?.parse().ok());
        if id.is_some_and(|id| Some(id) != kept && entry.path() == shards_folder(folder, id)) {
            remove(&entry.path());
        }
    }
}

/// The next save tries again, so a failure only costs room.
fn remove(shards: &Path) {
    if let Err(error) = fs::remove_dir_all(shards) {
        tracing::warn!(?shards, %error, "could not remove shards that are no longer needed");
    }
}
