//! Whoever sits between two set-ups, and sees or changes all that they say.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use cm_endpoint::{Connection, Endpoint, Incarnation, Result, Setup};

use crate::support::{PATIENCE, loopback, sleep_on};

/// A set-up, and the far end of its socket.
pub type Leg = (Setup, TcpStream);

pub fn dialling(endpoint: &Endpoint, wanted: Option<Incarnation>) -> Leg {
    let front = TcpListener::bind(loopback()).unwrap();
    let dial = endpoint.dial_once(front.local_addr().unwrap(), wanted);
    let mut dial = dial.unwrap();
    assert!(dial.progress().is_pending());
    (dial, front.accept().unwrap().0)
}

pub fn accepting(endpoint: &Endpoint) -> Leg {
    let listener = endpoint.listen(loopback()).unwrap();
    let socket = TcpStream::connect(listener.local_address()).unwrap();
    assert!(sleep_on(&[listener.as_fd()], Instant::now() + PATIENCE));
    (listener.try_accept().unwrap().unwrap(), socket)
}

/// How one leg ended.
pub struct Relayed {
    pub result: Result<Connection>,
    pub was_authenticated: bool,
    pub said: Vec<u8>,
    pub socket: TcpStream,
}

/// Passes each leg's bytes to the next, or back to itself if it is alone, until all have ended.
/// `meddle` first gets the leg's index and all that it has said, and may change what is new.
pub fn relay<const N: usize>(
    mut legs: [Leg; N],
    mut meddle: impl FnMut(usize, &mut [u8]),
) -> [Relayed; N] {
    let deadline = Instant::now() + PATIENCE;
    let (mut results, mut said) = ([const { None }; N], [const { Vec::new() }; N]);
    for (_, socket) in &legs {
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
    }
    while results.iter().any(Option::is_none) {
        assert!(Instant::now() < deadline, "a set-up hangs");
        std::thread::sleep(Duration::from_micros(200));
        for from in 0..N {
            if let (None, Poll::Ready(ended)) = (&results[from], legs[from].0.progress()) {
                results[from] = Some(ended);
            }
            let (old, mut to) = (said[from].len(), &legs[(from + 1) % N].1);
            let read = (&legs[from].1).read_to_end(&mut said[from]);
            meddle(from, &mut said[from]);
            // The other leg may have hung up.
            let _ = to.write_all(&said[from][old..]);
            if !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                let _ = to.shutdown(Shutdown::Write);
            }
        }
    }
    let mut endings = results.into_iter().flatten().zip(said);
    legs.map(|(setup, socket)| {
        let (result, said) = endings.next().unwrap();
        Relayed {
            result,
            was_authenticated: setup.is_authenticated(),
            said,
            socket,
        }
    })
}
