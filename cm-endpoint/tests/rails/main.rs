//! Two hosts with two RDMA networks, which the tests cut and mend. Each test runs on both at once.
//!
//! Run them with `cargo xtask test rails`. Anywhere else they fail before they touch a network.

#[path = "../connections/support/mod.rs"]
#[allow(unused, reason = "each test binary uses a part")]
mod support;

mod failover;
mod host;
mod network;
mod setup;
mod traffic;
