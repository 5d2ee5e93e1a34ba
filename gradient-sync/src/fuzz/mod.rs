//! Entry points for the fuzzers in `xtask/fuzz`. Each panics if its input has found a fault.

mod checkpoints;
mod messages;
pub(crate) mod ranks;

pub use self::checkpoints::Checkpoints;
pub use self::messages::messages;
pub(crate) use self::ranks::{is_forged, send_forged};
pub use crate::join::fuzz::{roster, store_replies, variables};

pub(crate) fn assert_printable(text: impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "{text:?}");
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    fn seeded() -> ProptestConfig {
        ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        }
    }

    #[test]
    fn no_checkpoint_does_harm() {
        let checkpoints = super::Checkpoints::save();
        let load = |input: Vec<u8>| {
            checkpoints.load_altered(&input);
            Ok(())
        };
        (TestRunner::new(seeded()).run(&vec(any::<u8>(), 0..24), load)).unwrap();
    }

    proptest! {
        // Each runs a whole group.
        #![proptest_config(ProptestConfig { cases: 300, ..seeded() })]

        #[test]
        fn no_messages_do_harm(input in vec(any::<u8>(), 3..12)) {
            super::messages(&input);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Most tags and lengths are small, and random bytes would seldom get past the first.
        #[test]
        fn no_roster_does_harm(input in vec(prop_oneof![4 => 0..3u8, 1 => any::<u8>()], 0..120)) {
            super::roster(&input);
        }

        #[test]
        fn no_store_does_harm(input in vec(prop_oneof![4 => Just(0), 1 => any::<u8>()], 0..40)) {
            super::store_replies(&input);
        }

        #[test]
        fn no_variables_do_harm(text in "([0-2]?\n|[0-9]{1,21}\n|[a-c0-9:\\[\\],.\x1b-]{1,12}\n){0,24}") {
            super::variables(text.as_bytes());
        }
    }
}
