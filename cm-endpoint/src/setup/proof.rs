//! Proves a new link with a real transfer in each direction.

use std::io;
use std::time::Instant;

use super::{Attempt, Role, Session};
use crate::frame::{Body, Header, Kind};
use crate::link::{DirectLink, Sink};
use crate::{Error, MESSAGE_LIMIT, Outcome, Result, Transfer};

/// Several packets long, because unequal MTUs pass a short message.
fn pattern(session: &Session, role: Role) -> Vec<u8> {
    session
        .token("link proof", role)
        .as_bytes()
        .iter()
        .copied()
        .cycle()
        .take(MESSAGE_LIMIT)
        .collect()
}

struct Witness {
    expected: Vec<u8>,
    seen: bool,
}

impl Sink for Witness {
    fn frame(&mut self, _: &Header, body: &[u8]) -> Result<()> {
        self.seen = body == self.expected;
        if self.seen {
            Ok(())
        } else {
            Err(Error::Protocol("the test message came damaged"))
        }
    }

    fn finished(&mut self, _: Transfer, _: Outcome) {}

    fn returned(&mut self, _: Transfer) {}

    fn tunnel(&mut self, _: &Header, _: Body<'_>) -> bool {
        false
    }
}

pub(crate) async fn prove(session: &Session, link: &mut dyn DirectLink) -> Attempt<()> {
    session
        .step("pass a test message", exchange(session, link).await)
        .await
}

async fn exchange(session: &Session, link: &mut dyn DirectLink) -> io::Result<()> {
    let deadline = session.try_deadline();
    let mut witness = Witness {
        expected: pattern(session, session.role.other()),
        seen: false,
    };
    let header = Header::new(Kind::Message, 0, 0, MESSAGE_LIMIT);
    link.try_send(&header, [&pattern(session, session.role), &[]]);
    loop {
        link.service(Instant::now(), false)
            .map_err(io::Error::other)?;
        let idle = link.arm(false);
        let worked = link.poll(&mut witness).map_err(io::Error::other)?;
        if witness.seen && link.is_proven() {
            return Ok(());
        }
        if idle && !worked {
            session.stream.wait_beside(link.fd(), deadline).await?;
        }
    }
}
