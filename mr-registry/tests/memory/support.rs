//! What several test modules need.

use std::process::Command;
use std::{env, thread};

use mr_registry::{Buffer, Pool, PoolBuilder, Registry};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Settings for a pool that shares no registry with other tests.
pub fn lone_pool() -> PoolBuilder {
    Pool::builder().registry(Registry::new())
}

/// Bytes that vary by position and by seed.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed * 7) % 251) as u8).collect()
}

pub fn fill(buffer: &mut Buffer, seed: usize) {
    let bytes = pattern(seed, buffer.len());
    buffer.as_mut_slice().unwrap().copy_from_slice(&bytes);
}

pub fn holds(buffer: &Buffer, seed: usize) -> bool {
    buffer.as_slice().unwrap() == pattern(seed, buffer.len())
}

/// Runs `body` as the only test of a new process, for tests that change or count process-wide state.
pub fn in_own_process(body: impl FnOnce()) {
    const MARK: &str = "MR_REGISTRY_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args([
            thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
        ])
        .env(MARK, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        report.contains("ok. 1 passed"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Runs `check` in a forked child, and returns its verdict.
pub fn holds_after_fork(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `check`, and leaves without unwinding into the test harness.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            // Ends a child that deadlocks.
            libc::alarm(120);
            let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit(if verdict.unwrap_or(false) { 0 } else { 1 });
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status == 0
    }
}

/// The kernel's count of what this process has registered.
pub fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:"))
        .unwrap();
    pinned
        .trim_end_matches("kB")
        .trim()
        .parse::<usize>()
        .unwrap()
        * KIB
}
