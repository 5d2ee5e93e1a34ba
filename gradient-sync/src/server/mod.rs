//! The sharded parameter server.

mod api;
mod backup;
mod backward;
mod batch;
mod buckets;
mod builder;
mod core;
mod elastic;
mod halves;
mod hand_out;
mod headroom;
mod layout;
mod loading;
#[cfg(feature = "cuda")]
mod mapped;
mod matching;
mod membership;
mod memory;
#[cfg(feature = "cuda")]
mod on_device;
mod on_disk;
mod overlap;
mod ring;
mod rule;
mod saving;
mod settings;
mod snapshot;
mod spec;
mod steering;
mod step;
mod sums;
mod tally;
mod untrained;
mod update;
mod views;
mod weight;

pub use self::api::ParameterServer;
pub use self::builder::ServerBuilder;
pub use self::halves::{OwnPart, RawPart};
pub use self::matching::Unmatched;
pub use self::steering::{RawShard, RawState};
pub use self::step::StepReport;
pub use self::untrained::Untrained;
pub use self::views::{Gradients, Weights};
pub use self::weight::Weight;
