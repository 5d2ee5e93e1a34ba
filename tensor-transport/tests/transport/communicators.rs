//! Messages and exposed memory among the ranks of a communicator.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tensor_transport::communicator::{Access, Communicator, Task};
use tensor_transport::{ErrorKind, Fence, Link, Node, Piece};

use crate::support::*;

on_every_link!(simulated too: messages_and_leases_go_round_a_ring);

fn members<const N: usize>(nodes: [Node; N]) -> [Communicator; N] {
    let peers = Vec::from_iter(nodes.iter().map(Node::peer));
    nodes.map(|node| node.communicator(7, peers.clone()).unwrap())
}

fn messages_and_leases_go_round_a_ring(link: Link) {
    let member = |communicator: &Communicator| {
        let (rank, node) = (communicator.rank(), communicator.node());
        let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
        let (own, mut copy) = (pattern(LARGE, rank), vec![0u8; LARGE]);
        let work = async {
            communicator.send(next, 1, &[rank as u8], b"one").await?;
            communicator.send(next, 2, &[], b"two").await?;
            assert_eq!(
                communicator.recv(previous, 2, <[u8]>::to_vec).await?,
                b"two"
            );
            let message = communicator.recv(previous, 1, <[u8]>::to_vec).await?;
            assert_eq!(message, [&[previous as u8][..], b"one"].concat());

            // SAFETY: both vectors outlive the exposure and the read, and nothing else uses them.
            let exposed = unsafe {
                communicator.expose(next, 1, node.span(own.as_ptr(), LARGE), Access::Read)
            }
            .await?;
            let window = communicator.attach(previous, 1).await?;
            // SAFETY: as above.
            unsafe {
                window.read(
                    node.span(copy.as_mut_ptr(), LARGE),
                    &[Piece::new(0, 0, LARGE)],
                )
            }
            .await?;
            window.release()?;
            exposed.await
        };
        communicator.run("ring", &"ring", work).unwrap();
        assert_bytes(&copy, LARGE, previous);
    };
    let communicators = members([(); 3].map(|()| node(link)));
    std::thread::scope(|scope| {
        communicators
            .iter()
            .for_each(|communicator| drop(scope.spawn(|| member(communicator))))
    });
}

#[test]
fn a_timeout_names_the_rank_and_poisons_every_member() {
    let [first, _silent, third] = members([
        node(Link::Shm).with_timeout(BRIEF),
        node(Link::Shm),
        node(Link::Shm),
    ]);
    let await_message = |communicator: &Communicator, from| {
        communicator.run("gather", &"gather", communicator.recv(from, 0, |_| ()))
    };
    assert_eq!(
        assert_fails!(await_message(&first, 1), ErrorKind::Timeout(_)).rank(),
        Some(1)
    );
    for communicator in [&third, &first] {
        let error = assert_fails!(await_message(communicator, 0), ErrorKind::Poisoned(_));
        assert_eq!(error.rank(), Some(1));
        assert!(
            error.to_string().contains("on rank 0, gather with rank 1"),
            "{error}"
        );
    }
}

#[test]
fn a_member_that_leaves_is_missed_after_its_last_message() {
    let [stays, leaves] = members([node(Link::Tcp), node(Link::Tcp)]);
    let alive = leaves.node().clone();
    leaves
        .run("send", &"send", leaves.send(0, 0, &[], b"last"))
        .unwrap();
    drop(leaves);
    let message = stays.run("recv", &"recv", stays.recv(1, 0, <[u8]>::to_vec));
    assert_eq!(message.unwrap(), b"last");
    assert_fails!(
        stays.run("recv", &"recv", stays.recv(1, 0, |_| ())),
        ErrorKind::Left
    );
    assert_fails!(
        alive.communicator(7, vec![alive.peer()]),
        ErrorKind::Duplicate { .. }
    );
}

/// A future that knows nothing of the node. Another thread ends it, once it is pending.
async fn woken_by_a_thread() {
    let (mut has_spawned, is_over) = (false, Arc::new(AtomicBool::new(false)));
    poll_fn(|context| {
        if !std::mem::replace(&mut has_spawned, true) {
            let (waker, is_over) = (context.waker().clone(), is_over.clone());
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(20));
                is_over.store(true, SeqCst);
                waker.wake();
            });
        }
        match is_over.load(SeqCst) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    })
    .await
}

#[test]
fn any_future_works_in_a_blocking_call_and_in_a_task() {
    let [own, _other] = members([node(Link::Shm), node(Link::Shm)]);
    let (own, elsewhere) = (Arc::new(own), node(Link::Tcp));
    let work = |own: Arc<Communicator>, elsewhere: Node| async move {
        woken_by_a_thread().await;
        let sending = own.node().notify(own.member(1), b"of this node");
        let foreign = elsewhere.notify(elsewhere.peer(), b"of another node");
        sending.await.and(foreign.await).unwrap();
    };
    own.block_on(work(own.clone(), elsewhere.clone())).unwrap();

    let (tell, ended) = std::sync::mpsc::channel();
    let spawned = work(own.clone(), elsewhere);
    let task = Task::new(own, async move {
        spawned.await;
        tell.send(()).unwrap();
    });
    task.resume();
    ended.recv_timeout(Duration::from_secs(60)).unwrap();
}

#[test]
fn a_blocking_call_waits_for_a_fence() {
    struct Until(Instant);

    impl Fence for Until {
        fn is_passed(&self) -> mr_registry::Result<bool> {
            Ok(Instant::now() >= self.0)
        }
    }

    let [own, _other] = members([node(Link::Shm), node(Link::Shm)]);
    let due = Instant::now() + Duration::from_millis(20);
    let tensor = own.node().zeros::<u8>([1]).unwrap().after(Until(due));
    (own.run("fence", &"fence", own.fences_passed(&tensor))).unwrap();
    // The watchdog's first tick, which would also poll it, comes later than this.
    assert!((due..due + own.timeout() / 50).contains(&Instant::now()));
}

#[tokio::test]
async fn a_collective_runs_on_another_executor() {
    let [first, second] = members([node(Link::Tcp), node(Link::Tcp)]);
    let swap = async |own: &Communicator| {
        let other = 1 - own.rank();
        let work = async {
            own.send(other, 0, &[own.rank() as u8], &[]).await?;
            own.recv(other, 0, |message| message[0]).await
        };
        own.supervise("swap", &"swap", None, work).await.unwrap()
    };
    assert_eq!(tokio::join!(swap(&first), swap(&second)), (1, 0));
}

#[test]
fn a_collective_that_is_dropped_halfway_fails_the_next_on_every_rank() {
    let [own, other] = members([node(Link::Shm), node(Link::Shm)]);
    let mut first = Box::pin(own.supervise("first", &"first", None, own.recv(1, 0, |_| ())));
    let polled = first.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending());
    drop(first);
    let heard = other.block_on(other.recv(0, 0, |_| ())).unwrap();
    assert_fails!(heard, ErrorKind::Left);
    let second = own.run("second", &"second", own.recv(1, 0, |_| ()));
    assert_fails!(second, ErrorKind::Poisoned(_));
}

#[tokio::test]
async fn two_collectives_at_once_both_fail() {
    let [own, _other] = members([node(Link::Shm), node(Link::Shm)]);
    let call = || own.supervise("a call", &"a call", None, own.recv(1, 0, |_| ()));
    let (first, second) = tokio::join!(call(), call());
    for outcome in [first, second] {
        assert!(outcome.unwrap_err().to_string().contains("beside another"));
    }
}

#[test]
fn a_member_may_be_listed_only_once() {
    let own = node(Link::Shm);
    assert_fails!(
        own.communicator(7, vec![own.peer(); 2]),
        ErrorKind::Duplicate { .. }
    );
}
