//! What checkpoints and model files both do with files.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use tensor_transport::{DType, Layout};

/// The error is a description, which ranks pass on to each other.
pub(crate) type Result<T> = std::result::Result<T, String>;

/// Called between the pieces of long work, so that the ranks that wait for it do not time out.
pub(crate) type Progress<'a> = &'a dyn Fn();

/// Takes a tensor in blocks, each with the index of its first element.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<()>;

/// The most of a tensor that is in memory at once.
pub(crate) const BLOCK: usize = 1 << 20;

/// Says what could not be done to which file.
pub(crate) fn cannot<E: Display>(action: &str, path: &Path) -> impl Fn(E) -> String {
    move |cause| format!("cannot {action} {path:?}: {cause}")
}

/// The layout of a tensor that a file or a user has described.
pub(crate) fn layout_of(name: &str, dtype: DType, shape: &[usize]) -> Result<Layout> {
    Layout::new(dtype, shape).map_err(|error| format!("the shape of {name:?} is refused: {error}"))
}

/// Fails if `path` is absent only because it, or a folder above it, is a link that leads nowhere.
pub(crate) fn refuse_dangling(path: &Path) -> io::Result<()> {
    // With a slash at its end, a link would be followed.
    let path = path.components().as_path();
    for step in path.ancestors() {
        if let (Ok(target), Ok(false)) = (step.read_link(), step.try_exists()) {
            let subject = match step == path {
                true => "it".into(),
                false => format!("{step:?}"),
            };
            return Err(io::Error::other(format!(
                "{subject} is a link to {target:?}, which is missing"
            )));
        }
    }
    Ok(())
}

/// Opens a file that is really there, and gives its size: no broken link, no stand-in of Git LFS,
/// and no pipe or device, which might never end.
pub(crate) fn open(path: &Path) -> io::Result<(File, u64)> {
    let facts = path.metadata();
    if !(facts.or_else(|error| refuse_dangling(path).and(Err(error)))?).is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (file, mut start) = (File::open(path)?, [0; 8]);
    if file.read_exact_at(&mut start, 0).is_ok() && start == *b"version " {
        return Err(io::Error::other(
            "it is a Git LFS pointer; get the model itself with `git lfs pull`",
        ));
    }
    let size = file.metadata()?.len();
    Ok((file, size))
}

/// All of a regular file of at most `limit` bytes.
pub(crate) fn read_whole(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, size) = open(path)?;
    check_size(size, limit)?;
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

pub(crate) fn check_size(size: u64, limit: u64) -> io::Result<()> {
    match size <= limit {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "its {size} bytes are over the limit of {limit}"
        ))),
    }
}

/// A new file whose bytes set off for the disk while more are written, which shortens its sync.
#[derive(Debug)]
pub(crate) struct Writeback<W> {
    pub file: W,
    /// Bytes that have been written since the last start.
    waiting: usize,
}

impl<W> Writeback<W> {
    const AT_ONCE: usize = 4 << 20;

    pub fn new(file: W) -> Self {
        Self { file, waiting: 0 }
    }
}

impl<W: Write + AsRawFd> Write for Writeback<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.waiting >= Self::AT_ONCE {
            self.waiting = 0;
            // SAFETY: it touches no memory. It waits for nothing, so a failure is left to the sync.
            unsafe {
                libc::sync_file_range(self.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
            };
        }
        self.file.write(bytes).inspect(|len| self.waiting += len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
