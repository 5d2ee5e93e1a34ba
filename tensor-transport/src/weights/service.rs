//! The thread on which a publisher's rank answers requests.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::coordinator::Coordinator;
use super::protocol::{
    Envelope, Replies, Reply, Request, Sending, Ticket, encode, reply_key, unique_number,
};
use super::snapshot::Snapshot;
use super::waiting::TICK;
use crate::{DType, ErrorKind, Key, Node, Peer, Result, Tensor};

/// How long the last replies may take, so that a trainer's exit fails no update that has ended.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Shared {
    /// By serial.
    pub snapshots: Mutex<BTreeMap<u64, Arc<Mutex<Snapshot>>>>,
    /// The float types that readers have asked for since the last snapshot.
    pub casts: Mutex<Vec<DType>>,
    is_dropped: AtomicBool,
}

pub(super) struct Service {
    pub shared: Arc<Shared>,
    node: Node,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn start(node: &Node, key: Key) -> Result<Self> {
        let life = (node.peer().incarnation(), unique_number());
        let origin = BuildHasherDefault::<DefaultHasher>::new().hash_one(life);
        let desk = Desk {
            node: node.clone(),
            shared: Arc::default(),
            coordinator: Coordinator::new(origin),
            replies: Vec::new(),
            sending: Vec::new(),
        };
        let (shared, thread) = (
            desk.shared.clone(),
            thread::Builder::new().name("tensorverbs-weights".into()),
        );
        let thread = thread.spawn(|| desk.serve(key)).map_err(|cause| {
            let (action, cause) = ("start a thread", cause.into());
            cm_endpoint::Error::System { action, cause }
        })?;
        Ok(Self {
            shared,
            node: node.clone(),
            thread: Some(thread),
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Relaxed);
        match self.thread.take() {
            // A forked child has no such thread.
            thread if self.node.pool().is_inherited() => std::mem::forget(thread),
            thread => drop(
                thread
                    .inspect(|it| it.thread().unpark())
                    .map(JoinHandle::join),
            ),
        }
    }
}

struct Desk {
    node: Node,
    shared: Arc<Shared>,
    /// Only rank 0's is ever asked.
    coordinator: Coordinator,
    replies: Replies,
    sending: Vec<Sending>,
}

impl Desk {
    fn serve(mut self, key: Key) {
        let (node, waker) = (self.node.clone(), crate::interrupt::unparker());
        let listen = || node.recv_any(key.clone()).timeout(Duration::MAX);
        let (mut next, mut next_look) = (listen(), Instant::now());
        while !self.shared.is_dropped.load(Relaxed) {
            let poll = Pin::new(&mut next).poll(&mut Context::from_waker(&waker));
            let is_idle = !matches!(poll, Poll::Ready(Ok(_)));
            match poll {
                Poll::Ready(Err(it)) if matches!(it.kind(), ErrorKind::Closed) => return,
                Poll::Ready(received) => {
                    next = listen();
                    received
                        .into_iter()
                        .for_each(|(from, bytes)| self.handle(from, &bytes));
                }
                Poll::Pending => {}
            }
            let clients = self.coordinator.clients();
            if Instant::now() >= next_look {
                for &client in clients.iter().filter(|it| node.link_to(it.0).is_none()) {
                    self.coordinator.forget(client, true, &mut self.replies);
                }
                next_look = Instant::now() + TICK;
            }
            self.coordinator.advance(Instant::now(), &mut self.replies);
            self.send_replies();
            match clients.is_empty() && self.sending.is_empty() {
                _ if !is_idle => {}
                true => thread::park_timeout(20 * TICK),
                false => thread::park_timeout(TICK),
            }
        }
        (next.cancel().into_iter()).for_each(|(from, bytes)| self.handle(from, &bytes));
        self.close();
    }

    fn handle(&mut self, from: Peer, bytes: &Tensor) {
        let envelope = bytes
            .as_bytes()
            .ok()
            .and_then(|it| postcard::from_bytes(it).ok());
        let Some(Envelope {
            client,
            ticket,
            request,
        }) = envelope
        else {
            return tracing::warn!(%from, "a request for weights makes no sense");
        };
        let ticket = Ticket {
            client: (from, client),
            number: ticket,
        };
        match request {
            Request::Open { serial, cast } => {
                let reply = self.open(serial, cast.and_then(DType::from_code));
                (self.replies).push((
                    ticket,
                    reply.unwrap_or_else(|it| Reply::Refused(it.to_string())),
                ));
            }
            request => {
                (self.coordinator).handle(ticket, request, Instant::now(), &mut self.replies)
            }
        }
    }

    fn open(&self, serial: u64, cast: Option<DType>) -> Result<Reply> {
        let snapshot = self.shared.snapshots.lock().get(&serial).cloned();
        let snapshot = snapshot.ok_or_else(|| ErrorKind::Weights("the version is gone".into()))?;
        let descriptor = snapshot.lock().open(&self.node, cast)?;
        let mut casts = self.shared.casts.lock();
        let new = cast.filter(|it| !casts.contains(it));
        casts.extend(new);
        Ok(Reply::Opened(descriptor))
    }

    fn send_replies(&mut self) {
        (self.sending).retain(|it| it.0.as_ref().is_some_and(|send| !send.is_finished()));
        for (
            Ticket {
                client: (to, _),
                number,
            },
            reply,
        ) in self.replies.drain(..)
        {
            match encode(&self.node, &reply) {
                Ok(_) if self.node.link_to(to).is_none() => {}
                Ok(reply) => {
                    (self.sending).push(Sending(Some(self.node.send(to, reply_key(number), reply))))
                }
                Err(error) => tracing::warn!(%to, %error, "cannot answer a request for weights"),
            }
        }
    }

    fn close(mut self) {
        self.coordinator.close(&mut self.replies);
        self.send_replies();
        let deadline = Instant::now() + LINGER;
        for send in self.sending.iter().filter_map(|it| it.0.as_ref()) {
            send.wait_for(deadline.saturating_duration_since(Instant::now()));
        }
    }
}
