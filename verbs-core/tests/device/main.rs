//! Tests on the device that has the address in `TENSORVERBS_TEST_HOST`.

mod rdma_buffered;
mod rdma_fast_path;
mod rdma_lifetime;
mod rdma_queries;
mod support;
