//! Checkpoints, the lists of publications, and a join's greetings and rosters.
#![no_main]

use gradient_sync::fuzz::Checkpoints;

thread_local! {
    /// Unlike a static, it is dropped at the end, and so removes its folder.
    static CHECKPOINTS: Checkpoints = Checkpoints::save();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [0..64, rest @ ..] => tensor_transport::fuzz::publication(rest),
    [64..128, rest @ ..] => gradient_sync::fuzz::roster(rest),
    [_, rest @ ..] => CHECKPOINTS.with(|it| it.load_altered(rest)),
    [] => {}
});
