//! A fetcher's service to those that came after it.

use std::time::{Duration, Instant};

use super::listing::Block;
use super::protocol::{Outbox, Request, Scope, block_key};
use super::source::read_block;
use super::staging::Staging;
use crate::{Node, Operation, Peer, Tensor};

/// A fetcher that is done leaves a follower that has asked for nothing for this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// No one wait covers both a request and another event, so each is looked for this often.
pub const LOOK_INTERVAL: Duration = Duration::from_millis(2);

pub struct Relay {
    node: Node,
    scope: Scope,
    next: Operation<(Peer, Tensor)>,
    /// The requests for blocks that are not here yet.
    waiting: Vec<(Peer, usize)>,
    followers: Vec<Peer>,
    outbox: Outbox,
}

impl Relay {
    pub fn new(node: &Node, scope: Scope) -> Self {
        Self {
            node: node.with_checksums(false),
            scope,
            next: scope.next_request(node),
            waiting: Vec::new(),
            followers: Vec::new(),
            outbox: Outbox::default(),
        }
    }

    /// Answers the requests for the blocks that are `here`, which are the first of the listing.
    pub fn answer(&mut self, here: &[Block], staging: &Staging) {
        // A busy follower must not keep this fetcher from its own blocks.
        for _ in 0..64 {
            if !self.next.is_finished() {
                break;
            }
            let next = self.scope.next_request(&self.node);
            if let Ok((follower, request)) = std::mem::replace(&mut self.next, next).wait() {
                self.followers.retain(|&it| it != follower);
                if let Ok(Request::Block(index)) = Request::parse(&request) {
                    self.waiting.push((follower, index));
                    self.followers.push(follower);
                }
            }
        }
        for (follower, index) in self.waiting.extract_if(.., |it| it.1 < here.len()) {
            let bytes = read_block(staging.path_of(here[index]), here[index], &self.node);
            match bytes {
                Ok(bytes) => (self.outbox).push(self.node.send(follower, block_key(index), bytes)),
                Err(error) => self.node.abort_peer(follower, &format!("{error:#}")),
            }
        }
    }

    /// Goes on until the followers have left, since each would otherwise fall back on the server.
    pub fn finish(mut self, all: &[Block], staging: &Staging) {
        let mut last_request = Instant::now();
        while last_request.elapsed() < PATIENCE {
            self.answer(all, staging);
            if !self
                .followers
                .iter()
                .any(|&it| self.node.link_to(it).is_some())
            {
                return;
            }
            if self.next.wait_for(LOOK_INTERVAL) {
                last_request = Instant::now();
            }
        }
    }
}
