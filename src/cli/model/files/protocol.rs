//! What fetchers, relays and the server say to each other: sends under fixed keys.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::listing::Listing;
use crate::{Key, Node, Operation, Peer, Tensor};

/// What is fetched. Its name is the key of the requests.
#[derive(Clone, Copy)]
pub enum Scope {
    /// The model as one safetensors file.
    File,
    Folder,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The server answers under [`WELCOME`].
    Join { relays: bool },
    /// The answer is the block's bytes, under [`block_key`].
    Block(usize),
    /// Tells a relay that this follower has all the blocks.
    Leave,
}

/// The key of the JSON of a `Result<Welcome, String>`.
pub const WELCOME: &str = "welcome";

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub listing: Listing,
    /// The fetchers that came earlier and relay, in that order.
    pub relays: Vec<Peer>,
}

pub fn block_key(index: usize) -> Key {
    (index as u64, "block").into()
}

pub fn send_json(
    node: &Node,
    to: Peer,
    key: &str,
    value: &impl Serialize,
) -> Result<Operation<Tensor>> {
    let json = serde_json::to_vec(value)?;
    Ok(node.send(to, key, node.tensor_from(&json, [json.len()])?))
}

impl Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Folder => "folder",
        }
    }

    pub fn next_request(self, node: &Node) -> Operation<(Peer, Tensor)> {
        node.recv_any(self.name()).timeout(Duration::MAX)
    }
}

impl Request {
    pub fn parse(json: &Tensor) -> Result<Self> {
        Ok(serde_json::from_slice(json.as_bytes()?)?)
    }
}

/// Sends whose failure is for the other side to notice. It keeps their handles, since the node warns
/// of a send that fails without one.
#[derive(Default)]
pub struct Outbox(Vec<Operation<Tensor>>);

impl Outbox {
    pub fn push(&mut self, send: Operation<Tensor>) {
        (self.0.extract_if(.., |it| it.is_finished())).for_each(|it| drop(it.wait()));
        self.0.push(send);
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|it| drop(it.cancel()));
    }
}
