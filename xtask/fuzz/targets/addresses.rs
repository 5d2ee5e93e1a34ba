//! Descriptors, peers, keys and layouts; queue-pair addresses, settings and launchers' variables.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tensor_transport::fuzz::descriptors(input);
    cm_endpoint::fuzz::text(input);
    gradient_sync::fuzz::variables(input);
});
