//! Running models under loom, and showing that they would notice a weaker ordering.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::{Location, catch_unwind};
use std::sync::atomic::Ordering::{self, Relaxed};

use super::Atomic;

type CallSite = &'static Location<'static>;

// Loom runs all of a model's threads on the thread of its test.
thread_local! {
    /// Every place in the source that has asked for more than `Relaxed`.
    static ORDERED: RefCell<BTreeSet<CallSite>> = const { RefCell::new(BTreeSet::new()) };
    static WEAKENED: Cell<Option<CallSite>> = const { Cell::new(None) };
}

#[track_caller]
fn granted(order: Ordering) -> Ordering {
    let site = Location::caller();
    if order == Relaxed || WEAKENED.get() == Some(site) {
        return Relaxed;
    }
    ORDERED.with_borrow_mut(|sites| sites.insert(site));
    order
}

/// An atomic of either width.
pub struct Modelled(loom::sync::atomic::AtomicU64);

impl Default for Modelled {
    fn default() -> Self {
        Self(loom::sync::atomic::AtomicU64::new(0))
    }
}

impl<T: Into<u64> + TryFrom<u64, Error: std::fmt::Debug>> Atomic<T> for Modelled {
    #[track_caller]
    fn load(&self, order: Ordering) -> T {
        self.0.load(granted(order)).try_into().unwrap()
    }

    #[track_caller]
    fn store(&self, value: T, order: Ordering) {
        self.0.store(value.into(), granted(order));
    }

    #[track_caller]
    fn swap(&self, value: T, order: Ordering) -> T {
        let old = self.0.swap(value.into(), granted(order));
        old.try_into().unwrap()
    }

    #[track_caller]
    fn fence(order: Ordering) {
        match granted(order) {
            Relaxed => {}
            order => loom::sync::atomic::fence(order),
        }
    }
}

/// Requires that the models hold, that they meet so many `orderings` and fences, and that one of
/// them fails when any of those is made `Relaxed`.
pub fn hold_and_need_every_ordering(models: &[fn()], orderings: usize) {
    let explore = |model: fn()| loom::model::Builder::new().check(model);
    models.iter().copied().for_each(explore);
    let sites = ORDERED.take();
    assert_eq!(sites.len(), orderings, "{sites:#?}");
    for site in sites {
        println!("weakening {site}");
        WEAKENED.set(Some(site));
        let fails = |&model: &fn()| catch_unwind(|| explore(model)).is_err();
        assert!(models.iter().any(fails), "no model needs {site}");
    }
}
