//! A table whose ids are never mistaken for those of earlier entries.

use serde::{Deserialize, Serialize};
use slab::Slab;

/// A slot, with the generation of the entry in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Id {
    slot: u32,
    generation: u32,
}

impl Id {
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
    entries: Slab<(u32, T)>,
    generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            generation: 0,
        }
    }
}

impl<T> Table<T> {
    pub fn next_id(&self) -> Id {
        Id {
            slot: self.entries.vacant_key() as u32,
            generation: self.generation,
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        let id = self.next_id();
        self.entries.insert((id.generation, value));
        self.generation = self.generation.wrapping_add(1);
        id
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        let (generation, value) = self.entries.get(id.slot as usize)?;
        (*generation == id.generation).then_some(value)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let (generation, value) = self.entries.get_mut(id.slot as usize)?;
        (*generation == id.generation).then_some(value)
    }

    pub fn in_slot(&self, slot: u32) -> Option<&T> {
        self.entries.get(slot as usize).map(|(_, value)| value)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        Some(self.entries.remove(id.slot as usize).1)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.entries.iter().map(|(slot, (generation, value))| {
            (
                Id {
                    slot: slot as u32,
                    generation: *generation,
                },
                value,
            )
        })
    }

    /// The ids of the entries that pass `test`, for loops that change the table.
    pub fn select(&self, mut test: impl FnMut(&T) -> bool) -> Vec<Id> {
        self.iter()
            .filter(|(_, value)| test(value))
            .map(|(id, _)| id)
            .collect()
    }
}
