//! The parameter server over a framework's flat buffers, for the sharded optimizers.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorverbs::{Adam, AdamW, DType, Gpu, ParameterServer, Sgd, bf16, f16};

use crate::array::{Array, Shape};
use crate::blocking::blocking;
use crate::door::Door;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::tensor::gpu_of;

/// A dict of one parameter group's hyperparameters, under torch's names.
#[derive(FromPyObject)]
enum Rule {
    #[pyo3(from_item_all)]
    Adam {
        lr: f64,
        weight_decay: f64,
        betas: (f64, f64),
        eps: f64,
        decoupled_weight_decay: bool,
    },
    #[pyo3(from_item_all)]
    Sgd {
        lr: f64,
        weight_decay: f64,
        momentum: f64,
        nesterov: bool,
    },
}

/// Evaluates `$body` with the rule's optimizer, whichever type that has.
macro_rules! with_optimizer {
    ($rule:expr, |$optimizer:ident| $body:expr) => {
        match $rule {
            Rule::Adam {
                lr,
                weight_decay,
                betas,
                eps,
                decoupled_weight_decay,
            } => {
                macro_rules! adam {
                    ($type:ident) => {{
                        let $optimizer = $type::new(lr).betas(betas.0, betas.1);
                        let $optimizer = $optimizer.epsilon(eps).weight_decay(weight_decay);
                        $body
                    }};
                }
                if decoupled_weight_decay {
                    adam!(AdamW)
                } else {
                    adam!(Adam)
                }
            }
            Rule::Sgd {
                lr,
                weight_decay,
                momentum,
                nesterov,
            } => {
                let $optimizer = Sgd::new(lr).momentum(momentum).nesterov(nesterov);
                let $optimizer = $optimizer.weight_decay(weight_decay);
                $body
            }
        }
    };
}

enum Typed {
    F64(ParameterServer<f64>),
    F32(ParameterServer<f32>),
    Bf16(ParameterServer<bf16>),
    F16(ParameterServer<f16>),
}

/// Evaluates `$body` without the GIL, with the server of whichever type.
macro_rules! with_server {
    ($this:expr, $py:expr, |$server:ident| $body:expr) => {
        blocking($py, || -> Result<_> {
            match &mut *$this.server.lock() {
                Some(Typed::F64($server)) => Ok($body),
                Some(Typed::F32($server)) => Ok($body),
                Some(Typed::Bf16($server)) => Ok($body),
                Some(Typed::F16($server)) => Ok($body),
                None => Err(Error::Own("AbortedError", "the optimizer is closed".into())),
            }
        })
    };
}

/// A `RawShard`: its index, the count, the range, the state's names and addresses, and that of the sums.
type Shard = (
    usize,
    usize,
    (usize, usize),
    Vec<(&'static str, usize)>,
    Option<usize>,
);

/// A parameter server. Its methods are those of the Rust type.
#[pyclass(frozen, module = "tensorverbs._native")]
pub struct Server {
    server: Mutex<Option<Typed>>,
    gpu: Option<Gpu>,
    _door: Option<Arc<Door>>,
}

#[pymethods]
impl Server {
    /// Both arrays hold the `parameters` back to back. Each has a name, a length, and the index of its rule.
    #[new]
    fn new(
        group: &Group,
        weights: &Bound<'_, PyAny>,
        gradients: &Bound<'_, PyAny>,
        parameters: Vec<(String, usize, usize)>,
        rules: Vec<Rule>,
        bucket_bytes: usize,
        elastic: bool,
    ) -> Result<Self> {
        let py = weights.py();
        let weights = Array::of(weights, Shape::Flat)?.into_tensor()?;
        let gradients = Array::of(gradients, Shape::Flat)?.into_tensor()?;
        let (gpu, dtype) = (gpu_of(&weights)?, weights.dtype());
        macro_rules! build {
            ($type:ty) => {{
                let shapes = parameters.iter().map(|it| (&it.0, [it.1]));
                let mut builder = ParameterServer::<$type>::builder(&group.group)
                    .bucket_bytes(bucket_bytes)
                    .elastic(elastic)
                    .buffers(weights, gradients, shapes);
                if let Some(gpu) = &gpu {
                    builder = builder.gpu(gpu);
                }
                for (index, rule) in rules.into_iter().enumerate() {
                    let members = parameters.iter().filter(|it| it.2 == index).map(|it| &it.0);
                    let name = index.to_string();
                    builder =
                        with_optimizer!(rule, |it| builder.parameter_group(name, it, members));
                }
                builder.build()?
            }};
        }
        let server = blocking(py, || match dtype {
            DType::F64 => Ok(Typed::F64(build!(f64))),
            DType::F32 => Ok(Typed::F32(build!(f32))),
            DType::BF16 => Ok(Typed::Bf16(build!(bf16))),
            DType::F16 => Ok(Typed::F16(build!(f16))),
            _ => Err(Error::argument(format!("{dtype} cannot be trained"))),
        })?;
        Ok(Self {
            server: Mutex::new(Some(server)),
            gpu,
            _door: group.door.clone(),
        })
    }

    fn set_optimizer(&self, py: Python<'_>, index: usize, rule: Rule) -> Result<()> {
        let name = index.to_string();
        with_server!(self, py, |server| {
            with_optimizer!(rule, |it| server.set_optimizer(&name, it)?)
        })
    }

    /// On a GPU, the gradients are ready after what has been put in `stream`.
    fn mark_ready(&self, py: Python<'_>, name: &str, stream: usize) -> Result<()> {
        with_server!(self, py, |server| match &self.gpu {
            Some(gpu) => {
                // SAFETY: the framework names the stream as one of this device.
                let fence = unsafe { gpu.fence(std::ptr::without_provenance_mut(stream)) }?;
                server.split()?.1.mark_ready_after(name, fence)?;
            }
            None => server.split()?.1.mark_ready(name)?,
        })
    }

    fn mark_absent(&self, py: Python<'_>, name: &str) -> Result<()> {
        with_server!(self, py, |server| server.split()?.1.mark_absent(name)?)
    }

    fn step(&self, py: Python<'_>) -> Result<()> {
        with_server!(self, py, |server| server.step().map(drop)?)
    }

    fn sum_gradients(&self, py: Python<'_>) -> Result<()> {
        with_server!(self, py, |server| server.sum_gradients().map(drop)?)
    }

    fn leave_out(&self, py: Python<'_>, name: &str) -> Result<()> {
        with_server!(self, py, |server| server.leave_out(name)?)
    }

    fn update_weights(&self, py: Python<'_>, scale: f64) -> Result<()> {
        with_server!(self, py, |server| server.update_weights(scale)?)
    }

    fn discard_sums(&self, py: Python<'_>) -> Result<()> {
        with_server!(self, py, |server| server.discard_sums()?)
    }

    /// In the state, the master weights are `"master_weights"`.
    fn shards_raw(&self, py: Python<'_>, name: &str) -> Result<Vec<Shard>> {
        with_server!(self, py, |server| {
            let shards = server.shards_raw(name)?.into_iter().map(|it| {
                let master = it.master_weights.map(|at| ("master_weights", at));
                let rows = it.values.into_iter().chain(master);
                let rows = rows.map(|(name, at)| (name, at.expose_provenance()));
                let sums = it.gradients.map(|at| at.expose_provenance());
                let range = (it.range.start, it.range.end);
                (it.index, it.count, range, rows.collect(), sums)
            });
            shards.collect()
        })
    }

    fn rebalance(&self, py: Python<'_>) -> Result<()> {
        with_server!(self, py, |server| server.rebalance()?)
    }

    fn was_admitted(&self, py: Python<'_>) -> Result<bool> {
        with_server!(self, py, |server| server.was_admitted())
    }

    fn check_state(&self, py: Python<'_>) -> Result<()> {
        with_server!(self, py, |server| server.check_state()?)
    }

    fn mark_state_loaded(&self, py: Python<'_>) -> Result<()> {
        with_server!(self, py, |server| server.mark_state_loaded())
    }

    fn updates(&self, py: Python<'_>, name: &str) -> Result<u64> {
        with_server!(self, py, |server| server.updates(name)?)
    }

    fn set_updates(&self, py: Python<'_>, name: &str, count: u64) -> Result<()> {
        with_server!(self, py, |server| server.set_updates(name, count)?)
    }

    /// Frees the state, unless another thread is in a call.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.server.try_lock().and_then(|mut it| it.take())));
    }
}
