//! Receives that take a tensor from whoever sends it.

use std::time::Duration;

use tensor_transport::{ErrorKind, Link};

use crate::support::*;

on_every_link!(simulated too: a_receive_takes_the_oldest_send_of_any_peer);

fn a_receive_takes_the_oldest_send_of_any_peer(link: Link) {
    let [receiver, first, second] = [(); 3].map(|()| node(link));
    for len in [SMALL, LARGE] {
        let sends = [(&second, 2), (&first, 1)].map(|(sender, seed)| {
            let send = sender.send(receiver.peer(), "x", patterned(sender, len, seed));
            sync(sender, &receiver);
            send
        });
        let (sender, tensor) = receiver.recv_any("x").wait().unwrap();
        assert_eq!(sender, second.peer());
        assert_pattern(&tensor, len, 2);
        let (sender, tensor) = receiver.recv_any_into("x", tensor).wait().unwrap();
        assert_eq!(sender, first.peer());
        assert_pattern(&tensor, len, 1);
        assert!(sends.into_iter().all(|send| send.wait().is_ok()));

        // One that was cancelled takes nothing, and one that names the sender comes first.
        let cancelled = receiver.recv_any("x");
        assert!(!cancelled.wait_for(BRIEF));
        assert_fails!(cancelled.cancel(), ErrorKind::Cancelled);
        let (open, named) = (receiver.recv_any("x"), receiver.recv(first.peer(), "x"));
        for seed in [3, 4] {
            let tensor = patterned(&first, len, seed);
            first.send(receiver.peer(), "x", tensor).wait().unwrap();
        }
        assert!(open.wait_for(Duration::MAX));
        assert_pattern(&named.wait().unwrap(), len, 3);
        assert_pattern(&open.wait().unwrap().1, len, 4);
    }
}
