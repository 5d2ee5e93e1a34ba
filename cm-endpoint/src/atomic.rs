//! The atomics in memory that two processes share, behind a trait so that loom's can stand in.

#[cfg(test)]
pub mod model;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

pub(crate) trait Atomic<T> {
    fn load(&self, order: Ordering) -> T;
    fn store(&self, value: T, order: Ordering);
    fn swap(&self, value: T, order: Ordering) -> T;
    fn fence(order: Ordering);
}

macro_rules! forward {
    ($($atomic:ty => $value:ty),*) => {$(
        impl Atomic<$value> for $atomic {
            #[inline(always)]
            fn load(&self, order: Ordering) -> $value {
                self.load(order)
            }

            #[inline(always)]
            fn store(&self, value: $value, order: Ordering) {
                self.store(value, order);
            }

            #[inline(always)]
            fn swap(&self, value: $value, order: Ordering) -> $value {
                self.swap(value, order)
            }

            #[inline(always)]
            fn fence(order: Ordering) {
                fence(order);
            }
        }
    )*};
}

forward!(AtomicU32 => u32, AtomicU64 => u64);
