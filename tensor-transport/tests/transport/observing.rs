//! Checksums, counters and traces.

use std::sync::{Arc, Mutex};

use tensor_transport::{ErrorKind, Link, Publication, Tensor};

use crate::support::*;

on_every_link!(
    simulated too:
    checksums_catch_a_changed_source,
    counters_show_what_was_copied
);

/// What a stray write in the sender's process would do.
fn corrupt(start: *mut u8) {
    // SAFETY: the caller's tensor is alive, and no transfer of it has begun.
    unsafe { start.add(LARGE - 1).write_volatile(0xFF) };
}

fn checksums_catch_a_changed_source(link: Link) {
    let (a, b) = connected(link, builder(link).checksums(true));
    for len in [0, SMALL, LARGE] {
        let receiving = b.recv(a.peer(), "good");
        a.send_from(b.peer(), "good", &pattern(len, 1)).unwrap();
        assert_pattern(&receiving.wait().unwrap(), len, 1);
    }
    let with_address = |tensor: Tensor| (tensor.as_ptr(), tensor);

    let (start, tensor) = with_address(patterned(&a, LARGE, 2));
    let _sending = a.send(b.peer(), "bad", tensor);
    corrupt(start);
    assert_fails!(
        b.recv_slice(a.peer(), "bad", &mut vec![0u8; LARGE]),
        ErrorKind::Checksum { .. }
    );

    let (start, tensor) = with_address(patterned(&a, LARGE, 3));
    let export = a.export(tensor).unwrap();
    corrupt(start);
    assert_fails!(
        b.fetch(&export.descriptor()).wait(),
        ErrorKind::Checksum { .. }
    );

    let (start, tensor) = with_address(patterned(&a, LARGE, 4));
    a.publish("model", Publication::new().tensor("w", tensor))
        .unwrap();
    let version = b.latest(a.peer(), "model").wait().unwrap();
    assert_pattern(&version.fetch("w").wait().unwrap(), LARGE, 4);
    corrupt(start);
    assert_fails!(version.fetch_all().wait(), ErrorKind::Checksum { .. });
}

fn counters_show_what_was_copied(link: Link) {
    let (a, b) = pair(link);
    let reports = || [a.report(b.peer()).unwrap(), b.report(a.peer()).unwrap()];
    let len = LARGE as u64;
    let receiving = b.recv(a.peer(), "pool");
    a.send(b.peer(), "pool", patterned(&a, LARGE, 0))
        .wait()
        .unwrap();
    receiving.wait().unwrap();
    let [sender, receiver] = reports();
    assert_eq!(
        [
            sender.bytes_sent,
            sender.bytes_received,
            receiver.bytes_sent,
            receiver.bytes_received
        ],
        [len, 0, 0, len]
    );
    for report in [sender, receiver] {
        assert!(report.reason.contains("was asked for"), "{}", report.reason);
        assert_eq!(
            (report.copied_bytes, report.registrations, report.retries),
            (if link == Link::Tcp { len } else { 0 }, 0, 0)
        );
    }

    let receiving = b.recv(a.peer(), "heap");
    a.send_from(b.peer(), "heap", &pattern(LARGE, 0)).unwrap();
    receiving.wait().unwrap();
    let [sender, _] = reports();
    let expected = match link {
        Link::Rdma => (0, 1),
        Link::Shm => (len, 0),
        _ => (2 * len, 0),
    };
    assert_eq!((sender.copied_bytes, sender.registrations), expected);

    let _buffer = b
        .pair(a.peer(), "x", b.zeros::<u8>([LARGE]).unwrap())
        .unwrap();
    // Bringing up the second rail takes requests too.
    eventually(|| !simulation::is_on() || reports().iter().all(|it| it.rails == 2));
    sync(&b, &a);
    let before = reports()[0].work_requests;
    a.write_paired(&[b.peer()], "x", patterned(&a, LARGE, 0))
        .wait()
        .unwrap();
    assert_eq!(
        reports()[0].work_requests - before,
        u64::from(link == Link::Rdma)
    );
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn each_operation_has_a_span_with_its_peer_and_its_end() {
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .init();
    let (a, b) = pair(Link::Shm);
    let receiving = b.recv(a.peer(), (12, "traced"));
    a.send_from(b.peer(), (12, "traced"), &[1u8; 9]).unwrap();
    receiving.wait().unwrap();
    a.recv(b.peer(), (13, "traced")).cancel().unwrap_err();

    let log = String::from_utf8_lossy(&log.0.lock().unwrap()).into_owned();
    for (name, peer, step, end) in [
        ("send", &b, 12, "done bytes=9"),
        ("recv", &a, 12, "done bytes=9"),
        ("recv", &b, 13, "failed error=it was cancelled"),
    ] {
        let span = format!(
            "operation{{name=\"{name}\" peer={} key=({step}, \"traced\")}}",
            peer.peer()
        );
        assert!(
            log.lines()
                .any(|line| line.contains(&span) && line.ends_with(end)),
            "no {span}"
        );
    }
    assert!(!log.contains("the tests' key"));
}
