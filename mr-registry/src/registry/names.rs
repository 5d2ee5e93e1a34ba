//! Variables registered by name.

use super::Registry;
use crate::util::lock;
use crate::{Error, Result, Span};

impl Registry {
    /// Gives a name to a [`&Buffer`](crate::Buffer), a [`Region`](crate::Region) or a [`Span`], and
    /// returns what the name now stands for. The name keeps the region alive.
    ///
    /// Naming the same address and length again changes nothing. Any other is an
    /// [`Error::NameTaken`].
    pub fn insert_named(&self, name: &str, span: impl Into<Span>) -> Result<Span> {
        let span = span.into();
        // A repeat must not cost a registration, and a registration must not hold up other names.
        let existing = lock(&self.0.names).get(name).cloned();
        let named = match existing {
            Some(existing) => existing,
            None => {
                self.register_in_own_domain(span.region())?;
                lock(&self.0.names)
                    .entry(name.to_owned())
                    .or_insert_with(|| span.clone())
                    .clone()
            }
        };
        if (named.as_ptr(), named.len()) != (span.as_ptr(), span.len()) {
            return Err(Error::NameTaken {
                name: name.to_owned(),
                address: span.as_ptr().addr(),
                len: span.len(),
                existing_address: named.as_ptr().addr(),
                existing_len: named.len(),
            });
        }
        Ok(named)
    }

    /// Points a name at other memory in one step, and returns what it stood for, if anything.
    /// After a failure the name is as it was.
    pub fn replace_named(&self, name: &str, span: impl Into<Span>) -> Result<Option<Span>> {
        let span = span.into();
        self.register_in_own_domain(span.region())?;
        Ok(lock(&self.0.names).insert(name.to_owned(), span))
    }

    /// Removes a name, and returns what it stood for.
    pub fn remove_named(&self, name: &str) -> Option<Span> {
        lock(&self.0.names).remove(name)
    }

    /// What a name stands for.
    pub fn find_named(&self, name: &str) -> Result<Span> {
        let span = lock(&self.0.names).get(name).cloned();
        span.ok_or_else(|| Error::UnknownName {
            name: name.to_owned(),
        })
    }

    /// What a name stands for, which must be exactly `len` bytes.
    pub fn find_named_sized(&self, name: &str, len: usize) -> Result<Span> {
        let span = self.find_named(name)?;
        if span.len() != len {
            return Err(Error::WrongSize {
                name: name.to_owned(),
                expected: len,
                actual: span.len(),
            });
        }
        Ok(span)
    }
}
