//! Leases: the right to read or write a range of a peer's memory.

mod board;
#[cfg(test)]
mod models;

use serde::{Deserialize, Serialize};
use slab::Slab;
use verbs_core::ForkEpoch;

pub(crate) use self::board::Board;
use self::board::{Mapped, Words};
use crate::Span;
use crate::link::rdma::MAX_RAILS;

/// What a peer may do with lent memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rights {
    /// Read it. Revoking takes effect at once.
    Read,
    /// Read and write it. The peer may write directly, so the memory stays in use until the peer
    /// releases the lease, even after it is revoked.
    ReadWrite,
    /// For borrowed memory: read it, and write it only if this process would place the bytes
    /// itself. Revoking takes effect at once. [`Lease::is_writable`] tells which it became.
    ReadWriteIfRevocable,
}

/// How the holder reaches the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Route {
    /// By asking the owner, which works for every lease.
    Served,
    /// By mapping the owner's memfd, or opening its device's memory.
    Mapped { region: u64, offset: u64 },
    /// By RDMA, with the key for the rail in use.
    Registered {
        address: u64,
        keys: [u32; MAX_RAILS],
    },
}

/// The description of lent memory that its owner sends to the holder, in any message.
///
/// It means something only on the connection that made it. The holder must
/// [`release`](crate::Connection::release) it once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub(crate) slot: u32,
    pub(crate) generation: u32,
    len: u64,
    writable: bool,
    on_device: bool,
    pub(crate) route: Route,
}

impl Lease {
    /// More than the bytes of any encoded one.
    pub(crate) const ENCODED_LIMIT: usize = 128;

    /// The length of the lent memory in bytes.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the holder may write.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the memory is a device's.
    pub fn is_on_device(&self) -> bool {
        self.on_device
    }

    /// Whether the holder reaches the memory with no copy by its owner.
    pub fn is_direct(&self) -> bool {
        self.route != Route::Served
    }

    pub(crate) fn id(&self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.slot)
    }
}

/// A lease as its owner keeps it. A revoked one stays until it is released, so that its
/// registration outlives the peer's last READ: a READ that is refused kills the queue pair.
pub(crate) struct Loan {
    pub token: u64,
    pub span: Span,
    pub writable: bool,
    /// Whether the peer's NIC may write it.
    pub is_written_by_nic: bool,
    /// Whether the staging made it, so that its token is a step.
    pub is_internal: bool,
    generation: u32,
    revoked: bool,
}

/// The leases that this end has given out.
pub(crate) struct Loans<W = Mapped> {
    /// Those with a word on the board, and those beyond it. One table would go on handing out the
    /// high slots of a burst, since the last to be freed is the first to be used.
    tables: [Slab<Loan>; 2],
    board: Option<Board<W>>,
    last_generation: u32,
    made_in: ForkEpoch,
}

impl<W: Words> Loans<W> {
    pub fn new(board: Option<Board<W>>) -> Self {
        Self {
            tables: Default::default(),
            board,
            last_generation: 0,
            made_in: ForkEpoch::now(),
        }
    }

    pub fn count(&self) -> usize {
        self.tables.iter().map(Slab::len).sum()
    }

    pub fn has_direct_slot(&self) -> bool {
        self.tables[0].len() < Board::SLOTS
    }

    pub fn open(
        &mut self,
        token: u64,
        span: Span,
        writable: bool,
        route: Route,
        is_internal: bool,
    ) -> Lease {
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        let (generation, len) = (self.last_generation, span.len() as u64);
        let on_device = span.device().is_some();
        let table = usize::from(!self.has_direct_slot());
        let slot = table * Board::SLOTS
            + self.tables[table].insert(Loan {
                is_written_by_nic: writable && matches!(route, Route::Registered { .. }),
                is_internal,
                token,
                span,
                writable,
                generation,
                revoked: false,
            });
        self.publish(slot, generation);
        Lease {
            slot: slot as u32,
            generation,
            len,
            writable,
            on_device,
            route,
        }
    }

    /// The table that holds a loan, and its key there.
    fn place(&self, id: u64) -> Option<(usize, usize)> {
        let slot = id as u32 as usize;
        let (table, key) = slot
            .checked_sub(Board::SLOTS)
            .map_or((0, slot), |key| (1, key));
        (self.tables[table].get(key)?.generation == (id >> 32) as u32).then_some((table, key))
    }

    fn publish(&self, slot: usize, generation: u32) {
        if let Some(board) = &self.board {
            board.set(slot as u32, generation);
        }
    }

    pub fn live(&self, id: u64) -> Option<&Loan> {
        let (table, key) = self.place(id)?;
        Some(&self.tables[table][key]).filter(|loan| !loan.revoked)
    }

    pub fn revoke(&mut self, id: u64) {
        if let Some((table, key)) = self.place(id) {
            self.tables[table][key].revoked = true;
            self.publish(id as u32 as usize, 0);
        }
    }

    pub fn remove(&mut self, id: u64) -> Option<Loan> {
        let (table, key) = self.place(id)?;
        self.publish(id as u32 as usize, 0);
        Some(self.tables[table].remove(key))
    }

    pub fn revoke_all(&mut self) {
        // A forked child shares the board, and must not end its parent's leases.
        if !self.made_in.is_inherited() {
            for (slot, _) in &self.tables[0] {
                self.publish(slot, 0);
            }
        }
        self.tables.iter_mut().for_each(Slab::clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_are_direct_again_after_a_burst_beyond_the_board() {
        let (mut loans, span) = (<Loans>::new(None), Span::foreign(std::ptr::null(), 0));
        let open = |token| loans.open(token, span.clone(), false, Route::Served, false);
        let leases = Vec::from_iter((0..2 * Board::SLOTS as u64).map(open));
        assert!(!loans.has_direct_slot());
        for (token, lease) in (0..).zip(leases) {
            assert_eq!(loans.remove(lease.id()).map(|it| it.token), Some(token));
            assert!(loans.has_direct_slot());
        }
        let lease = loans.open(0, span, false, Route::Served, false);
        assert!((lease.slot as usize) < Board::SLOTS);
    }
}
