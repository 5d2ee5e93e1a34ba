//! The transport as a user sees it. Most bodies run on every link.

#[macro_use]
mod support;

mod awaiting;
mod batches;
mod callbacks;
mod channels;
mod claims;
mod connections;
mod endings;
mod exports;
mod inherited;
mod keyed;
mod observing;
mod paired;
mod processes;
mod publishing;
mod tensors;
