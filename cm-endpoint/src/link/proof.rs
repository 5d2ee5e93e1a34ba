//! Proves a new link with a real transfer in each direction.

use std::io;
use std::time::Instant;

use super::{FrameHandler, Transport};
use crate::frame::{Header, Kind};
use crate::handshake::{LinkResult, Session};
use crate::peer::Role;
use crate::{Error, MESSAGE_LIMIT, Result};

/// Several packets long, because unequal MTUs pass a short message.
fn pattern(session: &Session, role: Role) -> Vec<u8> {
    let token = session.token("link proof", role);
    Vec::from_iter(token.as_bytes().iter().copied().cycle().take(MESSAGE_LIMIT))
}

struct PatternCheck {
    expected: Vec<u8>,
    seen: bool,
}

impl FrameHandler for PatternCheck {
    fn frame(&mut self, _: &Header, body: &[u8]) -> Result<()> {
        self.seen = body == self.expected;
        (self.seen.then_some(())).ok_or(Error::Protocol("the test message came damaged"))
    }
}

pub(crate) async fn prove(session: &Session, link: &mut dyn Transport) -> LinkResult<()> {
    let passed = pass_message(session, link).await;
    session.step("pass a test message", passed).await
}

async fn pass_message(session: &Session, link: &mut dyn Transport) -> io::Result<()> {
    let deadline = session.try_deadline();
    let mut check = PatternCheck {
        expected: pattern(session, session.role.other()),
        seen: false,
    };
    let header = Header::new(Kind::Message, 0, 0, MESSAGE_LIMIT);
    link.try_send(&header, [&pattern(session, session.role), &[]]);
    loop {
        link.service(Instant::now(), false)
            .map_err(io::Error::other)?;
        let idle = link.arm(false);
        let worked = link.poll(&mut check).map_err(io::Error::other)?;
        if check.seen && link.is_proven() {
            return Ok(());
        }
        if idle && !worked {
            session.stream.wait_beside(link.fd(), deadline).await?;
        }
    }
}
