//! A safetensors file that appears whole, or not at all.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

use crate::disk::{BLOCK, Writeback};
use crate::tensor_file::Header;
use crate::{Error, Result};

/// What transformers looks for in a file's metadata.
pub(crate) fn pytorch_metadata() -> BTreeMap<String, String> {
    BTreeMap::from([("format".into(), "pt".into())])
}

/// Writes a header, and then the bytes of its tensors in its order. Until the [commit](Self::commit),
/// whatever is at the path stays as it is.
#[derive(Debug)]
pub struct ModelWriter {
    path: PathBuf,
    file: BufWriter<Writeback<AtomicWriteFile>>,
    /// The bytes of tensors that are yet to come, once there is a header.
    left: Option<usize>,
}

impl ModelWriter {
    /// Prepares to write `path`. The new file has the mode of the old one, or else the umask's. A
    /// symbolic link is replaced, and the file that it leads to stays as it is.
    ///
    /// # Errors
    /// [`Error::Model`] if the folder cannot be written, or something other than a file is there.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self {
            path: path.into(),
            file: BufWriter::with_capacity(
                BLOCK,
                Writeback::new(open(path).map_err(refusal("write", path))?),
            ),
            left: None,
        })
    }

    /// Writes the header.
    ///
    /// # Errors
    /// [`Error::Model`] if there is one already, or the disk fails.
    pub fn start(&mut self, header: &Header) -> Result<()> {
        match self.left.replace(header.data_len()) {
            None => self.file.write_all(&header.to_bytes()),
            Some(_) => Err(io::Error::other("it has a header already")),
        }
        .map_err(refusal("write", &self.path))
    }

    /// Writes the next bytes of the tensors.
    ///
    /// # Errors
    /// [`Error::Model`] if the header has no room for them, or the disk fails.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        // After a failure, nothing can be committed.
        let left = self.left.take().and_then(|it| it.checked_sub(bytes.len()));
        match left {
            Some(_) => self.file.write_all(bytes),
            None => Err(io::Error::other("no header has room for these bytes")),
        }
        .map_err(refusal("write", &self.path))?;
        self.left = left;
        Ok(())
    }

    /// Syncs the file, and puts it in place.
    ///
    /// # Errors
    /// [`Error::Model`] if bytes are missing, or the disk fails.
    pub fn commit(self) -> Result<()> {
        match self.left {
            Some(0) => self.file.into_inner().map_err(io::Error::from),
            _ => Err(io::Error::other("it is not complete")),
        }
        .and_then(|it| it.file.commit())
        .map_err(refusal("write", &self.path))
    }
}

pub(super) fn refusal<E: ToString>(action: &'static str, path: &Path) -> impl Fn(E) -> Error {
    move |problem| Error::Model {
        action,
        path: path.into(),
        problem: problem.to_string(),
    }
}

fn open(path: &Path) -> io::Result<AtomicWriteFile> {
    let (old, mut options) = (path.metadata().ok(), AtomicWriteFile::options());
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::Error::other("that names a folder; name a file in it"));
    }
    // A link's own mode is 777.
    if path.is_symlink() {
        let mode = old.map_or(0o666, |old| old.permissions().mode() & 0o777);
        options.preserve_mode(false).mode(mode);
    }
    options.open(path)
}
