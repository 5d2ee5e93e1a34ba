//! What must not compile, with each error's code on its line. `cargo xtask test compile-fail` checks it.

use tensor_transport::communicator::{Window, Communicator, Access, Span};
use tensor_transport::*;

fn an_operation_has_its_tensor_to_itself(node: &Node, peer: Peer, descriptor: &Descriptor, tensors: [Tensor; 4]) {
    let [mut sent, received, fetched, mut written] = tensors;
    node.send(peer, "x", sent);
    sent.as_bytes_mut(); //~ E0382
    node.recv_into(peer, "x", received);
    received.as_bytes(); //~ E0382
    node.fetch_into(descriptor, fetched);
    fetched.as_bytes(); //~ E0382
    node.write_paired(&[peer], "x", written);
    written.as_bytes_mut(); //~ E0382
}

fn so_has_a_batch(remote: &Remote, read: Tensor, mut written: Tensor) {
    remote.read(Batch::default(), read);
    read.as_bytes(); //~ E0382
    remote.write(Batch::default(), written);
    written.as_bytes_mut(); //~ E0382
}

fn so_has_a_lease(node: &Node, peer: Peer, mut exported: Tensor, paired: Tensor, mut published: Tensor) {
    node.export(exported);
    exported.as_bytes_mut(); //~ E0382
    node.pair(peer, "x", paired);
    paired.as_bytes(); //~ E0382
    Publication::new().tensor("w", published);
    published.as_bytes_mut(); //~ E0382
}

fn elements_that_are_borrowed_hold_their_tensor_back(node: &Node, peer: Peer, tensor: Tensor) {
    let elements = tensor.as_slice::<f32>().unwrap();
    node.recv_into(peer, "x", tensor); //~ E0505
    elements[0];
}

fn only_a_call_that_blocks_takes_borrowed_memory(node: &Node, peer: Peer, remote: &Remote, tensor: &mut Tensor) {
    node.send(peer, "x", &*tensor); //~ E0308
    node.send(peer, "x", tensor.view().unwrap()); //~ E0308
    node.recv_into(peer, "x", &mut [0f32]); //~ E0308
    node.export(&mut *tensor); //~ E0308
    remote.read(Batch::default(), &mut [0f32]); //~ E0308
}

fn a_peer_cannot_make_an_invalid_value(node: &Node, peer: Peer, tensor: &Tensor) {
    node.recv_slice(peer, "x", &mut [true]); //~ E0277
    tensor.as_slice::<char>(); //~ E0277
}

#[derive(Clone, Copy)]
struct Pointer(&'static u8);

impl Element for Pointer { //~ E0277
    const DTYPE: DType = DType::U64;
}

fn a_view_does_not_outlive_its_elements(elements: Vec<f32>) {
    let view = View::from(&elements);
    drop(elements); //~ E0505
    drop(view);
}

fn sharing_ends_writing(mut tensor: Tensor) {
    let bytes = tensor.as_bytes_mut().unwrap();
    tensor.share(); //~ E0499
    bytes[0] = 1;
}

fn bytes_do_not_outlive_their_arrival(arrival: Arrival) {
    let bytes = arrival.tensor().as_bytes().unwrap();
    drop(arrival); //~ E0505
    bytes[0];
}

fn an_arrivals_tensor_cannot_be_kept_or_written(mut arrival: Arrival) {
    let _kept: Tensor = *arrival.tensor(); //~ E0507
    arrival.tensor().share(); //~ E0596
    arrival.tensor().as_bytes_mut(); //~ E0596
}

fn a_tensor_cannot_be_cloned(tensor: Tensor) {
    tensor.clone(); //~ E0599
}

fn a_communicators_raw_memory_needs_unsafe(communicator: &Communicator, borrowed: &Window, span: Span) {
    communicator.expose(1, 0, span.clone(), Access::Read); //~ E0133
    borrowed.read(span.clone(), &[]); //~ E0133
    borrowed.write(span.clone(), &[]); //~ E0133
    communicator::copy(&span, &span); //~ E0133
}

fn a_mapping_does_not_outlive_its_lease(borrowed: Window) {
    let mapping = borrowed.mapping().unwrap();
    borrowed.release(); //~ E0505
    mapping.as_ptr();
}

fn a_message_does_not_outlive_its_reading(communicator: &Communicator) {
    let kept = std::cell::Cell::new(&[0u8][..]);
    communicator.recv(1, 0, |message| kept.set(message)); //~ E0521
}

fn a_task_borrows_nothing(communicator: std::sync::Arc<Communicator>, values: &mut [f32]) {
    communicator::Task::new(communicator, async move { values.fill(0.0) }); //~ E0521
}
