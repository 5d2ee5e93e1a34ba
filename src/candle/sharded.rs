//! The parameter server as the optimizer of a candle model.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, WithDType, bail};
use candle_nn::VarMap;
use tensor_transport::Layout;
use zerocopy::{FromBytes, IntoBytes};

use super::agreement::on_every_rank;
use super::replica::{Replica, Variable};
use super::tensors::{dtype_of, like, with_bytes};
use super::wrap;
use crate::{Group, ParameterServer, ServerBuilder, StepReport, Weight};

/// Trains candle's variables of type `T` with a [`ParameterServer`] in host memory. Each rank keeps
/// only its share of the optimizer's state, and 16-bit variables get `f32` master weights.
///
/// ```no_run
/// # fn train(map: &candle_nn::VarMap, loss: impl Fn() -> candle_core::Tensor) -> candle_core::Result<()> {
/// use tensorverbs::AdamW;
/// use tensorverbs::candle::ShardedOptimizer;
///
/// let group = tensorverbs::candle::join_from_env()?;
/// let mut optimizer = ShardedOptimizer::<f32>::new(&group, map, map.all_vars(), |server| {
///     server.optimizer(AdamW::new(1e-3)).clip_norm(1.0)
/// })?;
/// optimizer.with_server(|server| server.load_if_present("checkpoint"))?;
/// while optimizer.server().steps() < 1000 {
///     optimizer.backward_step(&loss())?;
/// }
/// optimizer.with_server(|server| server.save("checkpoint"))
/// # }
/// ```
///
/// The server has the weights, and the trained variables are copies that nothing else may set. So
/// load pretrained weights first or through the server, and leave the running statistics of batch
/// normalisation out of the variables to train. The server saves and loads those too.
#[derive(Debug)]
pub struct ShardedOptimizer<T = f32> {
    replica: Replica,
    server: ParameterServer<T>,
}

impl<T: Weight + WithDType> ShardedOptimizer<T> {
    /// Gives every rank rank 0's values of all the variables in `map`, and builds a server whose
    /// parameters are `vars`, under their names in `map`, and whose untrained tensors are the rest.
    /// `configure` gives it an optimizer, and any other settings. It is a collective.
    ///
    /// # Errors
    /// As [`DataParallel::from_varmap`](super::DataParallel::from_varmap) and
    /// [`ServerBuilder::build`], and if one of `vars` is a float of another type than `T`.
    pub fn new<'a>(
        group: &'a Group,
        map: &VarMap,
        vars: Vec<Var>,
        configure: impl FnOnce(ServerBuilder<'a, T>) -> ServerBuilder<'a, T>,
    ) -> Result<Self> {
        let replica = Replica::join(group, map, &vars)?;
        let builder = (replica.trained()).try_fold(ParameterServer::builder(group), declare);
        let builder = builder.and_then(|it| replica.untrained().try_fold(it, declare_untrained));
        let server = configure(on_every_rank(group, builder)?).build();
        Ok(Self {
            replica,
            server: server.map_err(wrap)?,
        })
    }

    /// Combines every rank's gradients, and updates the variables. It is a collective. A variable
    /// with no gradient is [absent](crate::Gradients::mark_absent).
    ///
    /// # Errors
    /// On every rank, if a gradient has another dtype or shape than its variable, or a variable has
    /// been set by something else. The group survives these. Otherwise as [`ParameterServer::step`].
    pub fn step(&mut self, gradients: &GradStore) -> Result<StepReport> {
        let own = (self.replica.trained()).map(|variable| {
            if self.is_changed(variable)? {
                return Err(set_outside(variable));
            }
            Ok((&variable.name, variable.gradient(gradients)?))
        });
        let own: Vec<_> = on_every_rank(&self.replica.group, own.collect())?;
        let (_, mut slots) = self.server.split().map_err(wrap)?;
        for (name, gradient) in own {
            if let Some(gradient) = gradient {
                // Only the bytes of an empty gradient can be misaligned.
                let set = |bytes: &[u8]| {
                    slots.set(name, <[T]>::ref_from_bytes(bytes).unwrap_or_default())
                };
                with_bytes(gradient, set)?.map_err(wrap)?;
            }
        }
        let report = self.server.step().map_err(wrap)?;
        self.copy_trained().map(|()| report)
    }

    /// A [`step`](Self::step) with the gradients of `loss`.
    ///
    /// # Errors
    /// As `step`, and [`Tensor::backward`].
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<StepReport> {
        self.step(&loss.backward()?)
    }

    /// Sets the learning rate of all variables for the steps that follow.
    ///
    /// # Errors
    /// As [`ParameterServer::set_learning_rate`].
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.server.set_learning_rate(rate).map_err(wrap)
    }

    /// The server, for reading its steps, rates and metadata.
    pub fn server(&self) -> &ParameterServer<T> {
        &self.server
    }

    /// Lends the server, as for loading or saving, with the present values of the untrained variables.
    /// Then it copies the server's values to all the variables.
    ///
    /// # Errors
    /// Those of `action` and of [`ParameterServer::weights`], and if a trained variable has been set
    /// by something else and `action` has not loaded it. The variables then stay as they are.
    pub fn with_server<R>(
        &mut self,
        action: impl FnOnce(&mut ParameterServer<T>) -> crate::Result<R>,
    ) -> Result<R> {
        for Variable { name, var, .. } in self.replica.untrained() {
            with_bytes(var, |bytes| self.server.set_untrained_bytes(name, bytes))?.map_err(wrap)?;
        }
        let strays = (self.replica.trained()).filter(|it| self.is_changed(it).unwrap_or(false));
        let strays = strays.map(|it| Ok((it, self.weights_of(it)?.to_vec())));
        let strays = Result::<Vec<_>>::from_iter(strays)?;
        let outcome = action(&mut self.server).map_err(wrap);
        // An action may load a checkpoint, and fail at something else.
        let copy = || {
            for (variable, before) in strays {
                if self.weights_of(variable)? == before {
                    return Err(set_outside(variable));
                }
            }
            self.copy_trained().and_then(|()| self.copy_untrained())
        };
        let copied = copy();
        outcome.and_then(|value| copied.map(|()| value))
    }

    fn copy_trained(&self) -> Result<()> {
        (self.replica.trained())
            .try_for_each(|it| it.var.set(&like(&it.var, self.weights_of(it)?)?))
    }

    /// Only a load changes them, so most are left alone.
    fn copy_untrained(&self) -> Result<()> {
        let weights = self.server.weights().map_err(wrap)?;
        for Variable { name, var, .. } in self.replica.untrained() {
            let kept = (weights.untrained(name).and_then(|it| it.as_bytes())).map_err(wrap)?;
            if !with_bytes(var, |bytes| bytes == kept)? {
                var.set(&like(var, kept)?)?;
            }
        }
        Ok(())
    }

    fn weights_of(&self, variable: &Variable) -> Result<&[u8]> {
        let weights = self.server.weights().and_then(|it| it.get(&variable.name));
        weights.map(IntoBytes::as_bytes).map_err(wrap)
    }

    fn is_changed(&self, variable: &Variable) -> Result<bool> {
        let weights = self.weights_of(variable)?;
        with_bytes(&variable.var, |bytes| bytes != weights)
    }
}

fn set_outside(variable: &Variable) -> candle_core::Error {
    candle_core::Error::msg(format!(
        "{variable} was set outside the optimizer, and a step would undo that; set it before making \
         the optimizer or with the server's load_weights, or leave it out of the variables to train"
    ))
}

fn declare<'a, T: Weight + WithDType>(
    builder: ServerBuilder<'a, T>,
    variable: &Variable,
) -> Result<ServerBuilder<'a, T>> {
    let (Variable { name, var, .. }, dtype) = (variable, <T as WithDType>::DTYPE);
    if var.dtype() != dtype {
        bail!(
            "{variable} cannot be in a server of {}; make an optimizer for each dtype, or use \
             DataParallel",
            dtype.as_str()
        )
    }
    Ok(builder.shaped_parameter(name, var.dims(), var.flatten_all()?.to_vec1::<T>()?))
}

fn declare_untrained<'a, T: Weight>(
    builder: ServerBuilder<'a, T>,
    Variable { name, var, .. }: &Variable,
) -> Result<ServerBuilder<'a, T>> {
    let layout = Layout::new(dtype_of(var.dtype())?, var.dims()).map_err(wrap)?;
    Ok(builder.untrained_bytes(name, &layout, with_bytes(var, <[u8]>::to_vec)?))
}
