//! The example, which checks its result.

#[allow(dead_code, reason = "its `main` only prints the error")]
#[path = "../../examples/average.rs"]
mod average;

#[test]
#[ignore = "needs a CUDA driver"]
fn the_average_is_right() {
    average::run().unwrap();
}
