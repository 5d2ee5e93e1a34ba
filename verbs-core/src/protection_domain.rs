//! The scope within which queue pairs may use memory regions.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::created;
use crate::fork::Creator;
use crate::{Context, Error, Result, raw};

/// A protection domain: a queue pair can use only the memory registered in its own.
///
/// Clones share the domain, and compare equal only to each other.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Domain>);

struct Domain {
    raw: NonNull<raw::ibv_pd>,
    context: Context,
    creator: Creator,
}

// SAFETY: libibverbs allows calls on one domain from any threads at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every region and queue pair holds the domain, so none is left.
        let destroy = || unsafe { (self.context.functions().ibv_dealloc_pd)(self.raw.as_ptr()) };
        self.creator.destroy("ibv_dealloc_pd", destroy);
    }
}

impl Context {
    /// Makes a protection domain.
    ///
    /// # Errors
    /// [`Error::Call`] if the device has no more.
    pub fn create_protection_domain(&self) -> Result<ProtectionDomain> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (self.functions().ibv_alloc_pd)(self.as_raw()) })
            .map_err(|cause| Error::call("ibv_alloc_pd", cause))?;
        Ok(ProtectionDomain(Arc::new(Domain {
            raw,
            context: self.clone(),
            creator: Creator::current(),
        })))
    }
}

impl ProtectionDomain {
    /// The context that the domain belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The C object, which lives as long as any clone or child of this domain.
    pub fn as_raw(&self) -> *mut raw::ibv_pd {
        self.0.raw.as_ptr()
    }
}

impl PartialEq for ProtectionDomain {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl Hash for ProtectionDomain {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.context().device().name();
        f.debug_tuple("ProtectionDomain").field(&name).finish()
    }
}
