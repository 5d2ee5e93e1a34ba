//! Copies a rank's output, a line at a time, behind its number.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::mpsc::Sender;
use std::thread;

use super::Event;

/// Longer lines are broken, so that output with no newline cannot fill the memory.
const LONGEST_LINE: u64 = 1 << 20;

pub fn start(
    rank: usize,
    from: impl Read + Send + 'static,
    to: impl Write + Send + 'static,
    events: Sender<Event>,
) -> io::Result<()> {
    thread::Builder::new().spawn(move || {
        // If our reader has gone, closing `from` passes that on to the rank.
        let _ = copy(&format!("[rank {rank}] "), from, to);
        events.send(Event::StreamEnded)
    })?;
    Ok(())
}

fn copy(prefix: &str, from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let mut line = Vec::from(prefix);
    while (&mut from)
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)?
        > 0
    {
        if line.last() != Some(&b'\n') {
            line.push(b'\n');
        }
        to.write_all(&line)?;
        line.truncate(prefix.len());
    }
    Ok(())
}
