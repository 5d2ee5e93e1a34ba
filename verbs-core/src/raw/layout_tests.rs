//! Compares the checked-in bindings with those of `rdma-sys`.
