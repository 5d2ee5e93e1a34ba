//! The weights and the gradients, by name.

use std::fmt;

use super::layout::Layout;
use crate::{Error, Result};

/// The current weights. They are the same on every rank, so only a step can change them.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub(super) layout: &'a Layout,
    pub(super) values: &'a [f32],
}

impl<'a> Weights<'a> {
    /// One parameter's weights.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn get(&self, name: &str) -> Result<&'a [f32]> {
        Ok(&self.values[self.layout.range(name)?])
    }

    /// All the parameters in their order, each padded to a multiple of 16 elements.
    pub fn as_slice(&self) -> &'a [f32] {
        self.values
    }
}

/// This rank's gradients. They start at zero, and a step leaves them as they are.
pub struct Gradients<'a> {
    pub(super) layout: &'a Layout,
    pub(super) values: &'a mut [f32],
}

impl Gradients<'_> {
    /// One parameter's gradients.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn get_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        Ok(&mut self.values[self.layout.range(name)?])
    }

    /// Several parameters' gradients at once.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`] or [`Error::BorrowedTwice`].
    pub fn get_disjoint_mut<const N: usize>(
        &mut self,
        names: [&str; N],
    ) -> Result<[&mut [f32]; N]> {
        let mut ranges = [const { 0..0 }; N];
        for (index, name) in names.into_iter().enumerate() {
            if names[..index].contains(&name) {
                return Err(Error::BorrowedTwice { name: name.into() });
            }
            ranges[index] = self.layout.range(name)?;
        }
        let parts = self.values.get_disjoint_mut(ranges);
        Ok(parts.expect("different parameters do not overlap"))
    }

    /// Sets every gradient to zero.
    pub fn zero(&mut self) {
        self.values.fill(0.0);
    }
}

impl fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Weights").field(self.layout).finish()
    }
}

impl fmt::Debug for Gradients<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gradients").field(self.layout).finish()
    }
}
