//! Thin safe wrappers over libibverbs, loaded at run time.
