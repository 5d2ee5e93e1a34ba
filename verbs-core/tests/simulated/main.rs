//! What the simulated NIC does that Soft-RoCE does not. `tests/device` has what they agree on.

mod disorder;
mod faults;
mod limits;
mod support;
