//! What the RDMA link asks of a device and of the allocator, counted on the simulated NIC.

mod allocations;
mod bare;
mod heap;
mod messages;
mod strictness;
mod support;
mod transfers;
