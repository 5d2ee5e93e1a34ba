//! Peers in processes of their own, which exit, die, freeze and fork.

use std::time::Duration;

use tensor_transport::{
    Batch, ConnectionError, Descriptor, ErrorKind, ExportOptions, Health, Link, Node, Peer, Piece,
    Publication,
};

use crate::support::child::{Child, idle, when_child, when_child_with};
use crate::support::*;

on_every_link!(
    a_sender_that_closes_and_exits_loses_nothing,
    a_killed_peer_ends_all_that_it_was_part_of,
    a_sender_frozen_briefly_delivers_and_one_frozen_too_long_writes_nothing,
    a_frozen_peer_is_given_up_and_never_blocks_a_publisher,
    a_forked_child_leaves_its_parents_links_alone,
    a_forked_child_does_not_hide_its_parents_death,
    a_program_exits_with_its_own_status_whatever_is_pending,
    heap_memory_arrives_where_process_vm_readv_is_refused,
);

fn a_sender_that_closes_and_exits_loses_nothing(link: Link) {
    let len = 64 << 20;
    when_child(link, |node, parent| {
        drop(node.send(parent, "x", patterned(&node, len, 1)));
        node.close().unwrap();
    });
    let node = node(link);
    let mut child = Child::start(&node, link);
    std::thread::sleep(3 * BRIEF);
    assert_pattern(&node.recv(child.peer, "x").wait().unwrap(), len, 1);
    assert!(child.status().success());
}

fn a_killed_peer_ends_all_that_it_was_part_of(link: Link) {
    when_child(link, |node, parent| {
        let descriptor =
            Descriptor::from_bytes(node.next_notice().wait().unwrap().bytes()).unwrap();
        let remote = node.open(&descriptor).wait().unwrap();
        remote
            .write_from(
                Batch::new([Piece::new(0, 0, LARGE)]).notify(b"written"),
                &pattern(LARGE, 2),
            )
            .unwrap();
        idle(&node, parent);
    });
    let node = node(link);
    let mut child = Child::start(&node, link);
    let export = node
        .export_with(patterned(&node, LARGE, 1), ExportOptions::new().writable())
        .unwrap();
    node.notify(child.peer, &export.descriptor().to_bytes())
        .wait()
        .unwrap();
    node.next_notice().wait().unwrap();
    let pending = [
        node.recv(child.peer, "x"),
        node.send(child.peer, "x", patterned(&node, SMALL, 0)),
        node.send(child.peer, "y", patterned(&node, LARGE, 0)),
        node.write_paired(&[child.peer], "z", patterned(&node, SMALL, 0)),
    ];
    child.kill();
    let held = assert_fails!(
        export.released().wait(),
        ErrorKind::Connection(ConnectionError::Lost(_))
    );
    assert_pattern(&held.into_tensor().unwrap(), LARGE, 2);
    for operation in pending.into_iter().chain([node.recv(child.peer, "later")]) {
        let failure = assert_fails!(
            operation.wait(),
            ErrorKind::Connection(ConnectionError::Lost(_))
        );
        assert_eq!(failure.error().peer(), Some(child.peer));
    }
    assert!(matches!(
        node.check(child.peer, PATIENCE).wait().unwrap(),
        Health::Unreachable(_)
    ));
    assert_eq!(node.pool().stats().allocated_bytes, 0);
}

fn a_sender_frozen_briefly_delivers_and_one_frozen_too_long_writes_nothing(link: Link) {
    // Heap memory of this size is served by its owner on every link.
    let len = 200_000;
    when_child(link, |node, parent| {
        node.send_from(parent, "first", &pattern(len, 1)).unwrap();
        node.send_from(parent, "second", &pattern(len, 2))
            .unwrap_err();
    });
    let node = node(link);
    let mut child = Child::start(&node, link);
    let freeze_in_its_send = || {
        std::thread::sleep(3 * BRIEF);
        child.freeze();
    };
    freeze_in_its_send();
    let receiving = node.recv(child.peer, "first");
    assert!(matches!(
        node.check(child.peer, BRIEF).wait().unwrap(),
        Health::Unreachable(_)
    ));
    child.thaw();
    assert_pattern(&receiving.wait().unwrap(), len, 1);

    freeze_in_its_send();
    let mut buffer = vec![0u8; len];
    assert_fails!(
        node.with_timeout(BRIEF)
            .recv_slice(child.peer, "second", &mut buffer),
        ErrorKind::Timeout(_)
    );
    buffer.fill(0xAB);
    node.abort_peer(child.peer, "it was frozen");
    child.thaw();
    assert!(child.status().success());
    eventually(|| node.peers().is_empty());
    assert!(buffer == vec![0xAB; len]);
}

fn impatient(link: Link) -> Node {
    let peer_timeout = Duration::from_secs(if link == Link::Rdma { 8 } else { 2 });
    Node::builder(config(link).peer_timeout(peer_timeout))
        .bind(host(link))
        .timeout(PATIENCE)
        .build()
        .unwrap()
}

fn a_frozen_peer_is_given_up_and_never_blocks_a_publisher(link: Link) {
    when_child(link, |node, parent| {
        let version = node.latest(parent, "model").wait().unwrap();
        node.send_from(parent, "reading", &[0u8]).unwrap();
        while let Ok(tensor) = version.fetch("w").wait() {
            assert_pattern(&tensor, 4 << 20, 1);
        }
    });
    let node = impatient(link);
    let publish = |seed| {
        node.publish(
            "model",
            Publication::new().tensor("w", patterned(&node, 4 << 20, seed)),
        )
        .unwrap()
    };
    publish(1);
    let mut child = Child::start(&node, link);
    node.recv(child.peer, "reading").wait().unwrap();
    std::thread::sleep(BRIEF);
    child.freeze();
    assert_eq!([2, 3].map(publish), [2, 3]);
    assert_fails!(
        node.recv(child.peer, "x").wait(),
        ErrorKind::Connection(ConnectionError::Silent(_))
    );
    // These reuse the memory that the frozen reader was copying from.
    assert_eq!([4, 5].map(publish), [4, 5]);
    child.thaw();
    assert!(child.status().success());
}

fn fork(in_child: impl FnOnce() -> bool) -> i32 {
    // SAFETY: the child runs only `in_child`, and leaves without running exit handlers.
    match unsafe { libc::fork() } {
        // SAFETY: as above.
        0 => unsafe { libc::_exit(i32::from(!in_child())) },
        id => id,
    }
}

fn echo(node: &Node, peer: Peer) {
    node.send(peer, "echo", node.recv(peer, "call").wait().unwrap())
        .wait()
        .unwrap();
}

fn a_forked_child_leaves_its_parents_links_alone(link: Link) {
    when_child(link, |node, parent| {
        echo(&node, parent);
        let mut state = Some((
            node.recv(parent, "pending"),
            patterned(&node, LARGE, 5),
            node,
        ));
        let forked = fork(|| {
            state.take().is_some_and(|(_, mut tensor, node)| {
                tensor.as_bytes_mut().is_err() && node.send_from(parent, "x", &[1u8]).is_err()
            })
        });
        let mut status = 1;
        // SAFETY: `status` is valid, and the id is that of this process's child.
        let ended = unsafe { libc::waitpid(forked, &mut status, 0) };
        assert_eq!((ended, status), (forked, 0));
        let (pending, tensor, node) = state.unwrap();
        echo(&node, parent);
        pending.wait().unwrap();
        node.send(parent, "kept", tensor).wait().unwrap();
    });
    let node = node(link);
    let mut child = Child::start(&node, link);
    for seed in 0..2 {
        node.send_from(child.peer, "call", &pattern(LARGE, seed))
            .unwrap();
        assert_pattern(&node.recv(child.peer, "echo").wait().unwrap(), LARGE, seed);
    }
    node.send_from(child.peer, "pending", &[1u8]).unwrap();
    assert_pattern(&node.recv(child.peer, "kept").wait().unwrap(), LARGE, 5);
    assert!(child.status().success());
}

fn a_forked_child_does_not_hide_its_parents_death(link: Link) {
    when_child_with(builder(link), |node, parent| {
        let forked = fork(|| {
            std::thread::sleep(Duration::from_secs(60));
            true
        });
        node.send_from(parent, "forked", &[forked]).unwrap();
        idle(&node, parent);
    });
    let (node, mut forked) = (node(link), [0i32]);
    let mut child = Child::start(&node, link);
    node.recv_slice(child.peer, "forked", &mut forked).unwrap();
    let receiving = node.recv(child.peer, "x").timeout(Duration::from_secs(30));
    child.kill();
    let result = receiving.wait();
    let restarted = builder(link).listen(child.peer.address().unwrap()).build();
    // SAFETY: the id is that of the sleeping process that this test's child made.
    let killed = unsafe { libc::kill(forked[0], libc::SIGKILL) };
    assert_eq!(
        killed, 0,
        "the forked process should have outlived the wait"
    );
    assert_fails!(result, ErrorKind::Connection(ConnectionError::Lost(_)));
    restarted.expect("the port should be free");
}

fn a_program_exits_with_its_own_status_whatever_is_pending(link: Link) {
    when_child(link, |node, parent| {
        drop(node.send(parent, "unwanted", patterned(&node, LARGE, 0)));
        drop((node.recv(parent, "never"), node));
        std::process::exit(7);
    });
    let node = node(link);
    assert_eq!(Child::start(&node, link).status().code(), Some(7));
}

/// What a container's default profile does, for every thread of this process.
fn refuse_access_to_other_processes() {
    let instruction = |code: u32, k: i64, jt| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k: k as u32,
    };
    let equals = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(equals, libc::SYS_process_vm_readv, 2),
        instruction(equals, libc::SYS_process_vm_writev, 1),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW.into(), 0),
        instruction(
            libc::BPF_RET,
            (libc::SECCOMP_RET_ERRNO | libc::EPERM as u32).into(),
            0,
        ),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: `program` is valid for the call, and the read has no pieces.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                libc::SECCOMP_FILTER_FLAG_TSYNC,
                &program
            ),
            0
        );
        assert_eq!(
            libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0),
            -1
        );
    }
}

fn heap_memory_arrives_where_process_vm_readv_is_refused(link: Link) {
    let mut heap = vec![0u8; LARGE];
    when_child(link, |node, parent| {
        refuse_access_to_other_processes();
        node.recv_slice(parent, "call", &mut heap).unwrap();
        node.send_from(parent, "echo", &heap).unwrap();
    });
    let node = node(link);
    let mut child = Child::start(&node, link);
    node.send_from(child.peer, "call", &pattern(LARGE, 1))
        .unwrap();
    node.recv_slice(child.peer, "echo", &mut heap).unwrap();
    assert_bytes(&heap, LARGE, 1);
    assert!(child.status().success());
}

#[test]
fn signals_do_not_disturb_a_wait_and_waiting_takes_little_cpu() {
    extern "C" fn ignore(_: i32) {}
    when_child(Link::Shm, |node, parent| {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGUSR1, ignore as extern "C" fn(i32) as usize) };
        let wakeups = || {
            // SAFETY: all zeros is a valid `rusage`, which the call then fills in.
            let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
            // SAFETY: as above.
            unsafe { libc::getrusage(libc::RUSAGE_SELF, &mut usage) };
            usage.ru_nvcsw
        };
        let before = wakeups();
        assert_fails!(
            node.recv(parent, "late")
                .timeout(Duration::from_secs(1))
                .wait(),
            ErrorKind::Timeout(_)
        );
        std::thread::sleep(Duration::from_secs(1));
        node.send_from(parent, "wakeups", &[wakeups() - before])
            .unwrap();
        echo(&node, parent);
    });
    let (node, mut wakeups) = (node(Link::Shm), [0i64]);
    let mut child = Child::start(&node, Link::Shm);
    node.recv_slice(child.peer, "wakeups", &mut wakeups)
        .unwrap();
    // Polling every millisecond would make 2,000, and spinning none.
    assert!((1..100).contains(&wakeups[0]), "{wakeups:?}");
    for _ in 0..100 {
        child.signal(libc::SIGUSR1);
        std::thread::sleep(Duration::from_millis(1));
    }
    node.send_from(child.peer, "call", &pattern(LARGE, 1))
        .unwrap();
    assert_pattern(&node.recv(child.peer, "echo").wait().unwrap(), LARGE, 1);
    assert!(child.status().success());
}
