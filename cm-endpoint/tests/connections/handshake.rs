//! Who may connect, over which link, and how a set-up fails.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use cm_endpoint::{Config, Connection, Endpoint, Error, Link, Listener, Result, Secret};

use crate::support::{
    End, PATIENCE, Way, answer, config, connect, endpoint, finish, loopback, pair_with,
    try_connect, until,
};

on_every_link!(
    simulated too:
    crossing_dials_make_one_connection,
    an_endpoint_can_dial_its_own_listener,
    a_cut_at_any_byte_fails_both_ends,
);

fn errors(dialer: Config, acceptor: Config) -> [Error; 2] {
    try_connect(&endpoint(dialer), &endpoint(acceptor)).map(Result::unwrap_err)
}

#[test]
fn each_end_learns_who_the_other_is() {
    let (dialer, acceptor) = (endpoint(config()), endpoint(config()));
    dialer.advertise("0.0.0.0:4321".parse().unwrap());
    let [a, b] = connect(&dialer, &acceptor);
    assert_eq!(a.peer().incarnation(), acceptor.incarnation());
    assert_eq!(b.peer().incarnation(), dialer.incarnation());
    assert_eq!(b.peer().address(), "127.0.0.1:4321".parse().ok());
    assert_eq!(a.peer().address(), b.peer().local_address());
    assert!(a.peer().is_on_this_host());
}

#[test]
fn auto_picks_shared_memory_unless_either_end_names_a_link() {
    assert_eq!(pair_with(config()).map(|end| end.link()), [Link::Shm; 2]);
    let (any, tcp) = (endpoint(config()), endpoint(config().link(Link::Tcp)));
    for ends in [connect(&any, &tcp), connect(&tcp, &any)] {
        for end in ends {
            assert_eq!(end.link(), Link::Tcp);
            assert!(end.reason().contains("tcp was asked for"));
        }
    }
}

#[test]
fn ends_that_name_different_links_both_fail() {
    for error in errors(config().link(Link::Tcp), config().link(Link::Shm)) {
        assert!(matches!(&error, Error::NoLink(why) if why.contains("tcp") && why.contains("shm")));
    }
}

#[test]
fn a_link_that_was_named_is_never_replaced() {
    let absent = cm_endpoint::RdmaConfig::default().nics(["no_such_nic"]);
    for error in errors(config().link(Link::Rdma), config().rdma(absent)) {
        assert!(matches!(&error, Error::NoLink(why) if why.contains("not rdma")));
    }
}

#[test]
fn a_wrong_key_or_job_is_refused_at_both_ends() {
    let stranger = Config::new(Secret::new("another key"));
    for wrong in [stranger, config().job("another job")] {
        for error in [errors(wrong.clone(), config()), errors(config(), wrong)].concat() {
            assert!(matches!(error, Error::NotAMember), "{error}");
        }
    }
}

#[test]
fn what_is_not_a_peer_is_told_apart() {
    let listener = endpoint(config().peer_timeout(Duration::from_millis(200)))
        .listen(loopback())
        .unwrap();
    let refusal = |bytes: &[u8]| {
        let mut caller = TcpStream::connect(listener.local_address()).unwrap();
        caller.write_all(bytes).unwrap();
        listener.accept(Instant::now() + PATIENCE).unwrap_err()
    };
    assert!(matches!(refusal(b"GET / HTTP/1.1\r\n"), Error::Protocol(_)));
    let newer = refusal(b"TVERBS\x09\x00");
    assert!(matches!(newer, Error::Version { theirs: 9, .. }));
    assert!(matches!(refusal(b""), Error::SetupTimeout(_)));
    assert!(listener.accept(Instant::now()).unwrap().is_none());
}

#[test]
fn a_taken_port_and_a_closed_one_are_named() {
    let endpoint = endpoint(config());
    let listener = endpoint.listen(loopback()).unwrap();
    let taken = listener.local_address();
    let error = endpoint.listen(taken).unwrap_err();
    assert!(matches!(error, Error::Listen { address, .. } if address == taken));

    // The port of a connected socket is ours, and nobody listens on it.
    let caller = TcpStream::connect(taken).unwrap();
    let closed = caller.local_addr().unwrap();
    let error = endpoint.dial(closed).unwrap().wait().unwrap_err();
    assert!(matches!(error, Error::Unreachable { address, .. } if address == closed));
}

#[test]
fn a_restarted_peer_is_not_taken_for_the_old_one() {
    let (dialer, old, new) = (endpoint(config()), endpoint(config()), endpoint(config()));
    let listener = old.listen(loopback()).unwrap();
    listener.close();
    let listener = new.listen(listener.local_address()).unwrap();
    let attempt = |expected: &Endpoint| {
        let dial = dialer.dial_once(listener.local_address(), Some(expected.incarnation()));
        let mut dial = dial.unwrap();
        let accept = answer(&mut dial, &listener);
        finish([dial, accept])
    };
    assert!(matches!(attempt(&old), [Err(Error::Restarted), Err(_)]));
    let first = attempt(&new);
    assert!(matches!(first, [Ok(_), Ok(_)]));
    assert!(matches!(attempt(&new), [Err(Error::Duplicate(_)), Err(_)]));
    drop(first);
    assert!(matches!(attempt(&new), [Ok(_), Ok(_)]));
}

fn crossing_dials_make_one_connection(way: Way) {
    for _ in 0..if way == Way::RdmaCm { 2 } else { 100 } {
        let endpoints = [(); 2].map(|()| endpoint(way.config()));
        let listeners = (endpoints.each_ref()).map(|it| it.listen(loopback()).unwrap());
        let start = Barrier::new(2);
        let made = thread::scope(|scope| {
            let dial = |from: usize| {
                start.wait();
                let dial = endpoints[from].dial_once(listeners[1 - from].local_address(), None);
                dial.unwrap().wait()
            };
            let accept = |at: usize| accept(&listeners[at]);
            [
                scope.spawn(move || dial(0)),
                scope.spawn(move || accept(1)),
                scope.spawn(move || dial(1)),
                scope.spawn(move || accept(0)),
            ]
            .map(|thread| thread.join().unwrap())
        });
        match made {
            [Ok(_), Ok(_), Err(Error::Duplicate(_)), Err(_)]
            | [Err(Error::Duplicate(_)), Err(_), Ok(_), Ok(_)] => {}
            other => panic!("{other:?}"),
        }
    }
}

fn an_endpoint_can_dial_its_own_listener(way: Way) {
    let endpoint = endpoint(way.config());
    let listener = endpoint.listen(loopback()).unwrap();
    let mut dial = endpoint.dial_once(listener.local_address(), None).unwrap();
    let accept = answer(&mut dial, &listener);
    let [mut a, mut b] = finish([dial, accept]).map(|made| End::new(made.unwrap()));
    assert_eq!(a.peer().incarnation(), endpoint.incarnation());
    a.send(b"to myself", &[]).unwrap();
    until([&mut a, &mut b], |[_, b]| !b.seen.messages.is_empty());
    assert_eq!(b.seen.messages, [b"to myself"]);
}

fn accept(listener: &Listener) -> Result<Connection> {
    let accepted = listener.accept(Instant::now() + PATIENCE)?;
    Ok(accepted.expect("nobody dialled"))
}

/// Passes on at most `limits[0]` bytes from the dialer and `limits[1]` from the acceptor.
fn proxy(front: &TcpListener, to: SocketAddr, limits: [u64; 2]) {
    let sockets = [front.accept().unwrap().0, TcpStream::connect(to).unwrap()];
    let pass = |from: usize| {
        sockets[1 - from].set_nodelay(true).unwrap();
        let mut allowed = (&sockets[from]).take(limits[from]);
        let mut bytes = [0; 512];
        // An error is the other direction's cut.
        while let Ok(count @ 1..) = allowed.read(&mut bytes)
            && (&sockets[1 - from]).write_all(&bytes[..count]).is_ok()
        {}
        for socket in &sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| pass(0));
        pass(1);
    });
}

/// Sends one message, and returns those that came before the connection ended.
fn talk(made: Result<Connection>) -> Vec<Vec<u8>> {
    let (messages, error) = match made.map(End::new) {
        Err(error) => (Vec::new(), error),
        Ok(mut end) => {
            end.send(b"first frame", &[]).unwrap();
            until([&mut end], |[end]| end.error.is_some());
            (end.seen.messages, end.error.unwrap())
        }
    };
    // A timeout would mean that the cut went unnoticed.
    assert!(matches!(error, Error::Lost(_)), "{error}");
    messages
}

fn a_cut_at_any_byte_fails_both_ends(way: Way) {
    // Setting RDMA up is slow on an emulated host.
    let stride = if way == Way::RdmaCm { 5 } else { 1 };
    let front = TcpListener::bind(loopback()).unwrap();
    for side in [0, 1] {
        let (dialer, acceptor) = (endpoint(way.config()), endpoint(way.config()));
        let listener = acceptor.listen(loopback()).unwrap();
        let first_to_pass = (0..1000).step_by(stride).find(|&cut| {
            let mut limits = [u64::MAX; 2];
            limits[side] = cut;
            let heard = thread::scope(|scope| {
                scope.spawn(|| proxy(&front, listener.local_address(), limits));
                let accepting = scope.spawn(|| talk(accept(&listener)));
                let dialled = talk(dialer.dial(front.local_addr().unwrap()).unwrap().wait());
                [accepting.join().unwrap(), dialled]
            });
            assert!(heard.iter().flatten().all(|bytes| bytes == b"first frame"));
            !heard[side].is_empty()
        });
        // The nonce and the proof alone are 72 bytes.
        assert!(first_to_pass.unwrap() > 72);
    }
}
