//! What a program does about the ranks of an elastic server.

use super::Cargo;
use crate::{Error, Group, ParameterServer, Result, Weight};
#[cfg(doc)]
use crate::{GroupBuilder, ServerBuilder};

impl<T: Weight> ParameterServer<T> {
    /// The server's ranks as this one last knew them. Those of an [elastic](ServerBuilder::elastic)
    /// server change, and so do this process's rank and their number.
    pub fn group(&self) -> Group {
        match self.core.elastic {
            Some(_) => self.core.group.latest(),
            None => self.core.group.clone(),
        }
    }

    /// [Grows](Group::grow) the group by the processes that wait to join the job, and gives them the
    /// weights, their shards and the step. Returns whether there were any. It is a collective between
    /// two steps, and costs little if there are none.
    ///
    /// A newcomer's first call after its [build](ServerBuilder::build) must match the others' next.
    ///
    /// # Errors
    /// [`Error::Setting`] unless both the server and [its group](GroupBuilder::elastic) are elastic.
    /// [`Error::OutOfTurn`] within a step, and otherwise as [`Group::retrying`].
    pub fn admit(&mut self) -> Result<bool> {
        self.expect_elastic_and_resting("admit a rank")?;
        let has_grown = self.core.group.grow()?.is_some();
        if has_grown {
            self.core.rebalance(Cargo::State)?;
        }
        Ok(has_grown)
    }

    /// The part of [`admit`](Self::admit) that follows the growing. With several servers in a group,
    /// grow it once and call this for each, in the order in which the newcomers build them.
    ///
    /// # Errors
    /// As `admit`.
    pub fn rebalance(&mut self) -> Result<()> {
        self.expect_elastic_and_resting("rebalance")?;
        self.core.rebalance(Cargo::State)
    }

    /// Whether this process came into a job that was running, and got its weights and state from the
    /// other ranks. It must then skip what those did before their first step, such as a load.
    pub fn was_admitted(&self) -> bool {
        self.core.was_admitted
    }

    /// For a framework that saves the state through [`shards_raw`](Self::shards_raw).
    ///
    /// # Errors
    /// [`Error::StateLost`] if the shards have been divided anew without both owners of one.
    pub fn check_state(&self) -> Result<()> {
        self.core.expect_state()
    }

    /// Says that all the state has been written through [`shards_raw`](Self::shards_raw), so that
    /// training goes on after [`Error::StateLost`]. Every rank calls it. If ranks have been lost since
    /// the server's last collective, [`rebalance`](Self::rebalance) before writing.
    pub fn mark_state_loaded(&mut self) {
        self.core.elastic.iter_mut().for_each(|it| it.lost.clear());
    }

    fn expect_elastic_and_resting(&self, action: &'static str) -> Result<()> {
        self.core.elastic.as_ref().ok_or_else(|| Error::Setting {
            name: "the parameter server",
            value: "not elastic".into(),
            expected: "built as elastic, for its ranks to change".into(),
        })?;
        self.core.resting_memory(action).map(drop)
    }
}
