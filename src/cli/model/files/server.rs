//! The head of the chain: it tells each fetcher what there is, and who came before it.

use anyhow::{Context, Result, bail};

use super::listing::{Block, Listing};
use super::protocol::{Outbox, Request, Scope, WELCOME, Welcome, block_key, send_json};
use super::source::Source;
use crate::{Node, Operation, Peer, Tensor};

struct Server<S> {
    node: Node,
    source: S,
    tensors: usize,
    listed: Option<(Listing, Vec<Block>)>,
    relays: Vec<Peer>,
}

/// Answers the requests of one scope for ever, for a model of so many tensors.
pub fn serve(node: &Node, scope: Scope, source: impl Source, tensors: usize) -> ! {
    let mut server = Server {
        // The listing has the checksums.
        node: node.with_checksums(false),
        source,
        tensors,
        listed: None,
        relays: Vec::new(),
    };
    if let Scope::File = scope {
        // It is in memory, so this is quick. A failure comes again when a fetcher asks.
        drop(server.listing());
    }
    let mut outbox = Outbox::default();
    loop {
        // A receive fails only with a fetcher that has gone.
        let Ok((fetcher, request)) = scope.next_request(node).wait() else {
            continue;
        };
        match server.answer(fetcher, &request) {
            Ok(send) => outbox.push(send),
            Err(error) => node.abort_peer(fetcher, &format!("{error:#}")),
        }
    }
}

impl<S: Source> Server<S> {
    fn answer(&mut self, fetcher: Peer, request: &Tensor) -> Result<Operation<Tensor>> {
        match Request::parse(request)? {
            Request::Join { relays } => {
                let welcome = self
                    .welcome(fetcher, relays)
                    .map_err(|it| format!("{it:#}"));
                send_json(&self.node, fetcher, WELCOME, &welcome)
            }
            Request::Leave => bail!("only a relay is left"),
            Request::Block(index) => {
                let block = self.listed.as_ref().and_then(|it| it.1.get(index));
                let bytes =
                    (self.source).read(*block.context("there is no such block")?, &self.node)?;
                Ok(self.node.send(fetcher, block_key(index), bytes))
            }
        }
    }

    fn listing(&mut self) -> Result<Listing> {
        if let Some((listing, _)) = &self.listed {
            return Ok(listing.clone());
        }
        let listing = self.source.listing(self.tensors, &self.node)?;
        self.listed = Some((listing.clone(), listing.blocks()));
        Ok(listing)
    }

    fn welcome(&mut self, fetcher: Peer, relays: bool) -> Result<Welcome> {
        let (listing, connected) = (self.listing()?, self.node.peers());
        self.relays.retain(|relay| connected.contains(relay));
        let earlier = self.relays.clone();
        self.relays.extend(relays.then_some(fetcher));
        Ok(Welcome {
            listing,
            relays: earlier,
        })
    }
}
