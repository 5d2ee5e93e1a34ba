//! What a send and a receive meet under.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{ErrorKind, limits};

/// A name, with or without a step: `"loss"` or `(7, "loss")`.
///
/// Sends and receives with one peer and one key meet in the order they were made.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub(crate) step: Option<u64>,
    name: SmallVec<[u8; 48]>,
}

impl Key {
    /// The name.
    pub fn name(&self) -> &str {
        std::str::from_utf8(&self.name).unwrap_or_default()
    }

    /// The step, if it has one.
    pub fn step(&self) -> Option<u64> {
        self.step
    }

    pub(crate) fn check(&self) -> Result<(), ErrorKind> {
        limits::check(
            "a name's length in bytes",
            self.name.len(),
            limits::NAME_BYTES,
        )
    }
}

impl From<&str> for Key {
    fn from(name: &str) -> Self {
        Self {
            step: None,
            name: SmallVec::from_slice(name.as_bytes()),
        }
    }
}

impl From<&String> for Key {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl<S: AsRef<str>> From<(u64, S)> for Key {
    fn from((step, name): (u64, S)) -> Self {
        Self {
            step: Some(step),
            ..name.as_ref().into()
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(f, "({step}, {:?})", self.name()),
            None => write!(f, "{:?}", self.name()),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
