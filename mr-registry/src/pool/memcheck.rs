//! Tells valgrind which bytes of a slab are in a buffer, since it sees only one mapping.
//!
//! It does nothing in a release build, or on a CPU other than x86-64.

// From valgrind's `memcheck.h`.
const MAKE_NO_ACCESS: usize = 0x4d43_0000;
const MAKE_DEFINED: usize = MAKE_NO_ACCESS + 2;

/// Any access to these bytes is an error from now on.
#[inline]
pub(super) fn forbid(address: usize, len: usize) {
    request([MAKE_NO_ACCESS, address, len, 0, 0, 0]);
}

#[inline]
pub(super) fn allow(address: usize, len: usize) {
    request([MAKE_DEFINED, address, len, 0, 0, 0]);
}

/// Returns valgrind's answer, or 0 without it.
#[cfg(all(debug_assertions, target_arch = "x86_64"))]
fn request(words: [usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two whole turns, so a CPU changes only its flags. Valgrind
    // recognises them, reads the words at `rax` and answers in `rdx`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(),
            inout("rdx") answer,
            options(nostack),
        );
    }
    answer
}

#[cfg(not(all(debug_assertions, target_arch = "x86_64")))]
#[inline]
fn request(_: [usize; 6]) -> usize {
    0
}

#[cfg(all(test, debug_assertions, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::Pool;

    fn is_addressable(address: usize) -> bool {
        const GET_VALIDITY: usize = MAKE_NO_ACCESS + 8;
        let mut bits = 0u8;
        let bits = (&raw mut bits).expose_provenance();
        match request([GET_VALIDITY, address, bits, 1, 0, 0]) {
            0 => panic!("this is not running under valgrind"),
            answer => answer == 1,
        }
    }

    #[test]
    #[ignore = "needs valgrind"]
    fn valgrind_sees_where_a_buffer_ends_and_when() {
        let pool = Pool::new();
        let buffer = pool.alloc(100).unwrap();
        let start = buffer.as_ptr().addr();
        let seen = || [0, 99, 100, 4096].map(|offset| is_addressable(start + offset));
        assert_eq!(seen(), [true, true, false, false]);
        drop(buffer);
        assert_eq!(seen(), [false; 4]);
    }
}
