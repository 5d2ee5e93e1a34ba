//! The `candle_digits` example.

#[path = "../../examples/candle_digits/main.rs"]
mod candle_digits;

use std::process::Command;
use std::{env, thread};

/// Three ranks get unequal parts of each batch.
#[test]
fn it_matches_candles_one_process_result_under_launch() {
    const IS_RANK: &str = "CANDLE_TEST_IS_RANK";
    if env::var_os(IS_RANK).is_some() {
        return candle_digits::main().unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_tensorverbs"))
        .args(["launch", "--ranks=3", "--"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .envs([(IS_RANK, "1"), ("TENSORVERBS_KEY", "candle")])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    for line in ["all 3 ranks hold the same weights", "one-process run"] {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn it_changes_fewer_than_ten_lines() {
    let alone = include_str!("../../examples/candle_digits/alone.rs");
    let together = include_str!("../../examples/candle_digits/together.rs");
    assert!(!alone.contains("tensorverbs"));
    // Lines that keep their order are unchanged, and a line that replaces another is one change.
    let mut rest = Vec::from_iter(alone.lines());
    let (mut changed, mut added) = (0, 0);
    for line in together.lines() {
        match rest.iter().position(|&it| it == line) {
            Some(removed) => {
                rest.drain(..=removed);
                changed += removed.max(std::mem::take(&mut added));
            }
            None => added += 1,
        }
    }
    changed += added.max(rest.len());
    assert!((1..10).contains(&changed), "{changed} lines differ");
}
