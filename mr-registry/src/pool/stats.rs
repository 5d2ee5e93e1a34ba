//! What a pool holds.

/// A snapshot of a [`Pool`](crate::Pool)'s use of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The slabs that the pool holds.
    pub slabs: usize,
    /// Their total size, which is what the cap limits.
    pub reserved_bytes: usize,
    /// The size of the slabs without a buffer, which trimming would release.
    pub idle_bytes: usize,
    /// The bytes that were on huge pages when their slab was made.
    pub huge_page_bytes: usize,
    /// The size of the slabs for which the kernel accepted the pool's NUMA node.
    pub numa_bytes: usize,
    /// The live buffers.
    pub buffers: usize,
    /// Their total size, with the padding for alignment.
    pub allocated_bytes: usize,
    /// The most that `allocated_bytes` has been.
    pub peak_allocated_bytes: usize,
    /// The largest free range in any slab.
    pub largest_free_bytes: usize,
    /// The buffers handed out so far.
    pub allocations: u64,
    /// The slabs made so far. It stops rising in a steady state.
    pub slabs_created: u64,
}
