//! The C types of libibverbs and librdmacm, and one table of functions for each library.
//!
//! Every call goes through these tables or, for posting, polling and arming, through the
//! `ibv_context_ops` of a context that a table opened. The tables are filled by `dlopen`, or by the
//! linker under the `rdma-sys` feature, or by the simulated NIC once that is installed.

mod functions;
#[cfg(all(test, feature = "rdma-sys"))]
mod layout_tests;
#[cfg(not(feature = "rdma-sys"))]
mod loaded;

#[cfg(all(
    target_os = "linux",
    target_pointer_width = "64",
    any(
        target_arch = "x86_64",
        // musl's pthread types, which the verbs structs embed, differ from glibc's here.
        all(target_arch = "aarch64", target_endian = "little", target_env = "gnu")
    )
))]
#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, dead_code)]
#[allow(
    missing_debug_implementations,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
#[cfg_attr(target_arch = "x86_64", path = "generated/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "generated/aarch64.rs")]
mod generated;

#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    any(
        target_arch = "x86_64",
        all(target_arch = "aarch64", target_endian = "little", target_env = "gnu")
    )
)))]
compile_error!(
    "verbs-core has bindings only for Linux on x86-64 and aarch64 (glibc); \
     add this target to `cargo xtask bindings`"
);

pub use functions::{CmFunctions, VerbsFunctions, cm, verbs};
pub use generated::*;
