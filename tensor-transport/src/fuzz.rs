//! Entry points for the fuzzers in `xtask/fuzz`. Each panics if its input has found a fault.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::engine::fuzz::messages;
use crate::node::parse_ports;
use crate::one_sided::Manifest;
use crate::{Descriptor, Key, Layout, Peer, limits};

/// Reads the input as each thing that users pass around, and as a setting.
pub fn descriptors(input: &[u8]) {
    match Descriptor::from_bytes(input) {
        Ok(descriptor) => {
            let bytes = descriptor.to_bytes();
            assert!(bytes.len() <= 48);
            assert_eq!(Descriptor::from_bytes(&bytes).unwrap(), descriptor);
        }
        Err(error) => assert_printable(error),
    }
    decode::<Peer>(input).inspect(|peer| assert_printable(peer));
    if let Some(key) = decode::<Key>(input) {
        assert!(key.check().is_ok());
        assert!(key.step().is_some() || key == Key::from(key.name()));
        assert_printable(key);
    }
    decode::<Layout>(input).inspect(assert_within_limits);
    let ports = parse_ports(&String::from_utf8_lossy(input));
    assert!(ports.is_none_or(|ports| !ports.is_empty()));
}

/// Reads the input as the list of a publication's tensors.
pub fn publication(input: &[u8]) {
    let Some((manifest, index)) = Manifest::decode(input) else {
        return;
    };
    for (place, listed) in manifest.tensors.iter().enumerate() {
        assert_eq!(index[&listed.name], place);
        assert_within_limits(&listed.layout);
    }
}

/// What is taken from the input comes back the same from its own encoding.
fn decode<T: Serialize + DeserializeOwned + PartialEq + Debug>(input: &[u8]) -> Option<T> {
    let value = postcard::from_bytes(input).ok()?;
    let again: T = postcard::from_bytes(&postcard::to_stdvec(&value).unwrap()).unwrap();
    assert_eq!(again, value);
    Some(value)
}

fn assert_within_limits(layout: &Layout) {
    assert!(layout.shape().len() <= limits::DIMENSIONS);
    assert!(layout.byte_len() <= limits::TENSOR_BYTES);
}

pub(crate) fn assert_printable(text: impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "{text:?}");
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_messages_do_harm(input in vec(any::<u8>(), 0..600)) {
            super::messages(&input);
        }

        /// Most tags and lengths are small, and random bytes would seldom get past the first.
        #[test]
        fn no_descriptor_or_list_does_harm(input in vec(prop_oneof![4 => 0..3u8, 1 => any::<u8>()], 0..60)) {
            super::descriptors(&input);
            super::publication(&input);
        }
    }
}
