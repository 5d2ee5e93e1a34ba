//! How a run ends, and the count of what it did.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;

use crate::os;

static COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// Shows that the runs reach what they are meant to.
pub fn count(name: impl Into<String>) {
    *COUNTS.lock().unwrap().entry(name.into()).or_default() += 1;
}

pub fn fail(problem: impl Display) -> ! {
    eprintln!("{} {problem}", os::whereabouts());
    os::exit(1)
}

pub fn pass() -> ! {
    let (digest, points) = os::history();
    println!("schedule {digest:016x}\n{points} points\n1 seeds passed");
    for (name, count) in &*COUNTS.lock().unwrap() {
        println!("{count} {name}");
    }
    os::exit(0)
}
