//! Tests on the device that has the address in `TENSORVERBS_TEST_HOST`. Most bodies also run on the
//! simulated NIC, which keeps that from drifting.

#[macro_use]
mod support;

mod buffered;
mod contract;
mod example;
mod fast_path;
mod lifetime;
mod queries;
mod simulation;
