//! Many callers that never prove the key.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorverbs::tensor_transport::limits::UNAUTHENTICATED_CALLERS;
use tensorverbs::{Link, Node, NodeBuilder};

use super::{assert_works, call, master, relay};
use crate::support::{Job, eventually};

fn limit_open_files(count: u64) {
    let limit = Rlimit {
        current: Some(count),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
}

/// Some say nothing, some stop within the handshake, and some speak another protocol.
fn crowd(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let mut opening = [0; 40];
    call(address).read_exact(&mut opening).unwrap();
    let speeches = [&[][..], &opening[..3], &opening, b"GET / HTTP/1.1\r\n\r\n"];
    let caller = |speech: &[u8]| {
        let mut caller = TcpStream::connect(address).unwrap();
        caller.write_all(speech).unwrap();
        caller
    };
    speeches
        .into_iter()
        .cycle()
        .take(count)
        .map(caller)
        .collect()
}

fn node() -> Node {
    let builder = NodeBuilder::from_env().unwrap();
    builder.bind([127, 0, 0, 1].into()).build().unwrap()
}

/// A caller may take 90 s over its handshake here, and a member must be through long before.
#[test]
fn a_crowd_keeps_no_member_out_and_leaves_descriptors_to_the_program() {
    let job = Job::new(Link::Shm, 2).env("TENSORVERBS_TIMEOUT", "45");
    job.run_unjoined(|rank| {
        let _at_the_join = (rank == 1).then(|| crowd(master(), 200));
        if rank == 0 {
            limit_open_files(64);
        }
        let group = tensorverbs::join_from_env().unwrap();
        let first = group.peer(0).unwrap();
        let _at_the_node = (rank == 1).then(|| {
            let (crowd, newcomer) = (crowd(first.address().unwrap(), 200), node());
            newcomer.notify(first, b"").wait().unwrap();
            assert_eq!(newcomer.report(first).unwrap().link, Link::Shm);
            crowd
        });
        assert_works(&group);
        let _files = [(); 16].map(|()| File::open("/dev/null").unwrap());
        assert_works(&group);
    });
}

#[test]
fn a_node_holds_no_more_unproven_callers_than_the_limit() {
    Job::new(Link::Tcp, 1).run_unjoined(|_| {
        limit_open_files(4096);
        let node = node();
        let callers = crowd(node.peer().address().unwrap(), 2 * UNAUTHENTICATED_CALLERS);
        let is_held = |mut caller: &TcpStream| {
            caller.set_nonblocking(true).unwrap();
            let read = caller.read_to_end(&mut Vec::new());
            read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        let held = || callers.iter().filter(|caller| is_held(caller)).count();
        eventually(|| held() <= UNAUTHENTICATED_CALLERS);
        assert!(held() > UNAUTHENTICATED_CALLERS / 2);
        assert!(node.peers().is_empty() && node.last_refusal().is_none());
    });
}

#[test]
fn a_member_that_is_pushed_out_dials_again() {
    Job::new(Link::Tcp, 1).run_unjoined(|_| {
        let (dialer, acceptor) = (node(), node());
        let front = TcpListener::bind("127.0.0.1:0").unwrap();
        let connecting = dialer.connect(front.local_addr().unwrap());
        for caller in front.incoming().take(3) {
            thread::sleep(Duration::from_millis(20));
            drop(caller);
        }
        let address = acceptor.peer().address().unwrap();
        relay(front, move || address, 0);
        assert_eq!(connecting.wait().unwrap(), acceptor.peer());
    });
}
