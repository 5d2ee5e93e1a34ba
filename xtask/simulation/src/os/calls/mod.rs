//! The C library's functions that this program replaces. Each has the contract of the original, and
//! passes on the calls of threads that are not simulated.

mod descriptors;
mod memory;
mod sockets;
mod threads;
mod waiting;
