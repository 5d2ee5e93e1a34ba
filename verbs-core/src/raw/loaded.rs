//! Finding a library and its functions at run time.

use std::error::Error;
use std::mem::ManuallyDrop;

use crate::Unavailable;

/// A library that stays loaded for good, so that its function pointers are `'static`.
pub(super) struct Library {
    name: &'static str,
    handle: ManuallyDrop<libloading::Library>,
}

impl Library {
    pub(super) fn open(name: &'static str) -> Result<Self, Unavailable> {
        // SAFETY: rdma-core's libraries have no initialisers with preconditions.
        let handle = unsafe { libloading::Library::new(name) }.map_err(|error| {
            Unavailable::LibraryMissing {
                library: name,
                reason: error.source().unwrap_or(&error).to_string(),
            }
        })?;
        Ok(Self {
            name,
            handle: ManuallyDrop::new(handle),
        })
    }

    /// # Safety
    /// `F` is a function pointer type that matches the C declaration of `symbol`.
    pub(super) unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<F, Unavailable> {
        // SAFETY: the caller's promise.
        match unsafe { self.handle.get::<F>(symbol) } {
            Ok(function) => Ok(*function),
            Err(_) => Err(Unavailable::LibraryTooOld {
                library: self.name,
                symbol,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_the_packages_to_install() {
        let error = Library::open("libverbs-core-absent.so.1").err().unwrap();
        let message = error.to_string();
        assert!(message.contains("libverbs-core-absent.so.1"), "{message}");
        assert!(message.contains("ibverbs-providers"), "{message}");
    }

    #[test]
    fn a_missing_symbol_is_named() {
        let library = Library::open("libc.so.6").unwrap();
        // SAFETY: the symbol does not exist, so no pointer of the wrong type is made.
        let error = unsafe { library.function::<extern "C" fn()>("ibv_absent") }.unwrap_err();
        assert!(error.to_string().contains("ibv_absent"), "{error}");
    }
}
