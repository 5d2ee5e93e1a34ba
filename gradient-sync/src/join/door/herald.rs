//! Tells whoever comes to listen at the master's address that the job is running.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tensor_transport::{Node, NodeBuilder, Operation, Peer};

use crate::Result;
use crate::join::rendezvous::{GRACE, HELLO, LAST_CALL, encode};
use crate::join::roster::{Hello, Member, Purpose};

pub(super) struct Herald {
    node: Node,
    dials: Vec<(SocketAddr, Operation<Peer>)>,
    /// That of this rank's door.
    port: u16,
}

impl Herald {
    pub fn new(for_meeting: &NodeBuilder) -> Result<Self> {
        Ok(Self {
            node: for_meeting.clone().no_listener().build()?,
            dials: Vec::new(),
            port: 0,
        })
    }

    pub fn call(&mut self, addresses: &[SocketAddr], port: u16) {
        self.port = port;
        let told = Vec::from_iter(self.node.peers().iter().filter_map(Peer::address));
        for &address in addresses.iter().filter(|it| !told.contains(it)) {
            if self.dials.iter().all(|(it, _)| *it != address) {
                (self.dials).push((address, self.node.connect(address).timeout(LAST_CALL)));
            }
        }
    }

    pub fn announce(&mut self, context: &mut Context<'_>) {
        let (node, port) = (&self.node, self.port);
        let tell = |listener: Peer| {
            let route = node.report(listener)?.local_address?;
            let hello = Hello {
                rank: 0,
                size: 0,
                member: Member {
                    peer: node.peer(),
                    address: (route.ip().to_canonical(), port).into(),
                },
                is_local: false,
                is_new: false,
                timeout: LAST_CALL,
                purpose: Purpose::Announce,
            };
            let hello = encode(node, &hello).ok()?;
            Some(node.send(listener, HELLO, hello).timeout(GRACE))
        };
        self.dials
            .retain_mut(|(_, dial)| match Pin::new(dial).poll(context) {
                Poll::Ready(found) => {
                    drop(found.ok().and_then(tell));
                    false
                }
                Poll::Pending => true,
            });
    }
}
