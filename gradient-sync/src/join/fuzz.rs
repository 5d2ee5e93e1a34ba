//! Member points for the fuzzers, on what a join reads from peers, stores and launchers.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;

use tensor_transport::{Config, Secret};

use super::launcher::MAX_SIZE;
use super::master::read_posted;
use super::roster::{Hello, Outcome, Reply, Roster, peers};
use super::store::LONGEST_VALUE;
use super::variables::Variables;
use super::{builder::master_of, torch_agent};
use crate::fuzz::assert_printable;

/// Reads the input as rank 0's reply, and as the greetings that rank 0 makes one of.
pub fn roster(input: &[u8]) {
    let take = |outcome: Outcome| match outcome {
        Ok(members) => Some(peers(members, Ipv4Addr::LOCALHOST.into()).len()),
        Err(error) => {
            assert_printable(error);
            None
        }
    };
    if let Ok(Reply::Outcome(outcome, _)) = postcard::from_bytes(input) {
        take(outcome);
    }
    let Ok((own, mut rest)) = postcard::take_from_bytes(input) else {
        return;
    };
    let size = 1 + input.len() % 3;
    let mut roster = Roster::new(size);
    while let Ok((hello, after)) = postcard::take_from_bytes::<Hello>(rest) {
        roster.add(hello);
        rest = after;
    }
    let is_good = roster.is_full() && !roster.is_doomed();
    assert!(take(roster.outcome(own, None, false)).is_none_or(|count| is_good && count == size));
}

/// A store that says these bytes, whatever it is asked.
struct Replies<'a>(&'a [u8]);

impl Read for Replies<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.0.read(room)
    }
}

impl Write for Replies<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads the input as the answers of torchrun's store, to each request.
pub fn store_replies(input: &[u8]) {
    let is_kept = torch_agent::set(&mut Replies(input), "key", b"value").is_ok();
    match torch_agent::get(&mut Replies(input), "key") {
        Ok(Some(value)) => {
            assert!(is_kept && value.len() as u64 <= LONGEST_VALUE);
            assert!(input[1 + size_of::<u64>()..].starts_with(&value));
        }
        Ok(None) => assert!(!is_kept),
        Err(error) => assert_printable(error),
    }
}

/// Reads the input as a store's value, and its lines as variables, in the order they are asked for.
pub fn variables(input: &[u8]) {
    let config = Config::new(Secret::new("the fuzzer's key"));
    assert!(read_posted(input, &config).is_none_or(|(_, is_signed)| !is_signed));

    let text = String::from_utf8_lossy(input);
    let asked = std::cell::RefCell::new(Vec::new());
    let variable = |name: &str| {
        let mut asked = asked.borrow_mut();
        if !asked.iter().any(|it| it == name) {
            asked.push(name.to_owned());
        }
        let line = text.lines().nth(asked.iter().position(|it| it == name)?)?;
        (!line.is_empty()).then(|| line.into())
    };
    let variables = Variables {
        value: &variable,
        age: &|names| variable(&format!("the age of {}", names[0])).map_or(0, |it| it.len()),
        job_id: &|| variable("the job id"),
    };
    let master = variables.placement().and_then(|placement| {
        assert!(placement.rank < placement.size && placement.size <= MAX_SIZE);
        master_of(placement.meeting, None)
    });
    master.map_or_else(assert_printable, assert_printable);
}
