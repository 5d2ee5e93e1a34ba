//! What must not compile, with each error's code on its line. `cargo xtask test compile-fail` checks it.

use std::cell::Cell;
use std::fs::File;
use std::rc::Rc;

use mr_registry::device::{Device, DeviceMemory, CopyKind};
use mr_registry::*;

fn bytes_do_not_outlive_their_buffer(buffer: Buffer) {
    let bytes = buffer.as_slice().unwrap();
    drop(buffer); //~ E0505
    bytes[0];
}

fn a_writer_is_alone(mut buffer: Buffer) {
    let bytes = buffer.as_slice().unwrap();
    buffer.as_mut_slice(); //~ E0502
    bytes[0];
}

fn a_buffer_has_one_owner(buffer: Buffer) {
    buffer.clone(); //~ E0599
}

fn writing_ends_before_there_are_views(mut buffer: Buffer) {
    let bytes = buffer.as_mut_slice().unwrap();
    buffer.into_read_only(); //~ E0505
    bytes[0] = 1;
}

fn regions_and_spans_give_no_slices(region: Region, span: Subregion) {
    region.as_slice(); //~ E0599
    span.as_slice(); //~ E0599
}

fn an_adopted_value_is_out_of_reach(registry: &Registry, mut values: Vec<f32>) {
    let buffer = registry.adopt(values);
    values.push(1.0); //~ E0382
}

fn borrowed_memory_cannot_be_adopted(registry: &Registry, written: &mut [f32], read: &[f32]) {
    registry.adopt(written); //~ E0521
    registry.adopt_read_only(read); //~ E0521
}

fn only_plain_elements_can_be_adopted(registry: &Registry) {
    registry.adopt(vec![true]); //~ E0277
    registry.adopt_read_only(vec![Cell::new(0u8)]); //~ E0277
}

fn any_thread_may_drop_an_adopted_value(registry: &Registry, bytes: Rc<[u8]>) {
    registry.adopt_read_only(bytes); //~ E0277
}

fn raw_memory_needs_unsafe(registry: &Registry, start: *mut u8, region: Region, span: &Subregion, file: &File) {
    Region::from_raw(start, 8, Access::Local, true); //~ E0133
    Buffer::from_subregion(span, ()); //~ E0133
    registry.on_alloc(start, 8, Access::Local); //~ E0133
    registry.on_device_alloc(&region); //~ E0133
    registry.adopt_region(region); //~ E0133
    registry.map_file(file); //~ E0133
}

fn a_devices_memory_needs_unsafe(device: &dyn Device, memory: Box<dyn DeviceMemory>, start: *mut u8) {
    Region::on_device(start, 8, Access::Local, memory); //~ E0133
    device.start_copies(CopyKind::HostToDevice, &[]); //~ E0133
    device.copy(CopyKind::HostToDevice, start, start, 8); //~ E0133
    device.pin(start, 8); //~ E0133
    device.checksum(start, 8); //~ E0133
}
