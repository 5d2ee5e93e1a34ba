//! The engine's messages, between any calls of its user.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tensor_transport::fuzz::messages(input));
