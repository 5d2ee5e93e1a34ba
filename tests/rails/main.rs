//! Jobs on two hosts. `cargo xtask test rails` runs each test on both at once.

mod bad_networks;
#[cfg(feature = "cli")]
mod names;

#[path = "../suite/support/traffic.rs"]
mod traffic;
