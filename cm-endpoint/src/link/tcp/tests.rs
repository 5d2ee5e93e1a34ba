//! The link over a stream that is not a bare socket.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::{io, thread};

use super::*;
use crate::cipher::Cipher;

/// A bulk body that is not gathered.
const LONG: usize = 40_000;

/// Inverts each byte, as a cipher would change it, and writes at most seven at a time.
struct Inverting(OwnedFd);

impl AsFd for Inverting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl ByteStream for Inverting {
    fn read(&mut self, room: &mut [IoSliceMut<'_>]) -> rustix::io::Result<usize> {
        let count = self.0.read(room)?;
        let bytes = room.iter_mut().flat_map(|part| part.iter_mut());
        bytes.take(count).for_each(|byte| *byte = !*byte);
        Ok(count)
    }

    fn write(&mut self, parts: &[IoSlice<'_>], has_more: bool) -> rustix::io::Result<usize> {
        let bytes = parts.iter().flat_map(|part| part.iter());
        let bytes = Vec::from_iter(bytes.take(7).map(|byte| !byte));
        self.0.write(&[IoSlice::new(&bytes)], has_more)
    }
}

fn pair() -> [TcpLink; 2] {
    pair_of(Inverting)
}

fn pair_of<S: ByteStream + 'static>(mut stream: impl FnMut(OwnedFd) -> S) -> [TcpLink; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        TcpLink::new(Box::new(stream(socket.into())))
    })
}

/// Keeps the body of each frame, and takes a release for the end of what is borrowed.
#[derive(Default)]
struct Bodies {
    whole: Vec<Vec<u8>>,
    bulk: Vec<u8>,
}

impl FrameHandler for Bodies {
    fn frame(&mut self, _: &Header, body: &[u8]) -> Result<()> {
        self.whole.push(body.into());
        Ok(())
    }

    fn destination(&mut self, header: &Header) -> Result<Option<*mut u8>> {
        self.bulk.resize(header.body_len(), 0);
        Ok(Some(self.bulk.as_mut_ptr()))
    }

    fn placed(&mut self, _: &Header) -> Result<()> {
        self.whole.push(std::mem::take(&mut self.bulk));
        Ok(())
    }

    fn ends_borrow(&self, header: &Header) -> bool {
        matches!(header.kind(), Ok(Kind::Release))
    }
}

fn deliver(from: &mut dyn Transport, to: &mut dyn Transport) -> Vec<Vec<u8>> {
    let mut bodies = Bodies::default();
    while from.poll(&mut Bodies::default()).unwrap() | to.poll(&mut bodies).unwrap() {}
    bodies.whole
}

#[test]
fn frames_pass_through_a_stream_that_changes_and_cuts_them() {
    let ([mut a, mut b], bulk) = (pair(), Vec::from_iter((0..=250).cycle().take(LONG)));
    assert!(!a.can_send_pages());
    assert!(a.try_send(&Header::new(Kind::Message, 0, 0, 5), [b"he", b"llo"]));
    assert_eq!(deliver(&mut a, &mut b), [b"hello"]);
    // SAFETY: the bytes outlive their delivery.
    assert!(unsafe { a.try_send_bulk(&Header::new(Kind::ReadData, 0, 0, LONG), &bulk) });
    assert_eq!(deliver(&mut a, &mut b), [bulk]);
    assert!(b.take_heard() && !b.take_heard());
}

#[test]
fn a_frame_that_ends_a_borrow_leaves_the_buffer_free() {
    let ([mut a, mut b], mut bulk) = (pair(), vec![1; LONG]);
    // SAFETY: the bytes change only once the link has stopped borrowing them.
    assert!(unsafe { a.try_send_bulk(&Header::new(Kind::ReadData, 0, 0, LONG), &bulk) });
    for (kind, still_borrows) in [(Kind::Message, true), (Kind::Release, false)] {
        assert!(b.try_send(&Header::new(kind, 0, 0, 0), NO_BODY));
        while b.flush() {}
        assert!(a.receive(&mut Bodies::default()).unwrap());
        assert_eq!(a.is_borrowing(), still_borrows);
    }
    bulk.fill(2);
    assert_eq!(deliver(&mut a, &mut b), [[1; LONG]]);
}

/// Tells the length of each read and write.
struct Counting(OwnedFd, mpsc::Sender<usize>);

impl AsFd for Counting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl ByteStream for Counting {
    fn read(&mut self, room: &mut [IoSliceMut<'_>]) -> rustix::io::Result<usize> {
        self.0
            .read(room)
            .inspect(|&count| self.1.send(count).unwrap())
    }

    fn write(&mut self, parts: &[IoSlice<'_>], has_more: bool) -> rustix::io::Result<usize> {
        self.0
            .write(parts, has_more)
            .inspect(|&count| self.1.send(count).unwrap())
    }
}

#[test]
fn short_pieces_share_their_system_calls_and_keep_their_order() {
    let calls = [(); 2].map(|()| mpsc::channel());
    let mut counters = calls.iter().map(|(tell, _)| tell.clone());
    let [mut a, mut b] = pair_of(|socket| Counting(socket, counters.next().unwrap()));
    let piece = |index: usize| vec![index as u8; if index == 1500 { LONG } else { 512 }];
    let (pieces, mut bodies) = (Vec::from_iter((0..2000).map(piece)), Bodies::default());
    for piece in &pieces {
        let header = Header::new(Kind::WriteData, 0, 0, piece.len());
        a.set_cork(true);
        // SAFETY: the bytes outlive their delivery.
        while !unsafe { a.try_send_bulk(&header, piece) } {
            b.poll(&mut bodies).unwrap();
            a.flush();
        }
    }
    while a.flush() | b.poll(&mut bodies).unwrap() {}
    assert!(bodies.whole == pieces);
    let calls = calls.map(|(_, told)| told.try_iter().count());
    assert!(calls.iter().all(|&it| it < 50), "{calls:?}");
}

#[test]
fn a_long_encrypted_frame_goes_in_writes_that_nearly_fill_two_packets() {
    let ((tell, told), [cipher, _]) = (mpsc::channel(), Cipher::pair());
    // A socket that blocks takes each write whole.
    let (near, mut far) = UnixStream::pair().unwrap();
    let draining = thread::spawn(move || io::copy(&mut far, &mut io::sink()));
    let stream = Counting(near.into(), tell);
    let frame = [&[1; 64][..], &vec![2; 1 << 20]];
    let count = Encrypted::new(Box::new(stream), cipher).write(&frame.map(IoSlice::new), false);
    assert_eq!(count, Ok(64 + (1 << 20)));
    draining.join().unwrap().unwrap();
    let writes = Vec::from_iter(told);
    assert_eq!(writes.len(), 9);
    assert!(
        writes[..8]
            .iter()
            .all(|it| (130_000..=130_320).contains(it))
    );
}
