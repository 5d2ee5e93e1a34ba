//! Set-up messages, and frames about host and device memory on each link.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cm_endpoint::fuzz::frames(input));
