//! From a connected socket to a connection: membership, introductions, and the choice of link.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{
    Attempt, Introduction, Role, Session, Setback, Stream, Wire, handshake, peer_address, prove,
};
use crate::connection::Parts;
use crate::link::{DirectLink, rdma, shm};
use crate::standing::Claim;
use crate::{Connection, Endpoint, Error, Incarnation, Link, LinkChoice, PeerInfo, Result};

/// What a dialer wants.
pub(crate) enum Wish {
    AnyConnection,
    /// Its only connection with the peer. It may name the incarnation that it expects.
    OnlyConnection(Option<Incarnation>),
}

pub(super) async fn negotiate(
    endpoint: Endpoint,
    stream: Stream,
    role: Role,
    dialled: Option<SocketAddr>,
    wish: Wish,
    authenticated: Arc<AtomicBool>,
) -> Result<Connection> {
    let wanted = match wish {
        Wish::AnyConnection => None,
        Wish::OnlyConnection(wanted) => wanted,
    };
    let key = handshake::authenticate(&stream, role, &endpoint, wanted).await?;
    authenticated.store(true, Ordering::Relaxed);
    let (peer, claim) = introduce(&endpoint, &stream, role, wish).await?;

    let local_address = rustix::net::getsockname(stream.fd()).ok();
    let local_address = local_address.and_then(|any| any.try_into().ok().map(canonical));
    let seen_from = peer_address(stream.fd()).map(canonical);
    let info = PeerInfo {
        incarnation: peer.incarnation,
        address: match (dialled, peer.address) {
            (Some(_), _) => seen_from.or(dialled),
            (None, Some(any)) if any.ip().is_unspecified() => seen_from.map(|mut seen| {
                seen.set_port(any.port());
                seen
            }),
            (None, address) => address,
        },
        route: local_address,
        same_host: peer.host == endpoint.host(),
    };

    let mut session = Session {
        endpoint,
        stream,
        role,
        peer,
        local_address,
        key,
    };
    let (link, direct, reason) = choose_link(&mut session).await?;
    tracing::info!(peer = ?info.address, %link, reason, "connected");
    let timeouts = [
        session.endpoint.config().peer_timeout,
        session.peer.peer_timeout,
    ];
    let (socket, bootstrap) = match (session.keeps_socket(), session.stream.wire) {
        (true, Wire::Socket(socket)) => (Some(socket), None),
        (_, Wire::QueuePair(pair)) => (None, Some(pair)),
        _ => (None, None),
    };
    Connection::new(Parts {
        socket,
        bootstrap,
        direct,
        link,
        reason,
        peer: info,
        timeouts,
        claim,
    })
}

/// An IPv4 peer of an IPv6 listener appears as `::ffff:a.b.c.d`.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// The acceptor speaks first, so that a dialer knows whom it has reached before it asks to stay.
async fn introduce(
    endpoint: &Endpoint,
    stream: &Stream,
    role: Role,
    wish: Wish,
) -> Result<(Introduction, Claim)> {
    let own = Introduction {
        incarnation: endpoint.incarnation(),
        address: endpoint.address(),
        host: endpoint.host(),
        link: endpoint.config().link,
        peer_timeout: endpoint.config().peer_timeout,
        keeps_socket: matches!(stream.wire, Wire::Socket(_)),
    };
    if role == Role::Acceptor {
        stream.send(&own).await?;
        let (peer, exclusive): (Introduction, bool) = stream.receive().await?;
        let claim = endpoint.standings().admit(peer.incarnation, exclusive);
        stream.send(&claim.is_ok()).await?;
        return Ok((peer, claim?));
    }
    let peer: Introduction = stream.receive().await?;
    let dialling = match wish {
        Wish::AnyConnection => None,
        Wish::OnlyConnection(_) => Some(endpoint.standings().ask(peer.incarnation)?),
    };
    stream.send(&(own, dialling.is_some())).await?;
    if !stream.receive::<bool>().await? {
        return Err(Error::Duplicate(peer.incarnation));
    }
    let claim = endpoint.standings().admit(peer.incarnation, false)?;
    Ok((peer, claim))
}

async fn choose_link(session: &mut Session) -> Result<(Link, Option<Box<dyn DirectLink>>, String)> {
    let (candidates, mut reasons) = match (session.endpoint.config().link, session.peer.link) {
        (LinkChoice::Only(own), LinkChoice::Only(peers)) if own != peers => {
            return Err(Error::NoLink(format!(
                "this end asks for {own} and the peer for {peers}"
            )));
        }
        (LinkChoice::Only(link), _) | (_, LinkChoice::Only(link)) => {
            (vec![link], vec![format!("{link} was asked for")])
        }
        _ => (vec![Link::Shm, Link::Rdma, Link::Tcp], Vec::new()),
    };
    let may_fall_back = candidates.len() > 1 && session.keeps_socket();
    for link in candidates {
        session.stream.renew_deadline();
        match try_link(session, link, may_fall_back).await {
            Ok((direct, how)) => {
                reasons.push(format!("{link}: {how}"));
                return Ok((link, direct, reasons.join("; ")));
            }
            Err(Setback::Unusable(why)) => reasons.push(format!("not {link}: {why}")),
            Err(Setback::Fatal(error)) => return Err(error),
        }
    }
    // A link also fails when the peer has gone, and then that is the thing to report.
    match session.pause().await {
        Err(Setback::Fatal(error)) => Err(error),
        _ => Err(Error::NoLink(reasons.join("; "))),
    }
}

async fn try_link(
    session: &mut Session,
    link: Link,
    may_fall_back: bool,
) -> Attempt<(Option<Box<dyn DirectLink>>, String)> {
    match link {
        Link::Shm => {
            let mut direct = shm::setup::establish(session).await?;
            prove(session, &mut *direct).await?;
            Ok((Some(direct), "the peer is on this host".into()))
        }
        Link::Rdma => {
            let (direct, how) = rdma::setup::establish(session, may_fall_back).await?;
            Ok((Some(direct), how))
        }
        Link::Tcp if session.keeps_socket() => Ok((None, "over the handshake's socket".into())),
        Link::Tcp => Err("it needs a socket that both ends give for good".into()),
    }
}
