//! Authenticated connections with one interface over RDMA, shared memory and TCP.
