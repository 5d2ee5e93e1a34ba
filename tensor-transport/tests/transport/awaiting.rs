//! Operations as futures.

use std::time::Duration;

use tensor_transport::{ErrorKind, Link};

use crate::support::*;

on_every_link!(simulated too: tasks_await_operations_on_tokio);

#[tokio::main(worker_threads = 2)]
async fn tasks_await_operations_on_tokio(link: Link) {
    let (a, b) = (node(link), node(link));
    let tasks = (0..8).flat_map(|task| {
        let ((a, to), (b, from)) = ((a.clone(), b.peer()), (b.clone(), a.peer()));
        let len = [SMALL, LARGE / 3][task % 2];
        let sender = tokio::spawn(async move {
            for round in 0..5 {
                a.send(to, (task as u64, "x"), patterned(&a, len, task + round))
                    .await
                    .unwrap();
            }
        });
        let receiver = tokio::spawn(async move {
            for round in 0..5 {
                assert_pattern(
                    &b.recv(from, (task as u64, "x")).await.unwrap(),
                    len,
                    task + round,
                );
            }
        });
        [sender, receiver]
    });
    for task in Vec::from_iter(tasks) {
        task.await.unwrap();
    }

    assert_fails!(
        b.recv(a.peer(), "late").timeout(BRIEF).await,
        ErrorKind::Timeout(_)
    );
    // Losing a race drops the future, which cancels it.
    assert!(
        tokio::time::timeout(Duration::from_millis(20), b.recv(a.peer(), "late"))
            .await
            .is_err()
    );
    let (sent, received) = tokio::join!(
        a.send(b.peer(), "late", patterned(&a, LARGE, 7)),
        b.recv(a.peer(), "late")
    );
    sent.unwrap();
    assert_pattern(&received.unwrap(), LARGE, 7);
}
