//! A training step through each adapter, beside the same step with candle alone.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, SGD, VarBuilder, VarMap};
use tensorverbs::Group;
use tensorverbs::candle::{DataParallel, ShardedOptimizer};

use crate::{report, time};

const LAYERS: usize = 12;
const BATCH: usize = 16;
const RATE: f64 = 1e-3;

type Step = Box<dyn FnMut(&Tensor) -> candle_core::Result<()>>;

pub fn steps(group: &Group) -> Result<()> {
    for width in [64, 1024] {
        let ours = tensorverbs::Sgd::new(RATE);
        compare::<SGD>(group, "SGD", width, RATE, ours)?;
        let ours = tensorverbs::AdamW::new(RATE);
        compare::<AdamW>(group, "AdamW", width, ParamsAdamW::default(), ours)?;
    }
    Ok(())
}

fn compare<O: Optimizer<Config: Clone> + 'static>(
    group: &Group,
    name: &str,
    width: usize,
    config: O::Config,
    ours: impl tensorverbs::Optimizer + Clone,
) -> Result<()> {
    for column in ["alone", "`DataParallel`", "`ShardedOptimizer`"] {
        let (map, mut model) = (VarMap::new(), candle_nn::seq());
        let variables = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        for layer in 0..LAYERS {
            let linear = candle_nn::linear(width, width, variables.pp(layer))?;
            model = model.add(linear).add_fn(Tensor::tanh);
        }
        let mut step: Step = match column {
            "alone" => stepping(O::new(map.all_vars(), config.clone())?),
            "`DataParallel`" => {
                stepping(DataParallel::<O>::from_varmap(group, &map, config.clone())?)
            }
            _ => {
                let mut it = ShardedOptimizer::<f32>::new(group, &map, map.all_vars(), |it| {
                    it.optimizer(ours.clone())
                })?;
                Box::new(move |loss| it.backward_step(loss).map(drop))
            }
        };
        let input = Tensor::randn(0f32, 1.0, (BATCH, width), &Device::Cpu)?;
        let mut whole = || Ok(step(&model.forward(&input)?.sqr()?.mean_all()?)?);
        let cell = format!("{name}, {LAYERS} layers of {width}|{column}");
        report(group, &cell, 5, |_| Ok(time(group, &mut whole)?.1))?;
    }
    Ok(())
}

fn stepping(mut optimizer: impl Optimizer + 'static) -> Step {
    Box::new(move |loss| optimizer.backward_step(loss))
}
