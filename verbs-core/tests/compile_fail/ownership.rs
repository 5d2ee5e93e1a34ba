//! What must not compile, with each error's code on its line. `cargo xtask test compile-fail` checks it.

use std::os::fd::BorrowedFd;

use verbs_core::*;

fn a_posted_buffer_is_out_of_reach(pair: &mut BufferedQueuePair, buffers: [RegisteredBuffer; 4], at: RemoteAddress) {
    let [received, mut sent, read, mut written] = buffers;
    pair.receive(received, 0..8);
    received[0]; //~ E0382
    pair.send(sent, 0..8, None);
    sent[0] = 1; //~ E0382
    pair.read(read, 0..8, at);
    read[0]; //~ E0382
    pair.write(written, 0..8, at, None);
    written[0] = 1; //~ E0382
}

fn a_borrowed_buffer_cannot_be_posted(pair: &mut BufferedQueuePair, buffer: RegisteredBuffer) {
    let bytes = &buffer[..];
    pair.receive(buffer, 0..8); //~ E0505
    bytes[0];
}

fn a_registration_owns_its_memory(domain: &ProtectionDomain, mut bytes: Vec<u8>) {
    let registered = domain.register(bytes);
    bytes.clear(); //~ E0382
}

fn borrowed_memory_cannot_be_registered(domain: &ProtectionDomain, local: &mut [u8], exposed: &mut [u8]) {
    domain.register(local); //~ E0521
    domain.expose(exposed, AccessFlags::REMOTE_WRITE); //~ E0521
}

fn exposed_bytes_are_out_of_reach(buffer: ExposedBuffer) {
    buffer[0]; //~ E0608
}

fn an_exposed_buffer_cannot_be_posted(pair: &mut BufferedQueuePair, buffer: ExposedBuffer) {
    pair.receive(buffer, 0..8); //~ E0308
}

fn a_request_does_not_outlive_its_segments(header: Segment, body: Segment) -> SendRequest<'static> {
    SendRequest::send(1, Segment::EMPTY).with_segments(&[header, body]) //~ E0515
}

fn raw_memory_needs_unsafe(domain: &ProtectionDomain, pair: &QueuePair, address: *mut u8, file: BorrowedFd<'_>) {
    domain.register_raw(address, 8, AccessFlags::LOCAL_WRITE); //~ E0133
    domain.register_dmabuf(file, 0, 8, 0, AccessFlags::LOCAL_WRITE); //~ E0133
    pair.post_send(&mut []); //~ E0133
    pair.post_receive(&mut []); //~ E0133
}

fn a_buffer_stays_on_the_thread_of_its_memory(buffer: RegisteredBuffer<std::rc::Rc<u8>>) {
    std::thread::spawn(move || drop(buffer)); //~ E0277
}
