//! Entry points for the fuzzers, on what a join reads from peers, stores and launchers.

use std::net::Ipv4Addr;

use tensor_transport::{Config, Peer, Secret};

use super::environment::{MAX_SIZE, Variables};
use super::master::read_posted;
use super::master_of;
use super::roster::{Hello, Roster, Verdict, members};
use crate::fuzz::assert_printable;

/// Reads the input as rank 0's verdict, and as the greetings that rank 0 makes one of.
pub fn roster(input: &[u8]) {
    let take = |verdict: Verdict<Peer>| match verdict {
        Ok(entries) => Some(members(entries, Ipv4Addr::LOCALHOST.into()).len()),
        Err(error) => {
            assert_printable(error);
            None
        }
    };
    if let Ok(verdict) = postcard::from_bytes(input) {
        take(verdict);
    }
    let Ok((own, mut rest)) = postcard::take_from_bytes(input) else {
        return;
    };
    let size = 1 + input.len() % 3;
    let mut roster = Roster::new(size, own);
    while let Ok((hello, after)) = postcard::take_from_bytes::<Hello<Peer>>(rest) {
        roster.add(hello);
        rest = after;
    }
    let is_good = roster.is_full() && !roster.is_doomed();
    assert!(take(roster.verdict(None)).is_none_or(|count| is_good && count == size));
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
    let master = Variables(variable).placement().and_then(|placement| {
        assert!(placement.rank < placement.size && placement.size <= MAX_SIZE);
        master_of(placement.meeting, None)
    });
    master.map_or_else(assert_printable, assert_printable);
}
