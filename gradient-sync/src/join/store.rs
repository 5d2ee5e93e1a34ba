//! Places where rank 0 can leave its address for the others.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::{fmt, fs};

/// Far more than a signed address takes. No more of a value is read.
pub(super) const LONGEST_VALUE: u64 = 1024;

/// A rendezvous store: a key-value store that every rank can reach, such as etcd, Redis or a
/// shared folder.
///
/// Only rank 0's address passes through it, signed with the key. So the store need not be private:
/// whoever can write to it can fail a join, but cannot enter it. Each job needs its own keys, and
/// makes one join at a time through them.
pub trait Store: Send + Sync {
    /// Stores `value`, in place of any earlier one. An empty value may be kept as none.
    ///
    /// # Errors
    /// Any error fails the join.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value under `key`, without waiting for one.
    ///
    /// # Errors
    /// It is asked again until the join's timeout, whose error then gives the last cause.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

impl fmt::Debug for dyn Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Store")
    }
}

/// One file in a folder that all hosts share. A join uses only one key, so the file stands for it.
pub(super) struct FileStore(pub PathBuf);

impl FileStore {
    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{:?}: {error}", self.0))
    }

    fn write(&self, value: &[u8]) -> io::Result<()> {
        if value.is_empty() {
            return fs::remove_file(&self.0);
        }
        self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A reader must never see a part of the address.
        let draft = self.0.with_extension("draft");
        fs::File::create(&draft)?.write_all(value)?;
        fs::rename(draft, &self.0)
    }
}

impl Store for FileStore {
    fn set(&self, _: &str, value: &[u8]) -> io::Result<()> {
        self.write(value).map_err(|error| self.explain(error))
    }

    fn get(&self, _: &str) -> io::Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        let read = |file: fs::File| file.take(LONGEST_VALUE).read_to_end(&mut value);
        (fs::File::open(&self.0).and_then(read)).map_err(|error| self.explain(error))?;
        Ok(Some(value))
    }
}
