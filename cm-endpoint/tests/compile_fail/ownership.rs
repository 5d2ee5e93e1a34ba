//! What must not compile, with each error's code on its line. `cargo xtask test compile-fail` checks it.

use cm_endpoint::*;
use mr_registry::Buffer;

fn a_lent_buffer_is_out_of_reach(connection: &mut Connection, mut buffer: Buffer) {
    connection.lend_buffer(0, buffer, Rights::Read, b"");
    buffer.as_mut_slice(); //~ E0382
}

fn a_moving_buffer_is_out_of_reach(connection: &mut Connection, lease: &Lease, read: Buffer, mut written: Buffer) {
    connection.read_into(0, lease, read, &[]);
    read.as_slice(); //~ E0382
    connection.write_from(1, lease, written, &[]);
    written.as_mut_slice(); //~ E0382
}

fn borrowed_memory_needs_unsafe(connection: &mut Connection, lease: &Lease, span: Span) {
    connection.lend(0, span.clone(), Rights::Read); //~ E0133
    connection.start(Transfer::read(0, lease, span, &[])); //~ E0133
}

fn a_message_does_not_outlive_its_place_in_the_ring(connection: &mut Connection) {
    let mut kept = Vec::new();
    connection.progress(|event| {
        if let Event::Message(bytes) = event {
            kept.push(bytes); //~ E0521
        }
    });
}

fn a_handler_cannot_call_its_connection(connection: &mut Connection) {
    connection.progress(|_| connection.cancel(0)); //~ E0500 E0501
}

fn memory_that_a_peer_can_change_gives_no_slice(mapping: Mapping) {
    let _: &[u8] = mapping.as_ref(); //~ E0599
    let _: &[u8] = &mapping; //~ E0308
}

fn sealed_bytes_do_not_outlive_their_mapping(sealed: SealedBytes) {
    let bytes: &[u8] = sealed.as_ref();
    drop(sealed); //~ E0505
    bytes[0];
}

fn a_copier_fences_on_the_thread_that_copied(copier: copy::Copier) {
    std::thread::spawn(move || drop(copier)); //~ E0277
}
