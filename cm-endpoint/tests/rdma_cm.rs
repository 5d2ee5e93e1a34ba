//! rdma_cm connections from this host to itself, at the address in `TENSORVERBS_TEST_HOST`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use cm_endpoint::cm::{CmError, CmEvent, CmId, CmListener, ConnectOptions, ReadDepths};
use verbs_core::{
    AccessFlags, BufferedQueuePair, Capacity, Context, Finished, ProtectionDomain, QueuePair,
    QueuePairState,
};

fn host() -> IpAddr {
    let host = std::env::var("TENSORVERBS_TEST_HOST");
    let host = host.expect("set TENSORVERBS_TEST_HOST to an IP address on an RDMA device");
    host.parse().unwrap()
}

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(20)
}

fn shortly() -> Instant {
    Instant::now() + Duration::from_millis(200)
}

fn listen() -> CmListener {
    CmListener::bind((host(), 0).into()).unwrap()
}

struct End {
    id: CmId,
    domain: ProtectionDomain,
    queue: BufferedQueuePair,
}

impl End {
    /// Opens the id's device anew, and posts one receive.
    fn on(mut id: CmId) -> Self {
        let context = Context::open(&id.device().unwrap().name).unwrap();
        let domain = context.create_protection_domain().unwrap();
        let mut queue = BufferedQueuePair::new(&domain, Capacity::new(4, 4)).unwrap();
        id.prepare(queue.queue_pair()).unwrap();
        queue
            .receive(domain.register(vec![0; 64]).unwrap(), 0..64)
            .unwrap();
        Self { id, domain, queue }
    }

    fn dial(peer: SocketAddr) -> Self {
        let mut id = CmId::new().unwrap();
        id.resolve(None, peer, deadline()).unwrap();
        Self::on(id)
    }

    fn parts(&mut self) -> (&mut CmId, &QueuePair) {
        (&mut self.id, self.queue.queue_pair())
    }

    fn start_connect(&mut self, options: &ConnectOptions<'_>) {
        self.id
            .start_connect(self.queue.queue_pair(), options)
            .unwrap();
    }

    fn event(&mut self) -> CmEvent {
        self.id.next_event(deadline()).unwrap().unwrap()
    }

    fn finished(&mut self) -> Finished {
        self.queue.wait(deadline()).unwrap().unwrap()
    }
}

/// Connects both ends on one thread, which works only if no step blocks.
fn connect(dialling: &ConnectOptions<'_>, accepting: &ConnectOptions<'_>) -> (End, End) {
    let mut listener = listen();
    let mut client = End::dial(listener.local_address());
    client.start_connect(dialling);
    let mut server = End::on(listener.next_request(deadline()).unwrap().unwrap().id);
    drop(listener);
    server
        .id
        .start_accept(server.queue.queue_pair(), accepting)
        .unwrap();
    assert!(matches!(client.event(), CmEvent::Accepted { .. }));
    client.id.finish_connect(client.queue.queue_pair()).unwrap();
    assert_eq!(server.event(), CmEvent::Established);
    (client, server)
}

fn connect_plainly() -> (End, End) {
    connect(&ConnectOptions::new(&[]), &ConnectOptions::new(&[]))
}

fn assert_reads_and_writes(from: &mut End, to: &End) {
    let access = AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE;
    let exposed = to.domain.expose(vec![7; 20_000], access).unwrap();
    let buffer = from.domain.register(vec![0; 20_000]).unwrap();
    from.queue
        .read(buffer, 0..20_000, exposed.remote_address())
        .unwrap();
    let Finished {
        result, mut buffer, ..
    } = from.finished();
    result.unwrap();
    assert_eq!(*buffer, [7; 20_000]);
    buffer.fill(9);
    from.queue
        .write(buffer, 0..20_000, exposed.remote_address(), None)
        .unwrap();
    from.finished().result.unwrap();
    assert_eq!(exposed.revoke().unwrap(), [9; 20_000]);
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(CmId, CmListener, CmError)>();
};

mod rdma {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn blocking_calls_connect_carry_private_data_and_disconnect() {
        let mut listener = listen();
        let address = listener.local_address();
        let server = thread::spawn(move || {
            let request = listener.next_request(deadline()).unwrap().unwrap();
            assert_eq!(request.private_data, [5; 56]);
            let mut server = End::on(request.id);
            let (id, queue_pair) = server.parts();
            id.accept(queue_pair, &ConnectOptions::new(b"welcome"), deadline())
                .unwrap();
            let message = server.finished();
            assert_eq!(server.event(), CmEvent::Disconnected);
            let (id, queue_pair) = server.parts();
            id.disconnect(queue_pair, deadline()).unwrap();
            message.buffer[..message.result.unwrap().byte_len as usize].to_vec()
        });

        let mut client = End::dial(address);
        let (id, queue_pair) = client.parts();
        let answer = id
            .connect(queue_pair, &ConnectOptions::new(&[5; 56]), deadline())
            .unwrap();
        assert!(answer.starts_with(b"welcome"));
        assert_eq!(id.peer_address(), Some(address));
        let message = client.domain.register(b"ping".to_vec()).unwrap();
        client.queue.send(message, 0..4, None).unwrap();
        client.finished().result.unwrap();
        let (id, queue_pair) = client.parts();
        id.disconnect(queue_pair, deadline()).unwrap();
        assert_eq!(server.join().unwrap(), b"ping");
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn both_ends_can_read_and_write() {
        let (mut client, mut server) = connect_plainly();
        assert_eq!(client.id.local_address(), server.id.peer_address());
        assert_eq!(client.id.device(), server.id.device());
        assert_reads_and_writes(&mut client, &server);
        assert_reads_and_writes(&mut server, &client);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn read_depths_are_the_lower_of_the_two_offers() {
        let (mut dialling, mut accepting) = (ConnectOptions::new(&[]), ConnectOptions::new(&[]));
        dialling.read_depths = ReadDepths {
            outgoing: 8,
            incoming: 2,
        };
        accepting.read_depths = ReadDepths {
            outgoing: 16,
            incoming: 4,
        };
        let (client, server) = connect(&dialling, &accepting);
        assert_eq!(
            client.id.read_depths(),
            ReadDepths {
                outgoing: 4,
                incoming: 2
            }
        );
        assert_eq!(
            server.id.read_depths(),
            ReadDepths {
                outgoing: 2,
                incoming: 4
            }
        );
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_dropped_id_disconnects_and_the_answer_flushes_the_survivor() {
        let (client, mut server) = connect_plainly();
        drop(client);
        assert_eq!(server.event(), CmEvent::Disconnected);
        assert!(server.queue.poll().unwrap().is_none());
        let (id, queue_pair) = server.parts();
        id.start_disconnect(queue_pair).unwrap();
        assert_eq!(queue_pair.state().unwrap(), QueuePairState::Error);
        assert!(server.finished().result.unwrap_err().is_flush());
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_rejection_carries_its_reason_and_a_dropped_request_rejects() {
        let mut listener = listen();
        for reason in [Some(b"busy"), None] {
            let mut client = End::dial(listener.local_address());
            client.start_connect(&ConnectOptions::new(&[]));
            let request = listener.next_request(deadline()).unwrap().unwrap();
            match reason {
                Some(reason) => request.id.reject(reason).unwrap(),
                None => drop(request),
            }
            match client.id.next_event(deadline()) {
                Err(CmError::Rejected { private_data, .. }) => {
                    assert_eq!(private_data.starts_with(b"busy"), reason.is_some());
                }
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_closed_port_is_named() {
        let listener = listen();
        let address = listener.local_address();
        let mut client = End::dial(address);
        drop(listener);
        let (id, queue_pair) = client.parts();
        let error = id
            .connect(queue_pair, &ConnectOptions::new(&[]), deadline())
            .unwrap_err();
        assert!(
            matches!(error, CmError::NotListening { peer, .. } if peer == address),
            "{error}"
        );
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn waits_end_at_their_deadlines() {
        let mut listener = listen();
        assert!(listener.try_next_request().unwrap().is_none());
        assert!(listener.next_request(shortly()).unwrap().is_none());
        let mut client = End::dial(listener.local_address());
        let (id, queue_pair) = client.parts();
        let error = id
            .connect(queue_pair, &ConnectOptions::new(&[]), shortly())
            .unwrap_err();
        assert!(matches!(error, CmError::TimedOut { .. }), "{error}");
        assert!(
            error
                .to_string()
                .contains(&listener.local_address().to_string())
        );
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_port_is_picked_and_cannot_be_taken_twice() {
        let listener = listen();
        assert_eq!(listener.local_address().ip(), host());
        assert_ne!(listener.local_address().port(), 0);
        let error = CmListener::bind(listener.local_address()).unwrap_err();
        assert!(matches!(error, CmError::Bind { .. }), "{error}");
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_wildcard_listener_learns_the_device_and_options_apply() {
        let any = (Ipv4Addr::UNSPECIFIED, 0).into();
        let mut listener = CmListener::bind_with_type_of_service(any, 104).unwrap();
        let peer = (host(), listener.local_address().port()).into();
        let mut id = CmId::new().unwrap();
        id.set_type_of_service(104).unwrap();
        id.set_ack_timeout(12).unwrap();
        let device = id.resolve(Some(host()), peer, deadline()).unwrap();
        let mut client = End::on(id);
        client.start_connect(&ConnectOptions::new(&[]));
        let request = listener.next_request(deadline()).unwrap().unwrap();
        assert_eq!(request.id.device(), Some(device));
        assert_eq!(request.id.local_address(), Some(peer));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn steps_out_of_order_are_errors() {
        let listener = listen();
        let mut client = End::dial(listener.local_address());
        let (resolved, queue_pair) = client.parts();
        assert!(resolved.finish_connect(queue_pair).is_err());
        let too_long = resolved.start_connect(queue_pair, &ConnectOptions::new(&[0; 57]));
        assert!(matches!(too_long, Err(CmError::PrivateDataTooLong(57))));

        let mut fresh = CmId::new().unwrap();
        assert_eq!((fresh.device(), fresh.peer_address()), (None, None));
        let options = ConnectOptions::new(&[]);
        for result in [
            fresh.start_resolve_route(Duration::from_secs(1)),
            fresh.prepare(queue_pair),
            fresh.start_connect(queue_pair, &options),
            fresh.start_accept(queue_pair, &options),
            fresh.start_disconnect(queue_pair),
        ] {
            assert!(matches!(result, Err(CmError::OutOfOrder(_))), "{result:?}");
        }
    }
}
