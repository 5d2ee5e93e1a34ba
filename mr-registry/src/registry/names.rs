//! Variables registered by name.

use super::Registry;
use crate::util::lock;
use crate::{Error, Result, Subregion};

impl Registry {
    /// Gives a name to a [`&Buffer`](crate::Buffer), a [`Region`](crate::Region) or a [`Subregion`], and
    /// returns what the name now stands for. The name keeps the region alive.
    ///
    /// Naming the same address and length again changes nothing.
    ///
    /// # Errors
    /// [`Error::NameTaken`] if the name stands for other memory, and [`Error::Register`] if the
    /// registry's [own domain](Self::with_domain) refuses the region.
    pub fn insert_named(&self, name: &str, subregion: impl Into<Subregion>) -> Result<Subregion> {
        let subregion = subregion.into();
        // A repeat must not cost a registration, and a registration must not hold up other names.
        let existing = lock(&self.0.names).get(name).cloned();
        let named = match existing {
            Some(existing) => existing,
            None => {
                self.register_in_own_domain(subregion.region())?;
                lock(&self.0.names)
                    .entry(name.to_owned())
                    .or_insert_with(|| subregion.clone())
                    .clone()
            }
        };
        if (named.as_ptr(), named.len()) != (subregion.as_ptr(), subregion.len()) {
            return Err(Error::NameTaken {
                name: name.to_owned(),
                address: subregion.as_ptr().addr(),
                len: subregion.len(),
                existing_address: named.as_ptr().addr(),
                existing_len: named.len(),
            });
        }
        Ok(named)
    }

    /// Points a name at other memory in one step, and returns what it stood for, if anything.
    ///
    /// # Errors
    /// [`Error::Register`] if the registry's [own domain](Self::with_domain) refuses the region.
    /// The name is then as it was.
    pub fn replace_named(
        &self,
        name: &str,
        subregion: impl Into<Subregion>,
    ) -> Result<Option<Subregion>> {
        let subregion = subregion.into();
        self.register_in_own_domain(subregion.region())?;
        Ok(lock(&self.0.names).insert(name.to_owned(), subregion))
    }

    /// Removes a name, and returns what it stood for.
    pub fn remove_named(&self, name: &str) -> Option<Subregion> {
        lock(&self.0.names).remove(name)
    }

    /// What a name stands for.
    ///
    /// # Errors
    /// [`Error::UnknownName`] if it stands for nothing.
    pub fn find_named(&self, name: &str) -> Result<Subregion> {
        let subregion = lock(&self.0.names).get(name).cloned();
        subregion.ok_or_else(|| Error::UnknownName {
            name: name.to_owned(),
        })
    }

    /// What a name stands for, which must be exactly `len` bytes.
    ///
    /// # Errors
    /// [`Error::UnknownName`] if it stands for nothing, and [`Error::WrongSize`] if the length
    /// differs.
    pub fn find_named_sized(&self, name: &str, len: usize) -> Result<Subregion> {
        let subregion = self.find_named(name)?;
        if subregion.len() != len {
            return Err(Error::WrongSize {
                name: name.to_owned(),
                expected: len,
                actual: subregion.len(),
            });
        }
        Ok(subregion)
    }
}
