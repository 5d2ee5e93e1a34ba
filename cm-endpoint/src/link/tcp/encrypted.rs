//! A stream of bytes in the records of a [`Cipher`].
//!
//! A record is opened in a buffer of this stream's, so no byte leaves it before it has been verified.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::io::{Errno, Result};

use super::stream::ByteStream;
use crate::ConnectionStats;
use crate::cipher::{Cipher, OVERHEAD, PREFIX};
use crate::link::Watch;

/// The most that goes to the socket at once. The peer opens one batch while the next is being sealed.
/// It is two of the packets that Linux makes for a NIC to cut into Ethernet frames. With a few bytes
/// more, each batch would end in a tiny packet, which is costly where the kernel paces them.
const BATCH: usize = 2 * 45 * 1448;
/// The plain text of a record. Four fit a batch beside a frame's header.
const RECORD: usize = 32 * 1024 - 256;
/// The buffer for what comes in grows up to this, so that one for heartbeats stays small.
const INTAKE: Range<usize> = 1024..2 * BATCH;

/// Bytes, of which a range has yet to be passed on.
#[derive(Default)]
struct Pending {
    bytes: Vec<u8>,
    range: Range<usize>,
}

impl Pending {
    fn get(&self) -> &[u8] {
        &self.bytes[self.range.clone()]
    }

    fn make_room(&mut self, len: usize) {
        if self.bytes.len() < len {
            self.bytes.resize(len, 0);
        }
    }
}

pub(crate) struct Encrypted {
    stream: Box<dyn ByteStream>,
    cipher: Cipher,
    sealed: Pending,
    received: Pending,
    opened: Pending,
}

impl Encrypted {
    pub fn new(stream: Box<dyn ByteStream>, cipher: Cipher) -> Self {
        Self {
            stream,
            cipher,
            sealed: Pending::default(),
            received: Pending::default(),
            opened: Pending::default(),
        }
    }

    fn seal(&mut self, plain: &[u8]) {
        let record = self.sealed.range.end..self.sealed.range.end + plain.len() + OVERHEAD;
        self.sealed.make_room(record.end);
        self.sealed.range.end = record.end;
        (self.cipher.seal(plain, &mut self.sealed.bytes[record])).expect("it is short enough");
    }

    /// Fails unless the stream takes all that has been sealed. A broken one swallows it.
    fn flush(&mut self) -> Result<()> {
        while !self.sealed.range.is_empty() {
            match self.stream.write(&[IoSlice::new(self.sealed.get())], false) {
                Ok(count) => self.sealed.range.start += count,
                Err(errno) if super::is_passing(errno) => return Err(errno),
                Err(_) => break,
            }
        }
        self.sealed.range = 0..0;
        Ok(())
    }

    /// The length of the next record, if all of it has come.
    fn whole_record(&self) -> Option<usize> {
        let received = self.received.get();
        let len = PREFIX + usize::from(u16::from_le_bytes(*received.first_chunk()?));
        (len <= received.len()).then_some(len)
    }

    fn open(&mut self, len: usize) -> Result<()> {
        let message = &self.received.get()[PREFIX..len];
        let plain = self.cipher.open(message, &mut self.opened.bytes);
        self.opened.range = 0..plain.map_err(|_| Errno::BADMSG)?.len();
        self.received.range.start += len;
        Ok(())
    }

    /// Says whether more may be waiting. It is `None` at the stream's end.
    fn receive(&mut self) -> Result<Option<bool>> {
        let Pending { bytes, range } = &mut self.received;
        if range.end == bytes.len() {
            bytes.resize((4 * bytes.len()).clamp(INTAKE.start, INTAKE.end), 0);
        }
        if range.start > 0 {
            bytes.copy_within(range.clone(), 0);
            *range = 0..range.len();
        }
        let room = &mut bytes[range.end..];
        let count = (self.stream).read(&mut [IoSliceMut::new(&mut []), IoSliceMut::new(room)])?;
        range.end += count;
        Ok((count > 0).then_some(range.end == bytes.len()))
    }

    /// Adds to `count` as it goes, so that bytes which came before an error are not lost.
    fn fill(&mut self, room: &mut [IoSliceMut<'_>], count: &mut usize) -> Result<()> {
        // A reader that goes on until nothing is held must come to an end.
        let mut may_receive = !self.holds_input();
        for mut part in room.iter_mut().map(|part| &mut part[..]) {
            while !part.is_empty() {
                let len = part.len().min(self.opened.range.len());
                if len > 0 {
                    let (target, rest) = part.split_at_mut(len);
                    crate::copy::copy_slice(&self.opened.get()[..len], target);
                    self.opened.range.start += len;
                    (part, *count) = (rest, *count + len);
                } else if let Some(len) = self.whole_record() {
                    self.open(len)?;
                } else if !may_receive {
                    return Err(Errno::AGAIN);
                } else if let Some(has_more) = self.receive()? {
                    may_receive = has_more;
                } else {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

impl AsFd for Encrypted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl ByteStream for Encrypted {
    fn read(&mut self, room: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let mut count = 0;
        match self.fill(room, &mut count) {
            Err(errno) if count == 0 => Err(errno),
            _ => Ok(count),
        }
    }

    fn write(&mut self, parts: &[IoSlice<'_>], _has_more: bool) -> Result<usize> {
        self.flush()?;
        let mut count = 0;
        for plain in parts.iter().flat_map(|part| part.chunks(RECORD)) {
            let is_full = self.sealed.range.end + plain.len() + OVERHEAD > BATCH;
            if is_full && self.flush().is_err() {
                return Ok(count);
            }
            self.seal(plain);
            count += plain.len();
        }
        // What the stream does not take is held.
        let _ = self.flush();
        Ok(count)
    }

    fn holds_input(&self) -> bool {
        !self.opened.range.is_empty() || self.whole_record().is_some()
    }

    fn holds_output(&self) -> bool {
        !self.sealed.range.is_empty()
    }

    fn watch(&self, wants_room: bool, each: Watch<'_>) {
        self.stream.watch(wants_room, each);
    }

    fn service(&mut self, now: Instant) {
        self.stream.service(now);
    }

    fn count(&self, stats: &mut ConnectionStats) {
        self.stream.count(stats);
    }
}
