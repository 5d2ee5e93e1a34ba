//! An optimizer of candle's, fed with the average of all ranks' gradients.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, bail};
use candle_nn::{Optimizer, VarMap};

use super::agreement::on_every_rank;
use super::buckets::Entry;
use super::replica::Replica;
use super::{buckets, wrap};
use crate::{Group, ReduceOp};

/// Makes an [`Optimizer`] of candle's data-parallel. All ranks start from rank 0's variables, and
/// each [`step`](Optimizer::step) averages their gradients before `O` sees them, so they stay alike.
///
/// Variables are paired by their names in a [`VarMap`]. To train only some of them, give those to
/// [`Optimizer::new`], with the group, the map and `O`'s settings. Making one and stepping it are
/// collectives, and every rank gives `O` the same settings.
#[derive(Debug)]
pub struct DataParallel<O> {
    replica: Replica,
    inner: O,
}

impl<O: Optimizer> DataParallel<O> {
    /// Trains all the variables that `map` has now.
    ///
    /// # Errors
    /// On every rank, if any has no variable to train, one whose dtype cannot travel or be averaged,
    /// or other names, dtypes or shapes than rank 0. The group survives that. Otherwise as
    /// [`Group::barrier`].
    pub fn from_varmap(group: &Group, map: &VarMap, config: O::Config) -> Result<Self> {
        Self::new(map.all_vars(), (group.clone(), map.clone(), config))
    }

    /// The first half of a step, for clipping or checking the gradients before you give them to the
    /// [inner optimizer](Self::inner_mut). It is a collective.
    ///
    /// A variable with no gradient on some ranks counts as zero there. One with none on any rank
    /// has none in the result.
    ///
    /// # Errors
    /// On every rank, if the learning rates differ or a gradient has another dtype or shape than
    /// its variable. The group survives that. Otherwise as [`Group::barrier`].
    pub fn average(&self, gradients: &GradStore) -> Result<GradStore> {
        self.average_of(self.own_entries(gradients))
    }

    fn own_entries(&self, gradients: &GradStore) -> Result<Vec<Entry<'_>>> {
        (self.replica.trained())
            .map(|it| Ok((&it.var, it.gradient(gradients)?.cloned())))
            .collect()
    }

    fn average_of(&self, own: Result<Vec<Entry<'_>>>) -> Result<GradStore> {
        let group = &self.replica.group;
        let own = on_every_rank(group, own)?;
        let is_wanted = self.census(own.iter().map(|(_, gradient)| gradient.is_some()))?;
        let wanted = own.into_iter().zip(is_wanted);
        let mut averages = GradStore::default();
        buckets::exchange(
            group,
            wanted.filter_map(|(entry, is_wanted)| is_wanted.then_some(entry)),
            |bucket| Ok(group.all_reduce_tensor(bucket, ReduceOp::Avg)?),
            |var, average| {
                averages.insert(var, average);
                Ok(())
            },
        )?;
        Ok(averages)
    }

    /// Says for each variable whether any rank has a gradient, and compares the learning rates.
    fn census(&self, has_gradient: impl Iterator<Item = bool>) -> Result<Vec<bool>> {
        let rate = self.inner.learning_rate().to_bits();
        let mut words = vec![rate, !rate];
        words.extend(has_gradient.map(u64::from));
        (self.replica.group.all_reduce(&mut words, ReduceOp::Max)).map_err(wrap)?;
        let (least, most) = (!words[1], words[0]);
        if least != most {
            bail!(
                "the ranks' learning rates differ, from {} to {}; set the same on every rank",
                f64::from_bits(least),
                f64::from_bits(most)
            )
        }
        Ok(words[2..].iter().map(|&word| word != 0).collect())
    }

    /// Gives every rank `root`'s values of all the map's variables, trained or not. It is a
    /// collective. Use it after one rank has loaded weights, or for the running statistics of batch
    /// normalisation, which are each rank's own.
    ///
    /// # Errors
    /// As [`Group::broadcast`].
    pub fn broadcast(&self, root: usize) -> Result<()> {
        self.replica.broadcast(root)
    }

    /// The optimizer that this one wraps.
    pub fn inner(&self) -> &O {
        &self.inner
    }

    /// The same, for changing its settings, or for stepping it with an [`average`](Self::average).
    pub fn inner_mut(&mut self) -> &mut O {
        &mut self.inner
    }
}

impl<O: Optimizer> Optimizer for DataParallel<O> {
    /// The group, a map that names every variable to train, and `O`'s settings.
    type Config = (Group, VarMap, O::Config);

    fn new(vars: Vec<Var>, (group, map, config): Self::Config) -> Result<Self> {
        let replica = Replica::join(&group, &map, &vars)?;
        // In one order everywhere, for an optimizer that adds across variables.
        let vars = replica.trained().map(|it| it.var.clone()).collect();
        let inner = on_every_rank(&group, O::new(vars, config))?;
        Ok(Self { replica, inner })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let averages = self.average(gradients)?;
        self.inner.step(&averages)
    }

    /// Unlike `step`, it frees each gradient as its average arrives.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let own = self.own_entries(&loss.backward()?);
        let averages = self.average_of(own)?;
        self.inner.step(&averages)
    }

    fn learning_rate(&self) -> f64 {
        self.inner.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.inner.set_learning_rate(rate);
    }
}
