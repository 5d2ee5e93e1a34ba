//! What a process holds, and how much of it may come and go without being a leak.

use std::fs;

use tensorverbs::Node;
use tensorverbs::mr_registry::Registry;

use crate::heap;

struct Measure {
    name: &'static str,
    /// What it may have grown by.
    slack: u64,
    of: fn(&[&Node]) -> u64,
}

const fn measure(name: &'static str, slack: u64, of: fn(&[&Node]) -> u64) -> Measure {
    Measure { name, slack, of }
}

const HEAP: &str = "heap KiB";
const PINNED: &str = "pinned KiB";
/// A node keeps the counters of its latest 4,096 connections that have ended, in less than 1 KiB each.
const REMEMBERED_ENDS: u64 = 2 * 4096;

const MEASURES: [Measure; 9] = [
    // Queues and tables keep the room of their fullest moment, which on TCP may be a frame of 1 MiB.
    measure(HEAP, 2048, |_| heap::held() as u64 / 1024),
    // The C library keeps some of what is freed.
    measure("private KiB", 32 << 10, |_| status("RssAnon:")),
    measure("shared KiB", 0, |_| shared_kibibytes()),
    measure(PINNED, 0, |_| status("VmPin:")),
    measure("regions", 0, |_| Registry::global().stats().regions as u64),
    // A group makes its two working buffers when a call first needs them.
    measure("buffers", 4, |nodes| {
        nodes
            .iter()
            .map(|it| it.pool().stats().buffers as u64)
            .sum()
    }),
    measure("descriptors", 0, |_| entries("/proc/self/fd")),
    measure("threads", 0, |_| entries("/proc/self/task")),
    // The C library's arenas, and the stacks that it keeps for new threads.
    measure("mappings", 8, |_| maps().lines().count() as u64),
];

fn status(name: &str) -> u64 {
    let table = fs::read_to_string("/proc/self/status").unwrap();
    let row = table.lines().find_map(|line| line.strip_prefix(name));
    row.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

fn entries(folder: &str) -> u64 {
    fs::read_dir(folder).unwrap().count() as u64
}

fn maps() -> String {
    fs::read_to_string("/proc/self/maps").unwrap()
}

/// Every memfd that is mapped, whether this process has touched its pages or not.
fn shared_kibibytes() -> u64 {
    let len = |line: &str| {
        let mut bounds = line.split(['-', ' ']);
        let [start, end] = [(); 2].map(|()| u64::from_str_radix(bounds.next().unwrap(), 16));
        (end.unwrap() - start.unwrap()) / 1024
    };
    maps()
        .lines()
        .filter(|it| it.contains("memfd:"))
        .map(len)
        .sum()
}

/// One number for each measure.
pub struct Sample(pub Vec<u64>);

impl Sample {
    pub fn take(nodes: &[&Node]) -> Self {
        Self(MEASURES.iter().map(|it| (it.of)(nodes)).collect())
    }

    pub fn has_pinned_memory(&self) -> bool {
        (MEASURES.iter().zip(&self.0)).any(|(it, &value)| it.name == PINNED && value > 0)
    }

    /// Describes each measure that has grown beyond its slack, over so many visitors.
    pub fn growth(&self, baseline: &Self, visitors: u64) -> Vec<String> {
        let describe = |(measure, (now, then)): (&Measure, (&u64, &u64))| {
            let remembered = u64::from(measure.name == HEAP) * visitors.min(REMEMBERED_ENDS);
            (*now > then + measure.slack + remembered)
                .then(|| format!("{} went from {then} to {now}", measure.name))
        };
        let values = self.0.iter().zip(&baseline.0);
        MEASURES.iter().zip(values).filter_map(describe).collect()
    }

    /// The end of a table's heading that has so many other columns, and the rule below it.
    pub fn heading(others: usize) -> String {
        let names = MEASURES.map(|it| format!(" {} |", it.name)).concat();
        format!("{names}\n|{}", "---|".repeat(others + MEASURES.len()))
    }

    /// The sums over the processes.
    pub fn row(samples: &[Self]) -> String {
        let sum = |at: usize| samples.iter().map(|it| it.0[at]).sum::<u64>();
        Vec::from_iter((0..MEASURES.len()).map(|at| format!(" {} |", sum(at)))).concat()
    }
}
