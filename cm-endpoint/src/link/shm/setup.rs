//! Making the shared-memory link, once the handshake is done.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use mr_registry::{Access, Region};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::ShmLink;
use super::post::{Letter, Post};
use super::segment::{self, Segment};
use crate::link::DirectLink;
use crate::setup::{Attempt, Role, Session};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: usize = 64;

pub(crate) async fn establish(session: &Session) -> Attempt<Box<dyn DirectLink>> {
    if session.peer.host != session.endpoint.host() {
        return Err("the peer is on another host".into());
    }
    // Each step ends with both ends' verdicts, so neither waits on the Unix socket for a stranger.
    let link = match session.role {
        Role::Acceptor => {
            let listener = session
                .step("listen on a Unix socket", listen(session))
                .await?;
            session.pause().await?;
            let link = session
                .step("share memory", admit(session, &listener))
                .await?;
            session.pause().await?;
            link
        }
        Role::Dialer => {
            session.pause().await?;
            let post = session
                .step("reach the Unix socket", connect(session))
                .await?;
            session.pause().await?;
            session
                .step("map shared memory", join(session, post))
                .await?
        }
    };
    Ok(Box::new(link))
}

fn socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        FLAGS,
        None,
    )?)
}

/// An abstract name, which leaves no file behind, and which only the two ends can predict.
fn address(session: &Session) -> io::Result<SocketAddrUnix> {
    let name = format!("tensorverbs-{}", session.token("unix name", Role::Acceptor));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn proof(session: &Session, role: Role) -> blake3::Hash {
    session.token("unix proof", role)
}

fn listen(session: &Session) -> io::Result<OwnedFd> {
    let listener = socket()?;
    rustix::net::bind(&listener, &address(session)?)?;
    rustix::net::listen(&listener, BACKLOG as i32)?;
    Ok(listener)
}

fn connect(session: &Session) -> io::Result<Post> {
    let post = Post(socket()?);
    rustix::net::connect(&post, &address(session)?)?;
    post.send(&Letter::Proof(proof(session, Role::Dialer).into()), None)?;
    Ok(post)
}

fn admit(session: &Session, listener: &OwnedFd) -> io::Result<ShmLink> {
    for _ in 0..=BACKLOG {
        let post = Post(rustix::net::accept_with(listener, FLAGS)?);
        let Ok(Some((Letter::Proof(shown), _))) = post.receive() else {
            continue;
        };
        if proof(session, Role::Dialer) == shown {
            let region = Region::shared(segment::BYTES, Access::Local).map_err(io::Error::other)?;
            let file = region.shared_file().ok_or(io::ErrorKind::Unsupported)?;
            post.send(
                &Letter::Proof(proof(session, Role::Acceptor).into()),
                Some(file),
            )?;
            return Ok(ShmLink::new(Segment::open(file, Role::Acceptor)?, post));
        }
    }
    Err(io::Error::other("only strangers connected"))
}

fn join(session: &Session, post: Post) -> io::Result<ShmLink> {
    match post.receive()? {
        Some((Letter::Proof(shown), Some(file))) if proof(session, Role::Acceptor) == shown => Ok(
            ShmLink::new(Segment::open(file.as_fd(), Role::Dialer)?, post),
        ),
        _ => Err(io::Error::other("no proof and segment came from the peer")),
    }
}
