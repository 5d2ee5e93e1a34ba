//! What rank 0 prints.

use std::collections::BTreeSet;
use std::io::{self, Write};

use bytesize::ByteSize;

use super::{Arguments, Operation, name};
use crate::Group;

pub struct Report<'a> {
    group: &'a Group,
    operation: Operation,
    arguments: &'a Arguments,
    has_heading: bool,
}

impl<'a> Report<'a> {
    pub fn new(group: &'a Group, operation: Operation, arguments: &'a Arguments) -> Self {
        Self {
            group,
            operation,
            arguments,
            has_heading: false,
        }
    }

    pub fn row(&mut self, link: &str, bytes: usize, seconds: f64) -> io::Result<()> {
        let (operation, memory) = (name(self.operation), name(self.arguments.memory));
        let microseconds = seconds * 1e6;
        let mut out = io::stdout().lock();
        if self.arguments.csv {
            return writeln!(
                out,
                "tensorverbs-{link}-{memory},{operation},{bytes},{microseconds:.3}"
            );
        }
        if !std::mem::replace(&mut self.has_heading, true) {
            let ranks = self.group.size();
            write!(
                out,
                "{operation}: ranks {ranks}, link {link}, memory {memory}, dtype {}",
                name(self.arguments.dtype)
            )?;
            writeln!(out, ", kernels {}", crate::gradient_sync::instruction_set())?;
            writeln!(out, "{:>12} {:>14} {:>10}", "size", "median µs", "GB/s")?;
        }
        let (size, rate) = (
            ByteSize(bytes as u64).to_string(),
            bytes as f64 / seconds / 1e9,
        );
        writeln!(out, "{size:>12} {microseconds:>14.2} {rate:>10.3}")
    }

    /// The links that rank 0 has used, such as `shm` or `rdma+shm`.
    pub fn links(&self) -> String {
        let is_measured = |rank| rank == 1 || self.operation != Operation::Transfer;
        let links = self.group.links().filter(|&(rank, _)| is_measured(rank));
        let names = BTreeSet::from_iter(links.map(|(_, link)| link.to_string()));
        match Vec::from_iter(names).join("+") {
            names if names.is_empty() => "none".into(),
            names => names,
        }
    }
}
