//! One request's access to a cache, and batches on a cache that stays in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensor_transport::{
    Batch, DType, Descriptor, ErrorKind, Export, ExportOptions, Fence, Grant, Layout, Link, Node,
    Piece, Tensor,
};

use crate::support::child::{Child, idle, when_child};
use crate::support::*;

on_every_link!(simulated too: a_revoked_grant_lets_nothing_land_and_the_others_go_on);
on_every_link!(a_frozen_or_killed_sender_is_reported_truthfully);

const PAGE: usize = LARGE;

fn shared(node: &Node, tensor: Tensor) -> Export {
    let options = ExportOptions::new().writable().shared();
    node.export_with(tensor, options).unwrap()
}

fn cache(node: &Node) -> Export {
    shared(node, node.zeros::<u8>([2, PAGE]).unwrap())
}

fn page(from: usize, to: usize) -> Batch {
    Batch::new([Piece::new(from * PAGE, to * PAGE, PAGE)])
}

#[track_caller]
fn assert_page(cache: &Export, index: usize, seed: usize) {
    let mut bytes = vec![0; PAGE];
    cache.read_bytes(index * PAGE, &mut bytes).unwrap();
    assert_bytes(&bytes, PAGE, seed);
}

fn a_revoked_grant_lets_nothing_land_and_the_others_go_on(link: Link) {
    let (decoder, prefiller) = pair(link);
    let (cache, own) = (cache(&decoder), cache(&prefiller));
    own.write_bytes(0, &pattern(PAGE, 1)).unwrap();
    let grants = [(); 2].map(|()| cache.grant().unwrap());
    let open = |grant: &Grant| prefiller.open(&grant.descriptor()).wait();
    let [cancelled, other] = grants.each_ref().map(|it| open(it).unwrap());
    cancelled.write_pages(page(0, 0), &own).wait().unwrap();
    assert_page(&cache, 0, 1);

    let racing = Vec::from_iter((0..8).map(|_| cancelled.write_pages(page(0, 0), &own)));
    let unrelated = other.write_pages(page(0, 1), &own);
    grants[0].revoke().wait().unwrap();
    cache.write_bytes(0, &pattern(PAGE, 2)).unwrap();
    let late = cancelled.write_pages(page(0, 0), &own).wait();
    assert!(
        assert_fails!(late, ErrorKind::LeaseEnded)
            .into_tensor()
            .is_none()
    );
    assert_fails!(open(&grants[0]), ErrorKind::LeaseEnded);
    for failure in racing.into_iter().filter_map(|it| it.wait().err()) {
        assert!(matches!(failure.kind(), ErrorKind::LeaseEnded), "{failure}");
    }
    unrelated.wait().unwrap();
    assert_page(&cache, 0, 2);
    assert_page(&cache, 1, 1);
    other.read_pages(page(1, 0), &own).wait().unwrap();
    assert_page(&own, 1, 2);

    // The export's end is that of its grants.
    cache.withdraw().wait().unwrap();
    assert_fails!(
        other.write_pages(page(0, 1), &own).wait(),
        ErrorKind::LeaseEnded
    );
    assert_fails!(open(&grants[1]), ErrorKind::LeaseEnded);
    grants.iter().for_each(|it| it.revoke().wait().unwrap());
}

fn a_frozen_or_killed_sender_is_reported_truthfully(link: Link) {
    when_child(link, |node, parent| {
        for _ in ["thawed", "killed"] {
            let notice = node.next_notice().wait().unwrap();
            let descriptor = Descriptor::from_bytes(notice.bytes()).unwrap();
            let (remote, source) = (node.open(&descriptor).wait().unwrap(), pattern(PAGE, 1));
            remote
                .write_from(page(0, 0).notify(b"begun"), &source)
                .unwrap();
            let writes = std::iter::repeat_with(|| remote.write_from(page(0, 0), &source));
            let error = writes.filter_map(Result::err).next().unwrap();
            assert!(matches!(error.kind(), ErrorKind::LeaseEnded), "{error}");
            node.send_from(parent, "refused", &[0u8]).unwrap();
        }
        idle(&node, parent);
    });
    let node = node(link);
    let (mut child, cache) = (Child::start(&node, link), cache(&node));
    for is_killed in [false, true] {
        let grant = cache.grant().unwrap();
        let told = node.notify(child.peer, &grant.descriptor().to_bytes());
        told.wait().unwrap();
        node.next_notice().wait().unwrap();
        child.freeze();
        if link == Link::Tcp {
            // This process places every byte itself.
            grant.revoke().wait().unwrap();
        } else {
            assert_fails!(grant.revoke().timeout(BRIEF).wait(), ErrorKind::Timeout(_));
        }
        let again = grant.revoke();
        assert_eq!(again.is_finished(), link == Link::Tcp);
        let wake = |child: &mut Child| match is_killed {
            true => child.kill(),
            false => child.thaw(),
        };
        // The page is used again at the first moment that allows it.
        let is_free = again.is_finished();
        if !is_free {
            wake(&mut child);
        }
        again.wait().unwrap();
        cache.write_bytes(0, &pattern(PAGE, 2)).unwrap();
        if is_free {
            wake(&mut child);
        }
        assert_eq!(node.recv(child.peer, "refused").wait().is_err(), is_killed);
        assert_page(&cache, 0, 2);
    }
}

#[test]
fn a_sender_that_was_given_up_keeps_its_pages_until_it_has_gone() {
    when_child(Link::Shm, |node, parent| {
        let descriptor = Descriptor::from_bytes(node.next_notice().wait().unwrap().bytes());
        let _remote = node.open(&descriptor.unwrap()).wait().unwrap();
        node.send_from(parent, "opened", &[0u8]).unwrap();
        idle(&node, parent);
    });
    let impatient = config(Link::Shm).peer_timeout(20 * BRIEF);
    let builder = Node::builder(impatient).bind(host(Link::Shm));
    let node = builder.timeout(PATIENCE).build().unwrap();
    let (mut child, cache) = (Child::start(&node, Link::Shm), cache(&node));
    let grant = cache.grant().unwrap();
    drop(node.notify(child.peer, &grant.descriptor().to_bytes()));
    node.recv(child.peer, "opened").wait().unwrap();
    child.freeze();
    eventually(|| node.peers().is_empty());
    assert_fails!(grant.revoke().timeout(BRIEF).wait(), ErrorKind::Timeout(_));
    child.kill();
    grant.revoke().wait().unwrap();
}

#[derive(Clone, Debug, Default)]
struct Flag(Arc<AtomicBool>);

impl Fence for Flag {
    fn is_passed(&self) -> mr_registry::Result<bool> {
        Ok(self.0.load(Ordering::Acquire))
    }
}

#[test]
fn pages_wait_for_their_own_fence_and_end_with_their_export() {
    let (decoder, prefiller) = pair(Link::Shm);
    let (cache, own) = (cache(&decoder), cache(&prefiller));
    let grant = cache.grant().unwrap();
    let remote = prefiller.open(&grant.descriptor()).wait().unwrap();
    let layers = [Flag::default(), Flag::default()];
    let [first, second] =
        [0, 1].map(|it| remote.write_pages(page(it, it), own.after(layers[it].clone())));
    sync(&prefiller, &decoder);
    own.write_bytes(0, &pattern(PAGE, 1)).unwrap();
    layers[0].0.store(true, Ordering::Release);
    first.wait().unwrap();
    assert_page(&cache, 0, 1);
    assert!(!second.is_finished());

    assert!(own.withdraw().wait().unwrap().is_writable());
    assert_fails!(second.wait(), ErrorKind::LeaseEnded);
}

#[test]
fn grants_and_pages_keep_to_the_terms_of_their_export() {
    let (a, b) = pair(Link::Tcp);
    let single = b.export(patterned(&b, PAGE, 1)).unwrap();
    assert_fails!(single.grant(), ErrorKind::NotShared);
    let cache = cache(&a);
    let grant = cache.grant().unwrap();
    let remote = b.open(&grant.descriptor()).wait().unwrap();
    assert_fails!(
        remote.read_pages(page(0, 0), &single).wait(),
        ErrorKind::ReadOnly
    );
    assert_fails!(
        remote.write_pages(page(0, 0), &cache).wait(),
        ErrorKind::OtherNode
    );
    remote.write_pages(page(0, 0), &single).wait().unwrap();
    drop(grant);
    assert_fails!(
        remote.write_pages(page(0, 0), &single).wait(),
        ErrorKind::LeaseEnded
    );
    single.withdraw().wait().unwrap();
}

#[test]
fn a_cache_on_the_heap_is_registered_once_for_all_its_grants() {
    simulation::strictly(|| {
        let (a, b) = pair(Link::Rdma);
        let (len, registry) = (8 << 20, a.pool().registry());
        let layout = Layout::new(DType::U8, [len]).unwrap();
        let heap = Tensor::from_buffer(registry.adopt(vec![0u8; len]), layout);
        let cache = shared(&a, heap.unwrap());
        let counts = [1, 2, 3].map(|seed| {
            let grant = cache.grant().unwrap();
            let remote = b.open(&grant.descriptor()).wait().unwrap();
            (remote.write(page(0, 0), patterned(&b, PAGE, seed)).wait()).unwrap();
            grant.revoke().wait().unwrap();
            assert_page(&cache, 0, seed);
            a.report(b.peer()).unwrap().registrations
        });
        assert_eq!(counts, [counts[0]; 3]);
    });
}
