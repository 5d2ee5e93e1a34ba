//! Registered memory for RDMA: a pool, and lookup by address.
