//! What must not compile, with each error's code on its line. `cargo xtask test compile-fail` checks it.

use std::ptr::null_mut;

use gpu_direct::kernels::{DType, Reduction, Shard, Update};
use gpu_direct::{Gpu, Stream};
use mr_registry::Buffer;

fn an_upload_has_its_buffer_to_itself(gpu: &Gpu, buffer: Buffer) {
    gpu.upload(&[0], &buffer); //~ E0308
}

fn a_frameworks_memory_needs_unsafe(gpu: &Gpu, start: *mut u8) {
    gpu.adopt(start, 8, ()); //~ E0133
    gpu.on_alloc(start, 8); //~ E0133
}

fn the_owner_of_adopted_memory_cannot_be_borrowed(gpu: &Gpu, start: *mut u8, owner: &u8) {
    unsafe { gpu.adopt(start, 8, owner) }; //~ E0521
}

fn work_that_does_not_block_needs_unsafe(gpu: &Gpu, stream: &Stream, at: *mut u8) {
    stream.upload(at, at, 8); //~ E0133
    stream.download(at, at, 8); //~ E0133
    gpu.fence(null_mut()); //~ E0133
}

fn kernels_need_unsafe(gpu: &Gpu, reduction: &Reduction<'_>, update: &Update, shard: &Shard<'_>, at: *mut u8) {
    gpu.reduce(null_mut(), reduction, &[], &[], 0); //~ E0133
    gpu.update(null_mut(), update, shard); //~ E0133
    gpu.sum_squares(null_mut(), DType::F32, at, 0, at.cast()); //~ E0133
    gpu.compress(null_mut(), at.cast(), at.cast(), at.cast(), 0); //~ E0133
}
