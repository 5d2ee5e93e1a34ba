//! Making the shared-memory link, once the handshake is done.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use mr_registry::{Access, Region};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::ShmLink;
use super::post::{Letter, Post};
use super::segment::{self, Segment};
use crate::link::DirectLink;
use crate::setup::{Attempt, Role, Session};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: usize = 4096;
/// Anyone on the host can see a name once it is bound, and race the dialer to fill its queue.
const ATTEMPTS: u8 = 8;

pub(crate) async fn establish(session: &Session) -> Attempt<Box<dyn DirectLink>> {
    if session.peer.host != session.endpoint.host() {
        return Err("the peer is on another host".into());
    }
    for attempt in 0..ATTEMPTS {
        let link = match session.role {
            Role::Acceptor => as_acceptor(session, attempt).await?,
            Role::Dialer => as_dialer(session, attempt).await?,
        };
        if let Some(link) = link {
            return Ok(Box::new(link));
        }
    }
    Err("strangers keep filling the Unix socket's queue".into())
}

/// Each step ends with both ends' verdicts, so neither waits on the Unix socket for a stranger.
/// `None` if the dialer found no room in the queue.
async fn as_acceptor(session: &Session, attempt: u8) -> Attempt<Option<ShmLink>> {
    let listener = session
        .step("listen on a Unix socket", listen(session, attempt))
        .await?;
    let (_, is_queued) = session
        .trade("wait", Ok::<_, String>(()), |()| false)
        .await?;
    if !is_queued {
        return Ok(None);
    }
    let link = session
        .step("share memory", admit(session, &listener))
        .await?;
    session.pause().await.map(|()| Some(link))
}

async fn as_dialer(session: &Session, attempt: u8) -> Attempt<Option<ShmLink>> {
    session.pause().await?;
    let post = connect(session, attempt);
    let (Some(post), _) = session
        .trade("reach the Unix socket", post, Option::is_some)
        .await?
    else {
        return Ok(None);
    };
    session.pause().await?;
    let link = session.step("map shared memory", join(session, post));
    link.await.map(Some)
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
fn address(session: &Session, attempt: u8) -> io::Result<SocketAddrUnix> {
    let token = session.token(&format!("unix name {attempt}"), Role::Acceptor);
    let name = format!("tensorverbs-{token}");
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn proof(session: &Session, role: Role) -> blake3::Hash {
    session.token("unix proof", role)
}

fn listen(session: &Session, attempt: u8) -> io::Result<OwnedFd> {
    let listener = socket()?;
    rustix::net::bind(&listener, &address(session, attempt)?)?;
    rustix::net::listen(&listener, BACKLOG as i32)?;
    Ok(listener)
}

fn connect(session: &Session, attempt: u8) -> io::Result<Option<Post>> {
    let post = Post(socket()?);
    match rustix::net::connect(&post, &address(session, attempt)?) {
        Err(Errno::AGAIN) => return Ok(None),
        connected => connected?,
    }
    post.send(&Letter::Proof(proof(session, Role::Dialer).into()), None)?;
    Ok(Some(post))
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
