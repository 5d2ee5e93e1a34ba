//! Reads what Rust's test harness prints.
//!
//! cargo-nextest would not replace this. It runs no doctests, so their results would still be read
//! here, and it would have to be installed in each emulated host, where test binaries now run alone.

/// The names in the output of `--list --format terse`.
pub fn listed(output: &str) -> impl Iterator<Item = &str> {
    output
        .lines()
        .filter_map(|line| line.strip_suffix(": test"))
}

/// How many tests passed, by the output of `cargo test` or of one test binary.
///
/// Tests start their own binary again, and those children print results too. So only the last
/// result of each binary counts. Doctests have one result for each group that rustdoc compiled.
pub fn passed(lines: &[String]) -> usize {
    let is_heading = |line: &str| line.starts_with("     Running ") || is_doctests(line);
    let of_binary = |section: &[String]| {
        let mut results = section.iter().filter_map(|line| passed_in(line));
        if is_doctests(&section[0]) {
            results.sum()
        } else {
            results.next_back().unwrap_or(0)
        }
    };
    let sections = lines.chunk_by(|_, next| !is_heading(next));
    sections.map(of_binary).sum()
}

fn is_doctests(line: &str) -> bool {
    line.starts_with("   Doc-tests ")
}

fn passed_in(line: &str) -> Option<usize> {
    let (before, _) = line.strip_prefix("test result: ")?.split_once(" passed;")?;
    before.rsplit(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::{listed, passed};

    #[test]
    fn results_of_child_processes_are_not_counted() {
        let output = [
            "     Running unittests src/lib.rs (target/debug/deps/a-1)",
            "test result: ok. 1 passed; 0 failed; 0 ignored",
            "test result: FAILED. 20 passed; 2 failed; 0 ignored",
            "     Running tests/crashes.rs (target/debug/deps/b-2)",
            "   Doc-tests a",
            "test result: ok. 300 passed; 0 failed; 0 ignored",
            "test result: ok. 4000 passed; 0 failed; 0 ignored",
        ];
        assert_eq!(passed(&output.map(String::from)), 4320);
        assert_eq!(passed(&[]), 0);
    }

    #[test]
    fn only_tests_are_listed() {
        let names = listed("rdma::read: test\nrdma::speed: benchmark\n\n1 test, 1 benchmark\n");
        assert_eq!(Vec::from_iter(names), ["rdma::read"]);
    }
}
