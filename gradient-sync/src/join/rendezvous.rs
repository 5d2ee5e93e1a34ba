//! The meeting at rank 0's port, over connections that last only until the roster is out.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tensor_transport::{ConnectionError, ErrorKind, Node, NodeBuilder, Peer, Tensor};

use super::master::Master;
use super::roster::{Entry, Hello, Roster, Verdict, members};
use crate::{Error, JoinError, Result};

const HELLO: &str = "hello";
const ROSTER: &str = "roster";
/// How long a join that cannot succeed stays open, so that latecomers hear why.
const LAST_CALL: Duration = Duration::from_secs(2);
/// How long the verdict may take to arrive after a deadline.
const GRACE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Rank 0's part. Returns its node and every rank's peer.
pub(super) fn host(
    builder: NodeBuilder,
    for_meeting: NodeBuilder,
    master: &Master,
    size: usize,
) -> Result<(Node, Vec<Peer>)> {
    check_open_files(size)?;
    let ip = master.bind_ip();
    let here = match ip {
        ip if ip.is_loopback() => ip,
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    // The known port first, so that the node's random one cannot take it.
    let desk = master.open_desk(for_meeting.clone()).inspect_err(|_| {
        if let Master::Known(_, port) = master
            && let Err(error) = warn_rival(for_meeting, (here, *port).into(), size)
        {
            tracing::debug!(%error, "no rank 0 with this key and job id holds the port");
        }
    })?;
    let node = builder.default_bind(ip).build()?;
    let mut roster = Roster::new(size, entry_of(&node, ip)?);
    let callers = collect(&desk, &mut roster)?;
    master.close_desk(&desk);

    let verdict = roster.verdict(desk.last_refusal().map(|error| error.to_string()));
    let mut sends = Vec::new();
    for caller in callers {
        sends.push(desk.send(caller, ROSTER, encode(&desk, &verdict)?));
    }
    let deadline = Instant::now()
        + if verdict.is_ok() {
            timeout_of(&desk)
        } else {
            GRACE
        };
    for send in sends {
        // The barrier that follows names a rank that has gone.
        if let Err(failure) = send.deadline(deadline).wait() {
            tracing::debug!(error = %failure.error(), "a rank did not take the roster");
        }
    }
    Ok((node, members(verdict?, here)))
}

/// The port may be held by the rank 0 of another job, which nothing tells apart from this one. It
/// would take this job's ranks for its own, so its join is made to fail too.
fn warn_rival(for_meeting: NodeBuilder, address: SocketAddr, size: usize) -> Result<()> {
    let caller = for_meeting.no_listener().timeout(LAST_CALL).build()?;
    let hello = Hello {
        rank: 0,
        size,
        entry: Entry {
            peer: caller.peer(),
            address,
        },
        is_local: true,
        patience: LAST_CALL,
    };
    let rival = caller.connect(address).wait()?;
    caller.send(rival, HELLO, encode(&caller, &hello)?).wait()?;
    Ok(())
}

/// Rank 0 is connected to every rank at once. Those that found no descriptor would only seem late.
fn check_open_files(size: usize) -> Result<()> {
    const FOR_EACH_RANK: u64 = 2;
    const BESIDES: u64 = 12;
    let needed = FOR_EACH_RANK * size as u64 + BESIDES;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < needed => Err(Error::Setting {
            name: "the limit on open files (ulimit -n)",
            value: limit.to_string(),
            expected: format!("at least {needed} on rank 0 of {size}"),
        }),
        _ => Ok(()),
    }
}

/// Takes greetings from all callers at once, so that a silent one holds up no other.
fn collect(desk: &Node, roster: &mut Roster<Peer>) -> Result<Vec<Peer>> {
    let mut deadline = Instant::now() + timeout_of(desk);
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let context = &mut Context::from_waker(&waker);
    let (mut callers, mut greetings) = (Vec::new(), Vec::new());
    let mut accepting = desk.accept();
    loop {
        while let Poll::Ready(accepted) = Pin::new(&mut accepting).poll(context) {
            match accepted {
                Ok(caller) => greetings.push((caller, desk.recv(caller, HELLO))),
                Err(_) if Instant::now() >= deadline => break,
                Err(failure) => return Err(failure.into()),
            }
            accepting = desk.accept();
        }
        greetings.retain_mut(|(caller, greeting)| {
            let Poll::Ready(received) = Pin::new(greeting).poll(context) else {
                return true;
            };
            if let Some(hello) = received.ok().as_ref().and_then(decode::<Hello<Peer>>) {
                roster.add(hello);
                callers.push(*caller);
                let limit = if roster.is_doomed() {
                    LAST_CALL
                } else {
                    timeout_of(desk)
                };
                deadline = deadline.min(Instant::now() + hello.patience.min(limit));
            }
            false
        });
        let left = deadline.saturating_duration_since(Instant::now());
        if (roster.is_full() && !roster.is_doomed()) || left.is_zero() {
            return Ok(callers);
        }
        thread::park_timeout(left);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The part of every other rank.
pub(super) fn attend(
    builder: NodeBuilder,
    for_meeting: NodeBuilder,
    master: &Master,
    rank: usize,
    size: usize,
) -> Result<(Node, Vec<Peer>)> {
    let caller = for_meeting.clone().no_listener().build()?;
    let deadline = Instant::now() + timeout_of(&caller);
    let (desk, dialled) = reach(&caller, for_meeting, master, deadline)?;
    let abandoned = |cause: String| JoinError::Abandoned { cause };
    let route = caller.report(desk).and_then(|report| report.local_address);
    let route = route.ok_or_else(|| abandoned("it hung up".into()))?;
    let own_ip = match route.ip().to_canonical() {
        // Other hosts may be in the job, and will look for this rank where they find rank 0.
        ip if ip.is_loopback() => master.bind_ip(),
        ip => ip,
    };
    let node = builder.default_bind(own_ip).build()?;
    let hello = Hello {
        rank,
        size,
        entry: entry_of(&node, own_ip)?,
        is_local: route.ip().is_loopback() || route.ip() == dialled.ip(),
        patience: deadline.saturating_duration_since(Instant::now()),
    };

    let reply = caller.recv(desk, ROSTER).deadline(deadline + GRACE);
    let greeting = caller.send(desk, HELLO, encode(&caller, &hello)?);
    let reply = (greeting.wait().and_then(|_| reply.wait()))
        .map_err(|failure| abandoned(failure.error().to_string()))?;
    let roster = decode::<Verdict<Peer>>(&reply).ok_or(Error::Garbled { rank: 0 })??;
    if roster.len() != size {
        return Err(Error::Garbled { rank: 0 });
    }
    Ok((node, members(roster, dialled.ip())))
}

/// Dials until rank 0 answers, and returns the address at which it did.
fn reach(
    caller: &Node,
    mut for_meeting: NodeBuilder,
    master: &Master,
    deadline: Instant,
) -> Result<(Peer, SocketAddr)> {
    let mut pause = FIRST_PAUSE;
    let mut causes = Causes::default();
    let mut first_refusal = None;
    loop {
        let resolved = master.resolve(for_meeting.config());
        let (addresses, is_trusted) = resolved.unwrap_or_else(|error| {
            causes.last = Some(error.to_string());
            (Vec::new(), false)
        });
        for address in addresses {
            let error = match is_trusted {
                true => match caller.connect(address).deadline(deadline).wait() {
                    Ok(desk) => return Ok((desk, address)),
                    Err(failure) => failure.into(),
                },
                false => probe(for_meeting.clone(), address, deadline),
            };
            // Rank 0 may be about to post its address over one that is left from another job.
            if is_final(&error)
                && (is_trusted || first_refusal.get_or_insert(Instant::now()).elapsed() > LAST_CALL)
            {
                return Err(error.into());
            }
            // The deadline may cut the last try short, and the one before it says more.
            if causes.last.is_none() || Instant::now() < deadline {
                causes.add(&error);
            }
        }
        thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
        if Instant::now() >= deadline {
            return Err(Error::Join(JoinError::NoAnswer {
                address: master.to_string(),
                timeout: caller.timeout(),
                cause: causes.into_words(),
            }));
        }
    }
}

/// Why the dials of rank 0 have failed.
#[derive(Default)]
struct Causes {
    /// The first that was more than nobody being there, which is all that dials find once rank 0
    /// has given up.
    telling: Option<String>,
    last: Option<String>,
}

impl Causes {
    fn add(&mut self, error: &tensor_transport::Error) {
        let found_nobody = matches!(
            error.kind(),
            ErrorKind::Connection(ConnectionError::Unreachable { .. })
        );
        self.last = Some(error.to_string());
        if self.telling.is_none() && !found_nobody {
            self.telling = self.last.clone();
        }
    }

    fn into_words(self) -> String {
        match (self.telling, self.last) {
            (Some(telling), Some(last)) if telling != last => format!("{telling}; later, {last}"),
            (_, last) => last.unwrap_or_else(|| "the name has no address".into()),
        }
    }
}

/// Finds out what is wrong with an address that no member has posted, and lets a rank 0 there know
/// too. A stranger would pass a member's proof on to the real rank 0, so this shows one that no
/// listener takes.
fn probe(
    mut for_meeting: NodeBuilder,
    address: SocketAddr,
    deadline: Instant,
) -> tensor_transport::Error {
    for_meeting.config().narrow_job("a probe");
    let deadline = deadline.min(Instant::now() + LAST_CALL);
    let dial = |node: Node| Ok(node.connect(address).deadline(deadline).wait()?);
    let dialled = for_meeting.no_listener().build().and_then(dial);
    dialled.err().unwrap_or(ConnectionError::NotAMember.into())
}

/// Cut to a length that no deadline overflows with.
fn timeout_of(node: &Node) -> Duration {
    node.timeout().min(Duration::from_secs(1 << 30))
}

/// Whether trying again would get the same refusal.
fn is_final(error: &tensor_transport::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Connection(ConnectionError::NotAMember | ConnectionError::Version { .. })
    )
}

/// `ip` is the node's address, unless the user has chosen one.
fn entry_of(node: &Node, ip: IpAddr) -> Result<Entry<Peer>> {
    let peer = node.peer();
    let mut address = peer.address().ok_or_else(|| Error::Setting {
        name: "the group's node",
        value: "without a listener".into(),
        expected: "one that accepts connections".into(),
    })?;
    if !node.is_address_chosen() {
        address.set_ip(ip);
    }
    Ok(Entry { peer, address })
}

fn encode(node: &Node, message: &impl Serialize) -> Result<Tensor> {
    let bytes = postcard::to_stdvec(message).expect("these messages always serialize");
    Ok(node.tensor_from(&bytes, [bytes.len()])?)
}

fn decode<T: DeserializeOwned>(tensor: &Tensor) -> Option<T> {
    postcard::from_bytes(tensor.as_bytes().ok()?).ok()
}
