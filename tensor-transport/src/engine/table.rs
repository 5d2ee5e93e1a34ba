//! A table whose ids are never mistaken for those of earlier entries.

use serde::{Deserialize, Serialize};
use slab::Slab;

/// A slot, with the generation of the entry in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Id {
    #[serde(with = "postcard::fixint::le")]
    slot: u32,
    #[serde(with = "postcard::fixint::le")]
    generation: u32,
}

impl Id {
    /// No entry has it.
    pub const NONE: Self = Self {
        slot: u32::MAX,
        generation: 0,
    };

    pub fn slot(self) -> u32 {
        self.slot
    }

    pub fn token(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.slot)
    }

    pub fn from_token(token: u64) -> Self {
        Self {
            slot: token as u32,
            generation: (token >> 32) as u32,
        }
    }
}

pub(crate) struct Table<T> {
    generations: Slab<u32>,
    /// By slot. They are large, and a slab would copy each several times on its way in and out.
    values: Vec<Option<T>>,
    generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            generations: Slab::new(),
            values: Vec::new(),
            generation: 0,
        }
    }
}

impl<T> Table<T> {
    pub fn next_id(&self) -> Id {
        Id {
            slot: self.generations.vacant_key() as u32,
            generation: self.generation,
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        let (id, place) = self.vacancy();
        *place = Some(value);
        id
    }

    /// The place of a new entry, which the caller fills.
    pub fn vacancy(&mut self) -> (Id, &mut Option<T>) {
        let id = self.next_id();
        let slot = self.generations.insert(id.generation);
        self.generation = self.generation.wrapping_add(1);
        if slot == self.values.len() {
            self.values.resize_with(slot + 1, || None);
        }
        (id, &mut self.values[slot])
    }

    fn slot_of(&self, id: Id) -> Option<usize> {
        let slot = id.slot as usize;
        (self.generations.get(slot) == Some(&id.generation)).then_some(slot)
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        self.values[self.slot_of(id)?].as_ref()
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let slot = self.slot_of(id)?;
        self.values[slot].as_mut()
    }

    pub fn in_slot(&self, slot: u32) -> Option<&T> {
        self.values.get(slot as usize)?.as_ref()
    }

    fn vacate(&mut self, id: Id) -> Option<&mut Option<T>> {
        let slot = self.slot_of(id)?;
        self.generations.remove(slot);
        Some(&mut self.values[slot])
    }

    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.vacate(id)?.take()
    }

    /// Drops the entry where it lies.
    pub fn erase(&mut self, id: Id) {
        if let Some(place) = self.vacate(id) {
            *place = None;
        }
    }

    pub fn len(&self) -> usize {
        self.generations.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.generations.iter().filter_map(|(slot, &generation)| {
            let id = Id {
                slot: slot as u32,
                generation,
            };
            Some((id, self.values[slot].as_ref()?))
        })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.values.iter_mut().flatten()
    }

    /// The ids of the entries that pass `test`, for loops that change the table.
    pub fn select(&self, mut test: impl FnMut(&T) -> bool) -> Vec<Id> {
        Vec::from_iter(self.iter().filter_map(|(id, it)| test(it).then_some(id)))
    }
}
