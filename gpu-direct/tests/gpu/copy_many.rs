//! Many copies in one launch.

use crate::support::*;

const HALF: usize = 16 << 10;

/// Copies pieces of every length and alignment from the first half of some memory to the second.
fn assert_copies(count: usize, zeroes: bool) {
    let (gpu, memory) = (gpu(), Foreign::new(2 * HALF));
    // SAFETY: the memory outlives the buffer.
    let mut buffer = unsafe { gpu.adopt(memory.at(0), 2 * HALF, ()) }.unwrap();
    let (mut expected, stream) = (pattern(2 * HALF, 1), gpu.stream().unwrap());
    gpu.upload(&expected, &mut buffer).unwrap();
    let pieces =
        (0..count).map(|index| (index * 6 % 97, HALF + 64 * index + index % 16, index % 49));
    let copies = Vec::from_iter(pieces.map(|(from, to, len)| {
        expected.copy_within(from..from + len, to);
        range(memory.at(from), memory.at(to), len)
    }));
    // SAFETY: all lie in the memory, and no target meets another range.
    unsafe { gpu.copy_many(stream.as_raw(), &copies) }.unwrap();
    if zeroes {
        expected[..100].fill(0);
        // SAFETY: as above.
        unsafe { gpu.zero_many(stream.as_raw(), &[(memory.at(0), 100)]) }.unwrap();
    }
    stream.synchronize().unwrap();
    assert!(contents(&gpu, &buffer) == expected, "{count} copies");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn copies_of_any_length_and_alignment_touch_only_their_targets() {
    for count in [0, 1, 2, 64, 65, 250] {
        assert_copies(count, false);
    }
}

#[test]
#[ignore = "needs the CUDA double"]
fn on_the_double_batches_need_no_room_on_the_device() {
    let failing = Vec::from_iter((2..40).map(|nth| format!("cuMemAlloc:{nth}"))).join(",");
    alone(&[("CUDA_DOUBLE_FAIL", &failing)], || {
        assert_copies(250, true);
        gpu().pool().alloc(1).unwrap_err();
    });
}
