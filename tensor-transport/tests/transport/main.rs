//! The transport as a user sees it. Most bodies run on every link.

#[macro_use]
mod support;

mod any_source;
#[cfg(feature = "ndarray")]
mod arrays;
mod awaiting;
mod batches;
mod callbacks;
mod claims;
mod communicators;
mod connections;
mod endings;
mod examples;
mod exports;
mod grants;
mod inherited;
mod keyed;
mod observing;
mod paired;
mod processes;
mod progress;
mod publishing;
mod tensors;
mod weights;
