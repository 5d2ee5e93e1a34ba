//! What a send and a receive meet under.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

use crate::{ErrorKind, limits};

/// A name, with or without a step: `"loss"` or `(7, "loss")`.
///
/// Sends and receives with one peer and one key meet in the order they were made.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub(crate) step: Option<u64>,
    #[serde(serialize_with = "write_name", deserialize_with = "read_name")]
    name: Name,
}

/// It holds UTF-8.
type Name = SmallVec<[u8; 48]>;

fn write_name<S: Serializer>(name: &Name, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(std::str::from_utf8(name).unwrap_or_default())
}

fn read_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
    deserializer.deserialize_str(NameVisitor)
}

/// Checks a name where it lies, before it is copied.
struct NameVisitor;

impl de::Visitor<'_> for NameVisitor {
    type Value = Name;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Name, E> {
        limits::check_name(name.as_bytes()).map_err(E::custom)?;
        Ok(Name::from_slice(name.as_bytes()))
    }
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
        limits::check_name(&self.name)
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
