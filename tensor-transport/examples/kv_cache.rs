//! A prefill worker writes a request's KV-cache pages straight into the slots that a decode worker
//! has chosen for them. All the pages go in one batch, and a notice follows when they are in place.
//!
//! Threads stand in for processes. For a cache on a GPU, make it with `node.with_pool(gpu.pool())`.

use std::net::Ipv4Addr;
use std::thread;

use tensor_transport::{
    Batch, Config, Descriptor, ExportOptions, Node, NodeBuilder, Peer, Piece, Result, Secret,
};

const PAGE_BYTES: usize = 32 << 10;
const SLOTS: usize = 16;
const REQUEST: &[u8] = b"request 17";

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

fn decode(node: &Node, prefiller: Peer) -> Result<()> {
    // Once: open the whole cache to prefill workers.
    let cache = node.zeros::<u8>([SLOTS, PAGE_BYTES])?;
    let cache = node.export_with(cache, ExportOptions::new().writable().shared())?;
    node.send_from(prefiller, "cache", &cache.descriptor().to_bytes())?;

    // For each request: say which slots are free, and hear when they are filled.
    let slots = [11u32, 2, 7, 3];
    node.send_from(prefiller, "slots", &slots)?;
    assert_eq!(node.next_notice().wait()?.bytes(), REQUEST);

    // A framework would use the pages where they are, through `cache.as_ptr()`.
    let mut bytes = vec![0; PAGE_BYTES];
    for slot in 0..SLOTS {
        cache.read_bytes(slot * PAGE_BYTES, &mut bytes)?;
        let page = slots.iter().position(|&it| it as usize == slot);
        assert!(
            bytes == [page.map_or(0, content_of); PAGE_BYTES],
            "slot {slot}"
        );
    }
    println!("the request's pages are in slots {slots:?}, and the rest are untouched");
    Ok(())
}

fn prefill(node: &Node, decoder: Peer) -> Result<()> {
    let descriptor = Descriptor::from_bytes(node.recv(decoder, "cache").wait()?.as_bytes()?)?;
    let cache = node.open(&descriptor).wait()?;

    let slots = node.recv(decoder, "slots").wait()?.to_vec::<u32>()?;
    let mut pages = node.zeros::<u8>([slots.len(), PAGE_BYTES])?;
    for (page, bytes) in pages.as_bytes_mut()?.chunks_mut(PAGE_BYTES).enumerate() {
        bytes.fill(content_of(page));
    }
    let pieces = (slots.iter().enumerate())
        .map(|(page, &slot)| Piece::new(page * PAGE_BYTES, slot as usize * PAGE_BYTES, PAGE_BYTES));
    (cache.write(Batch::new(pieces).notify(REQUEST), pages)).wait()?;
    Ok(())
}

/// Stands in for the keys and values that the model works out.
fn content_of(page: usize) -> u8 {
    page as u8 + 1
}
