//! The messages of collectives and training steps, and the replies of torchrun's store.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    gradient_sync::fuzz::messages(input);
    gradient_sync::fuzz::store_replies(input);
});
