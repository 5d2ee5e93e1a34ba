use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, setrlimit};
use verbs_core::*;

use crate::support::*;

on_both_devices!(
    children_keep_their_parents_alive,
    a_buffer_in_flight_is_freed_with_its_queue_pair,
    a_forked_child_leaves_the_parents_objects_alone,
);

/// A buffer whose drop can be seen in a reference count.
struct Tracked {
    bytes: [u8; 8],
    _token: Arc<()>,
}

impl AsMut<[u8]> for Tracked {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

/// Runs `child` in a forked process, on that process's copy of `state`.
fn in_forked_child<T>(state: T, child: impl FnOnce(T) -> bool) -> T {
    // SAFETY: the child runs only `child`, and leaves without returning to the test harness.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            let passed = catch_unwind(AssertUnwindSafe(|| child(state))).unwrap_or(false);
            libc::_exit((!passed).into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(pid, &mut status, 0), pid);
        assert_eq!(status, 0, "the child failed");
    }
    state
}

fn assert_carries_a_message(
    (mut left, mut right): (BufferedQueuePair, BufferedQueuePair),
    source: RegisteredBuffer,
    target: RegisteredBuffer,
) {
    right.receive(target, 0..8).unwrap();
    left.send(source, 0..8, None).unwrap();
    assert_eq!(*finish(&mut right).buffer, pattern(8));
}

fn children_keep_their_parents_alive() {
    let nic = Nic::open();
    let (pair, source, target) = (nic.buffered_pair(), nic.patterned(8), nic.zeros(8));
    drop(nic);
    assert_carries_a_message(pair, source, target);
}

fn a_buffer_in_flight_is_freed_with_its_queue_pair() {
    let (nic, token) = (Nic::open(), Arc::new(()));
    let mut queue = BufferedQueuePair::new(&nic.domain, Capacity::new(1, 1)).unwrap();
    queue
        .queue_pair()
        .move_to_init(nic.port, 0, AccessFlags::empty())
        .unwrap();
    let buffer = Tracked {
        bytes: [0; 8],
        _token: token.clone(),
    };
    queue
        .receive(nic.domain.register(buffer).unwrap(), 0..8)
        .unwrap();
    assert_eq!(Arc::strong_count(&token), 2);
    drop(queue);
    assert_eq!(Arc::strong_count(&token), 1);
}

fn a_forked_child_leaves_the_parents_objects_alone() {
    let nic = Nic::open();
    let objects = (nic.buffered_pair(), nic.patterned(8), nic.zeros(8), nic);
    let (pair, source, target, _nic) =
        in_forked_child(objects, |(_pair, source, _target, _nic)| {
            matches!(source.into_inner(), Err(Error::StillRegistered))
        });
    assert_carries_a_message(pair, source, target);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_the_locked_memory_limit_is_named_with_its_value() {
    // In a child, as the limit and the lost privilege would outlast the test.
    in_forked_child((), |()| {
        let nic = Nic::open();
        let limit = Some(64 << 10);
        setrlimit(
            Resource::Memlock,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
        .unwrap();
        if rustix::process::geteuid().is_root() {
            const NOBODY: libc::uid_t = 65534;
            // SAFETY: the call has no preconditions. Root is exempt from the limit.
            assert_eq!(unsafe { libc::seteuid(NOBODY) }, 0);
        }
        let error = nic.domain.register(vec![0; 1 << 20]).unwrap_err();
        error
            .to_string()
            .contains("1048576 more bytes for RDMA: `ulimit -l` is 64 KiB")
    });
}
