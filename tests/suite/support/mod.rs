//! What the tests share.

mod job;
mod memory;
pub mod model;
pub mod packets;

use std::fmt::Display;

pub use self::job::{Job, reserve_port};
pub use self::memory::Memory;

/// Makes three tests of each function that takes a link.
macro_rules! on_every_link {
    ($($test:ident),+ $(,)?) => {
        mod shm {$(
            #[test]
            fn $test() {
                super::$test(tensorverbs::Link::Shm);
            }
        )+}

        mod tcp {$(
            #[test]
            fn $test() {
                super::$test(tensorverbs::Link::Tcp);
            }
        )+}

        mod rdma {$(
            #[test]
            #[ignore = "needs an RDMA device"]
            fn $test() {
                crate::support::packets::require(|| super::$test(tensorverbs::Link::Rdma));
            }
        )+}
    };
}

#[track_caller]
pub fn assert_mentions(message: impl Display, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// Like `assert_eq`, but prints only the first difference.
#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32], case: impl Display) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_same = actual.to_bits() == expected.to_bits();
        assert!(
            is_same,
            "{case}: element {index} is {actual:e}, not {expected:e}"
        );
    }
}
