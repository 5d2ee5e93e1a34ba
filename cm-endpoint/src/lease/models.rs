//! Every interleaving of an owner who ends a lease and reuses its memory, and a holder who reads it.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU8;

use super::generations::Words;
use super::{AccessPath, GenerationTable, Lease, LeaseTable, Lender};
use crate::Span;
use crate::atomic::model::{Modelled, hold_and_need_every_ordering};

const LENT: u8 = 1;
const REUSED: u8 = 2;

type OneWord = Rc<Modelled>;

impl Words for OneWord {
    type Word = Modelled;

    fn get(&self, slot: u32) -> Option<&Modelled> {
        (slot == 0).then_some(self)
    }
}

fn open(leases: &mut LeaseTable<OneWord>) -> Lease {
    let span = Span::foreign(std::ptr::null(), 0);
    leases.open(Lender::User(0), span, false, AccessPath::Served)
}

fn reused_bytes_are_never_trusted(end: fn(&mut LeaseTable<OneWord>, Lease)) {
    let generations = GenerationTable(OneWord::default());
    let mut leases = LeaseTable::new(Some(generations.clone()));
    // The two ends are meant to race on these, and a copy gives them no order.
    let bytes = Rc::new([LENT; 2].map(AtomicU8::new));
    let (lease, mapped) = (open(&mut leases), bytes.clone());
    assert!(generations.is_live(&lease));
    loom::thread::spawn(move || {
        let copy = mapped.each_ref().map(|byte| byte.load(Relaxed));
        assert!(copy == [LENT; 2] || !generations.is_live(&lease));
    });
    end(&mut leases, lease);
    bytes.iter().for_each(|byte| byte.store(REUSED, Relaxed));
}

#[test]
fn a_holder_never_trusts_bytes_that_their_owner_has_reused() {
    let models: [fn(); _] = [
        || reused_bytes_are_never_trusted(|leases, lease| leases.revoke(lease.id())),
        || reused_bytes_are_never_trusted(|leases, _| leases.revoke_all()),
        || {
            reused_bytes_are_never_trusted(|leases, lease| {
                leases.remove(lease.id());
                assert_eq!(open(leases).slot, lease.slot);
            });
        },
    ];
    hold_and_need_every_ordering(&models, 2);
}
