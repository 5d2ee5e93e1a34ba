//! The user's code that a node runs: wakers, fences, and the destructors of adopted memory.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};

use mr_registry::Fence;
use tensor_transport::{
    DType, ErrorKind, Health, Layout, Link, Node, Operation, Publication, Tensor,
};

use crate::support::*;

/// Calls the node as it is dropped, and then says so.
struct Owner(Vec<u8>, Node, mpsc::Sender<()>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.1.peers();
        self.2.send(()).unwrap();
    }
}

#[test]
fn an_owners_destructor_may_call_the_node() {
    let ways: [fn(&Node, &Node, Tensor); 5] = [
        |a, b, tensor| {
            drop(a.send(b.peer(), "x", tensor));
            b.recv(a.peer(), "x").wait().unwrap();
        },
        // The lease outlives the operation, until the peer releases it.
        |a, b, tensor| drop(a.send(b.peer(), "x", tensor).cancel()),
        |a, _, tensor| drop(a.export(tensor)),
        |a, _, tensor| {
            a.publish("x", Publication::new().tensor("w", tensor))
                .unwrap();
            a.publish("x", Publication::new()).unwrap();
        },
        |a, _, tensor| {
            a.publish("x", Publication::new().tensor("w", tensor))
                .unwrap();
            a.close().unwrap();
        },
    ];
    for way in ways {
        let ((a, b), (tell, dropped)) = (pair(Link::Tcp), mpsc::channel());
        let buffer = a
            .pool()
            .registry()
            .adopt_read_only(Owner(vec![1; LARGE], a.clone(), tell));
        let tensor = Tensor::from_buffer(buffer, Layout::new(DType::U8, [LARGE]).unwrap()).unwrap();
        let nodes = (a.clone(), b.clone());
        std::thread::spawn(move || way(&nodes.0, &nodes.1, tensor));
        dropped.recv_timeout(PATIENCE).unwrap();
    }
}

/// Tells when it is woken, and panics if nobody listens.
struct Tell(mpsc::Sender<()>);

impl Wake for Tell {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

fn poll_with<T>(operation: &mut Operation<T>, tell: mpsc::Sender<()>) {
    let waker = Waker::from(Arc::new(Tell(tell)));
    assert!(
        Pin::new(operation)
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
}

#[test]
fn only_the_latest_waker_is_woken() {
    let ((a, b), (tell, woken)) = (pair(Link::Tcp), mpsc::channel());
    let mut notice = a.next_notice();
    (0..3).for_each(|_| poll_with(&mut notice, tell.clone()));
    drop(tell);
    b.notify(a.peer(), b"").wait().unwrap();
    assert_eq!(woken.iter().count(), 1);
}

#[test]
fn a_waker_that_panics_leaves_the_node_running() {
    let (a, b) = pair(Link::Tcp);
    let mut notice = a.next_notice();
    poll_with(&mut notice, mpsc::channel().0);
    b.notify(a.peer(), b"").wait().unwrap();
    eventually(|| notice.is_finished());
    assert!(matches!(
        b.check(a.peer(), PATIENCE).wait().unwrap(),
        Health::Alive
    ));
    assert_fails!(a.next_notice().timeout(BRIEF).wait(), ErrorKind::Timeout(_));
}

/// Passed once it is open. If it is faulty, it panics the first time that it is found so.
struct Door {
    is_open: Arc<AtomicBool>,
    is_faulty: AtomicBool,
}

impl Fence for Door {
    fn is_passed(&self) -> mr_registry::Result<bool> {
        let is_open = self.is_open.load(SeqCst);
        assert!(!(is_open && self.is_faulty.swap(false, SeqCst)));
        Ok(is_open)
    }

    fn wait(&self) -> mr_registry::Result<()> {
        eventually(|| self.is_open.load(SeqCst));
        Ok(())
    }
}

#[test]
fn a_fence_that_panics_fails_only_its_own_operation() {
    let ((a, b), is_open) = (pair(Link::Tcp), Arc::new(AtomicBool::new(false)));
    let [first, faulty, last] = [(1u8, false), (2, true), (3, false)].map(|(value, is_faulty)| {
        let door = Door {
            is_open: is_open.clone(),
            is_faulty: is_faulty.into(),
        };
        let mut tensor = a.zeros::<u8>([1]).unwrap();
        tensor.as_mut_slice::<u8>().unwrap()[0] = value;
        a.send(b.peer(), "x", tensor.after(door))
    });
    is_open.store(true, SeqCst);
    assert_fails!(faulty.wait(), ErrorKind::FencePanicked);
    for (sending, value) in [(first, 1), (last, 3)] {
        let received = b.recv(a.peer(), "x").wait().unwrap();
        assert_eq!(received.to_vec::<u8>().unwrap(), [value]);
        sending.wait().unwrap();
    }
}

#[test]
fn a_dropped_tensors_fence_that_panics_leaves_the_node_running() {
    let ((a, b), is_open) = (pair(Link::Tcp), Arc::new(AtomicBool::new(false)));
    let door = Door {
        is_open: is_open.clone(),
        is_faulty: true.into(),
    };
    drop(a.zeros::<u8>([1]).unwrap().after(door));
    is_open.store(true, SeqCst);
    // A node's own thread asks the fence, and then drops it.
    eventually(|| Arc::strong_count(&is_open) == 1);
    assert!(matches!(
        b.check(a.peer(), PATIENCE).wait().unwrap(),
        Health::Alive
    ));
}

/// Passed once the operation has finished.
struct After(Operation<tensor_transport::Notice>);

impl Fence for After {
    fn is_passed(&self) -> mr_registry::Result<bool> {
        Ok(self.0.is_finished())
    }

    fn wait(&self) -> mr_registry::Result<()> {
        eventually(|| self.0.is_finished());
        Ok(())
    }
}

#[test]
fn a_fence_may_call_the_node() {
    let ((a, b), (tell, done)) = (pair(Link::Tcp), mpsc::channel());
    std::thread::spawn(move || {
        let fenced = patterned(&a, SMALL, 1).after(After(a.next_notice()));
        let sends = [fenced, patterned(&a, SMALL, 2)].map(|it| a.send(b.peer(), "x", it));
        let first = b.recv(a.peer(), "x");
        sync(&a, &b);
        assert!(!first.is_finished());
        b.notify(a.peer(), b"").wait().unwrap();
        assert_pattern(&first.wait().unwrap(), SMALL, 1);
        assert_pattern(&b.recv(a.peer(), "x").wait().unwrap(), SMALL, 2);
        tell.send(sends.map(|send| send.wait().is_ok())).unwrap();
    });
    assert_eq!(done.recv_timeout(PATIENCE), Ok([true; 2]));
}
