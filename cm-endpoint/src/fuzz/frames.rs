//! A connection whose user makes any safe calls, and whose peer sends any frames.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use mr_registry::{Buffer, Pool};
use rustix::net::SendFlags;
use zerocopy::{FromBytes, IntoBytes};

use super::{assert_printable, endpoint, mostly};
use crate::connection::Parts;
use crate::frame::{Body, Header, Kind};
use crate::lease::{Loans, Route};
use crate::link::{DirectLink, Sink};
use crate::{Connection, Event, Lease, Link, Outcome, PeerInfo, Piece, Rights, Span, Transfer};

const KINDS: u32 = Kind::ReadPages as u32;
/// What follows a bulk frame's header on a socket.
const PADDING: [u8; 40] = [0; _];
const UNTOUCHED: u8 = 0xAB;
const SIZES: [usize; 4] = [64, 0, 1, 20_000];

thread_local! {
    static POOL: Pool = Pool::new();
}

struct User {
    connection: Connection,
    /// By token, for each buffer that has not come back: whether the peer may change it.
    given: Vec<Option<bool>>,
    lent: Vec<Lease>,
    borrowed: Vec<Lease>,
}

struct Peer {
    socket: UnixStream,
    link: Option<Box<dyn DirectLink>>,
    loans: Loans,
    memory: Buffer,
}

pub(super) fn play(
    input: &mut Unstructured<'_>,
    links: Option<[Box<dyn DirectLink>; 2]>,
) -> Result<()> {
    let (direct, link) = links.map(|[own, peers]| (own, peers)).unzip();
    let (near, socket) = UnixStream::pair().unwrap();
    for end in [&near, &socket] {
        end.set_nonblocking(true).unwrap();
    }
    let mut user = User::over(near, direct);
    let mut peer = Peer {
        socket,
        loans: Loans::new(link.as_ref().map(|link| link.board())),
        link,
        memory: POOL.with(|pool| pool.alloc(SIZES[3]).unwrap()),
    };
    let mut step = || -> Result<bool> {
        match input.arbitrary::<u8>()? % 8 {
            0..3 => user.call(input)?,
            3..6 => peer.send(input, &user.lent)?,
            6 => peer.listen(),
            _ => return Ok(user.drive()),
        }
        Ok(!input.is_empty())
    };
    while step() == Ok(true) {}

    user.drive();
    drop(peer);
    while user.drive() {}
    for (token, buffer) in user.connection.reclaim() {
        take_back(&mut user.given, token, &buffer);
    }
    assert!(user.given.iter().all(Option::is_none), "a buffer is lost");
    Ok(())
}

fn take_back(given: &mut [Option<bool>], token: u64, buffer: &Buffer) {
    let may_change = given[token as usize].take().expect("a buffer came twice");
    let is_untouched = buffer.as_slice().unwrap().iter().all(|&it| it == UNTOUCHED);
    assert!(may_change || is_untouched, "a read-only buffer has changed");
}

impl User {
    fn over(socket: UnixStream, direct: Option<Box<dyn DirectLink>>) -> Self {
        let incarnation = endpoint().incarnation();
        let parts = Parts {
            socket: Some(socket.into()),
            bootstrap: None,
            link: direct.as_ref().map_or(Link::Tcp, |_| Link::Shm),
            direct,
            reason: String::new(),
            peer: PeerInfo {
                incarnation,
                address: None,
                route: None,
                same_host: true,
            },
            timeouts: [Duration::from_secs(600); 2],
            claim: endpoint().standings().admit(incarnation, false).unwrap(),
        };
        Self {
            connection: Connection::new(parts).unwrap(),
            given: Vec::new(),
            lent: Vec::new(),
            borrowed: Vec::new(),
        }
    }

    fn call(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let (connection, token) = (&mut self.connection, self.given.len() as u64);
        // The sanitizer sees the ends of heap memory, and only pool memory can be mapped.
        let (len, is_pooled) = (*input.choose(&SIZES)?, input.ratio(1, 4)?);
        let mut buffer = POOL.with(|pool| match is_pooled {
            true => pool.alloc(len).unwrap(),
            false => pool.registry().adopt(vec![0u8; len]),
        });
        buffer.as_mut_slice().unwrap().fill(UNTOUCHED);
        let lease = input.choose(&self.borrowed).ok();
        let piece = Piece::new(0, 0, len.min(lease.map_or(0, Lease::len)));
        let pieces = &[piece, piece][..input.int_in_range(0..=2)?];
        let given = match (input.arbitrary::<u8>()? % 8, lease) {
            (0 | 1, Some(lease)) => connection
                .read_into(token, lease, buffer, pieces)
                .map(|()| true),
            (2, Some(lease)) => connection
                .write_from(token, lease, buffer, pieces)
                .map(|()| false),
            (3, Some(lease)) => {
                connection.release(lease, true);
                return Ok(());
            }
            (4, _) => {
                connection.cancel(input.int_in_range(0..=token)?);
                return Ok(());
            }
            (5, _) if !self.lent.is_empty() => {
                connection.revoke(input.choose(&self.lent)?);
                return Ok(());
            }
            _ => {
                let rights = *input.choose(&[Rights::Read, Rights::ReadWrite])?;
                let lease = connection.lend_buffer(token, buffer, rights, b"");
                self.lent.extend(lease.as_ref().ok());
                lease.map(|_| rights != Rights::Read)
            }
        };
        self.given.push(given.ok());
        Ok(())
    }

    /// Says whether the connection goes on.
    fn drive(&mut self) -> bool {
        let handler = |event: Event<'_>| match event {
            Event::Lent { lease, .. } => self.borrowed.push(lease),
            Event::Returned { token, buffer, .. } | Event::Transferred { token, buffer, .. } => {
                take_back(&mut self.given, token, &buffer)
            }
            _ => {}
        };
        let result = self.connection.service(Instant::now(), handler);
        result.map_err(assert_printable).is_ok()
    }
}

impl Peer {
    fn send(&mut self, input: &mut Unstructured<'_>, lent: &[Lease]) -> Result<()> {
        let lease = input.choose(lent).ok();
        let (id, len) = lease.map_or((0, 0), |lease| (lease.id(), lease.len() as u64));
        let (small, size) = (input.int_in_range(0..=3)?, *input.choose(&SIZES[..3])?);
        let (kind, id, offset, body) = match input.arbitrary::<u8>()? % 16 {
            0..4 => (Kind::Lent, 0, 0, self.lease(input)?),
            4 | 5 => (Kind::ReadData, small, 0, vec![1; size]),
            6 => (Kind::ReadPages, small, 0, vec![2; size]),
            7 => (Kind::ReadRefused, small, 0, Vec::new()),
            8 => (Kind::WriteData, id, 0, vec![3; size.min(len as usize)]),
            9 | 10 => {
                let piece = [mostly(input, 0)?, mostly(input, 0)?, mostly(input, len)?];
                (Kind::ReadRequest, id, small, piece.as_bytes().into())
            }
            11 => (Kind::Release, id, 2 | small, Vec::new()),
            12 => (Kind::Staged, small, 0, self.lease(input)?),
            13 => (Kind::Pull, id, 0, self.lease(input)?),
            // The ids of a connection's own leases on chunks are as easy to guess.
            14 => (
                Kind::Release,
                (small + 1) << 32 | size as u64,
                1,
                Vec::new(),
            ),
            _ => return self.send_junk(input),
        };
        let kind = match input.ratio(15, 16)? {
            true => kind as u32,
            false => input.int_in_range(1..=KINDS + 1)?,
        };
        let (id, offset) = (mostly(input, id)?, mostly(input, offset)?);
        let mut header = Header::new(Kind::Message, id, offset, body.len());
        header.as_mut_bytes()[..4].copy_from_slice(&kind.to_le_bytes());
        if let Some(link) = &mut self.link {
            link.try_send(&header, [&body, &[]]);
            return Ok(());
        }
        let stated = mostly(input, body.len() as u64)? as u32;
        header.as_mut_bytes()[4..8].copy_from_slice(&stated.to_le_bytes());
        let is_bulk = header.kind().is_ok_and(Kind::is_bulk);
        let padding = if is_bulk { &PADDING[..] } else { &[] };
        // The connection may have ended.
        let _ = (self.socket).write_all(&[header.as_bytes(), padding, &body].concat());
        Ok(())
    }

    /// Any bytes on the socket, or as a letter beside the shared memory.
    fn send_junk(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let len = input.int_in_range(0..=Header::LEN + PADDING.len())?;
        let junk = input.bytes(len)?;
        match (&mut self.link, Header::read_from_prefix(junk)) {
            (Some(link), Err(_)) => drop(rustix::net::send(link.fd(), junk, SendFlags::NOSIGNAL)),
            _ => drop(self.socket.write_all(junk)),
        }
        Ok(())
    }

    /// An encoded lease on the peer's memory, whose claims may be false.
    fn lease(&mut self, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
        let mut span = Span::of(&self.memory);
        let route = match self.link.as_mut().map(|link| link.export(&mut span, true)) {
            Some(Route::Mapped { region, offset }) if input.ratio(3, 4)? => Route::Mapped {
                region: mostly(input, region)?,
                offset: mostly(input, offset)?,
            },
            _ if input.ratio(7, 8)? => Route::Served,
            _ => Route::Registered {
                address: 0,
                keys: Default::default(),
            },
        };
        let real = self.loans.open(0, span, true, route, false);
        let len = *input.choose(&SIZES)? as u64;
        let (len, is_writable) = (mostly(input, len)?, input.ratio(3, 4)?);
        let (slot, is_on_device) = (mostly(input, real.slot.into())? as u32, input.ratio(1, 4)?);
        let claims = (slot, real.generation, len, is_writable, is_on_device, route);
        Ok(postcard::to_stdvec(&claims).unwrap())
    }

    /// Makes room for more of the user's frames.
    fn listen(&mut self) {
        let _ = self.socket.read_to_end(&mut Vec::new());
        if let Some(link) = &mut self.link {
            link.poll(&mut Deaf).unwrap();
        }
    }
}

struct Deaf;

impl Sink for Deaf {
    fn frame(&mut self, _: &Header, _: &[u8]) -> crate::Result<()> {
        Ok(())
    }

    fn finished(&mut self, _: Transfer, _: Outcome) {}

    fn returned(&mut self, _: Transfer) {}

    fn tunnel(&mut self, _: &Header, _: Body<'_>) -> bool {
        false
    }
}
