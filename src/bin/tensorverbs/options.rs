//! Options that several commands take.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tensorverbs::LinkChoice;

pub fn links() -> impl TypedValueParser<Value = LinkChoice> {
    PossibleValuesParser::new(["auto", "rdma", "shm", "tcp"]).try_map(|text| text.parse())
}
