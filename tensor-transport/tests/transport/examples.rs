//! The examples, which check their own results.
#![allow(dead_code, reason = "each `main` only chooses the settings")]

#[path = "../../examples/kv_cache.rs"]
mod kv_cache;
#[path = "../../examples/weights_to_workers.rs"]
mod weights_to_workers;

use tensor_transport::Link;

use crate::support::builder;

on_every_link!(simulated too: pages_land_in_their_slots, workers_get_whole_versions);

fn pages_land_in_their_slots(link: Link) {
    kv_cache::run(builder(link)).unwrap();
}

fn workers_get_whole_versions(link: Link) {
    weights_to_workers::run(builder(link)).unwrap();
}
