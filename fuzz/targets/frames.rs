//! Set-up messages, and frames on a socket and on shared memory.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cm_endpoint::fuzz::frames(input));
