//! The cost of small messages.

use cm_endpoint::{Connection, Event, MESSAGE_LIMIT};

use crate::support::{connections, instant_nic, nodes, pattern};

fn expect(end: &mut Connection, message: &[u8]) {
    let mut arrivals = 0;
    let check = |event: Event<'_>| {
        assert!(matches!(event, Event::Message(bytes) if bytes == message));
        arrivals += 1;
    };
    end.progress(check).unwrap();
    assert_eq!(arrivals, 1);
}

#[test]
fn a_message_is_one_request_and_inline_where_it_fits() {
    let nic = instant_nic();
    let [mut a, mut b] = connections(&nic);
    for (len, inline) in [(0, 1), (64, 1), (196, 1), (197, 0), (MESSAGE_LIMIT, 0)] {
        let (message, before) = (pattern(len), nic.counts());
        let (head, payload) = message.split_at(len / 4);
        a.send(head, payload).unwrap();
        expect(&mut b, &message);
        let cost = nic.counts() - before;
        assert_eq!((cost.requests, cost.doorbells), (1, 1), "{len} bytes");
        assert_eq!(cost.inline, inline, "{len} bytes");
    }
}

#[test]
fn one_message_in_64_is_signalled_and_answers_carry_the_credits() {
    const ROUND_TRIPS: u64 = 64 * 50;
    let nic = instant_nic();
    let [mut a, mut b] = connections(&nic);
    let before = nic.counts();
    for _ in 0..ROUND_TRIPS {
        a.send(b"ping", &[]).unwrap();
        expect(&mut b, b"ping");
        b.send(b"pong", &[]).unwrap();
        expect(&mut a, b"pong");
    }
    let cost = nic.counts() - before;
    assert_eq!(cost.requests, 2 * ROUND_TRIPS);
    assert_eq!(cost.signalled, cost.requests / 64);
}

#[test]
fn a_small_tensor_is_one_inline_request_and_its_answer_another() {
    let nic = instant_nic();
    let [a, b] = nodes(&nic);
    let costs = (0..10).map(|_| {
        let tensor = a.tensor_from(&pattern(64), [64]).unwrap();
        let before = nic.counts();
        let sending = a.send(b.peer(), "x", tensor);
        let received = b.recv(a.peer(), "x").wait().unwrap();
        sending.wait().unwrap();
        let cost = nic.counts() - before;
        assert_eq!(received.as_bytes().unwrap(), pattern(64));
        (cost.requests, cost.inline)
    });
    // A heartbeat can add a READ to some rounds.
    assert_eq!(costs.min(), Some((2, 2)));
}
