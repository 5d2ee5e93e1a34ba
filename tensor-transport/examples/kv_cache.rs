//! A prefill worker writes each request's KV-cache pages straight into the slots that a decode worker
//! has chosen, layer by layer, while it computes the next layer. The decode worker cancels the first
//! request, and gives its slots to the second.
//!
//! Threads stand in for processes. For a cache on a GPU, make it with `node.with_pool(gpu.pool())`,
//! and write each layer from `cache.after(fence)`.

use std::net::Ipv4Addr;
use std::thread;

use tensor_transport::{
    Batch, Config, Descriptor, ErrorKind, Export, ExportOptions, Grant, Node, NodeBuilder, Peer,
    Piece, Remote, Result, Secret,
};

const PAGE_BYTES: usize = 32 << 10;
const LAYERS: usize = 3;
const SLOTS: usize = 8;

fn main() -> Result<()> {
    let config = Config::new(Secret::new("use a secret of your own"));
    run(Node::builder(config).bind(Ipv4Addr::LOCALHOST.into()))
}

pub(crate) fn run(settings: NodeBuilder) -> Result<()> {
    let (prefiller, decoder) = (settings.clone().build()?, settings.build()?);
    thread::scope(|scope| {
        let prefilling = scope.spawn(|| prefill(&prefiller, decoder.peer()));
        decode(&decoder, prefiller.peer())?;
        prefilling.join().expect("the worker does not panic")
    })
}

/// A framework would use the pages where they are, through `as_ptr`.
fn new_cache(node: &Node) -> Result<Export> {
    let cache = node.zeros::<u8>([LAYERS, SLOTS, PAGE_BYTES])?;
    Ok(node.export_with(cache, ExportOptions::new().writable().shared())?)
}

fn offset_of(layer: usize, slot: usize) -> usize {
    (layer * SLOTS + slot) * PAGE_BYTES
}

fn decode(node: &Node, prefiller: Peer) -> Result<()> {
    let (cache, slots) = (new_cache(node)?, [5u32, 2, 7]);
    // Each request has its own grant. The cache's own descriptor is never given out.
    let ask = |request: u64| -> Result<Grant> {
        let grant = cache.grant()?;
        node.send_from(
            prefiller,
            (request, "grant"),
            &grant.descriptor().to_bytes(),
        )?;
        node.send_from(prefiller, (request, "slots"), &slots)?;
        Ok(grant)
    };

    // The first request's client hangs up after one layer. Once `revoke` succeeds, the slots are free.
    let first = ask(1)?;
    assert_eq!(node.next_notice().wait()?.bytes(), [1, 0]);
    first.revoke().wait()?;

    let second = ask(2)?;
    for _ in 0..LAYERS {
        assert_eq!(node.next_notice().wait()?.bytes()[0], 2);
    }
    node.recv(prefiller, "done").wait()?;
    second.revoke().wait()?;

    let mut bytes = vec![0; PAGE_BYTES];
    for (layer, slot) in (0..LAYERS * SLOTS).map(|it| (it / SLOTS, it % SLOTS)) {
        cache.read_bytes(offset_of(layer, slot), &mut bytes)?;
        let page = slots.iter().position(|&it| it as usize == slot);
        let expected = page.map_or(0, |page| content_of(2, layer, page));
        assert!(
            bytes == [expected; PAGE_BYTES],
            "layer {layer}, slot {slot}"
        );
    }
    println!("slots {slots:?} hold the second request's pages, and nothing of the first");
    Ok(())
}

struct Request {
    number: u8,
    remote: Remote,
    slots: Vec<u32>,
}

impl Request {
    fn take(node: &Node, decoder: Peer, number: u8) -> Result<Self> {
        let recv = |name| node.recv(decoder, (u64::from(number), name)).wait();
        let descriptor = Descriptor::from_bytes(recv("grant")?.as_bytes()?)?;
        Ok(Self {
            number,
            remote: node.open(&descriptor).wait()?,
            slots: recv("slots")?.to_vec()?,
        })
    }

    /// Computes these layers into the first slots of `cache`. Each travels while the next is computed.
    fn prefill(&self, cache: &Export, layers: std::ops::Range<usize>) -> Result<()> {
        let mut writes = Vec::new();
        for layer in layers {
            let mut pieces = Vec::new();
            for (page, &slot) in self.slots.iter().enumerate() {
                let (here, there) = (offset_of(layer, page), offset_of(layer, slot as usize));
                cache.write_bytes(here, &[content_of(self.number, layer, page); PAGE_BYTES])?;
                pieces.push(Piece::new(here, there, PAGE_BYTES));
            }
            let batch = Batch::new(pieces).notify(&[self.number, layer as u8]);
            writes.push(self.remote.write_pages(batch, cache));
        }
        writes.into_iter().try_for_each(|it| Ok(it.wait()?))
    }
}

fn prefill(node: &Node, decoder: Peer) -> Result<()> {
    let cache = new_cache(node)?;
    let first = Request::take(node, decoder, 1)?;
    first.prefill(&cache, 0..1)?;
    Request::take(node, decoder, 2)?.prefill(&cache, 0..LAYERS)?;

    // The rest of the first request comes late, when its slots have a new user.
    let late = first.prefill(&cache, 1..LAYERS).expect_err("it is refused");
    assert!(matches!(late.kind(), ErrorKind::LeaseEnded), "{late}");
    node.send_from(decoder, "done", &[0u8])
}

/// Stands in for the keys and values that the model works out.
fn content_of(request: u8, layer: usize, page: usize) -> u8 {
    100 * request + (10 * layer + page) as u8
}
