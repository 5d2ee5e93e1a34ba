//! The link on the simulated NIC, with the tight limits and the faults that Soft-RoCE lacks.

mod devices;
mod failover;
mod traffic;
mod world;
