//! What the RDMA link asks of a device and of the allocator, counted on the double.

mod allocations;
mod bare;
mod heap;
mod messages;
mod strictness;
mod support;
mod transfers;
