//! `ShardedOptimizer`.

use candle_core::{DType, Result, Tensor};
use candle_nn::{ModuleT, Optimizer, VarBuilder, VarMap};
use tensorverbs::candle::ShardedOptimizer;
use tensorverbs::{AdamW, Group, Sgd, bf16};

use crate::support::{CPU, Model, add, assert_refused, linear_loss, on_ranks, values};

fn descent(group: &Group, map: &VarMap) -> Result<ShardedOptimizer> {
    ShardedOptimizer::new(group, map, map.all_vars(), |it| it.optimizer(Sgd::new(1.)))
}

#[test]
fn a_run_that_resumes_on_fewer_ranks_reaches_candles_one_process_weights() {
    let folder = tempfile::tempdir().unwrap();
    let rate = |step| 0.05 / (step + 1) as f64;
    for (size, steps) in [(3, 4), (2, 8)] {
        on_ranks(size, |group| {
            let model = Model::new(group.rank() + 3 - size)?;
            let vars = model.map.all_vars();
            let mut ours = ShardedOptimizer::<f64>::new(group, &model.map, vars, |server| {
                server.optimizer(AdamW::new(1.))
            })?;
            let resumed = ours.with_server(|server| server.load_if_present(&folder))?;
            assert_eq!(resumed, size == 2);
            for step in ours.server().steps() as usize..steps {
                ours.set_learning_rate(rate(step))?;
                ours.backward_step(&model.loss(step, (group.rank(), size))?)?;
            }
            ours.with_server(|server| server.save(&folder))?;

            let alone = Model::new(0)?;
            let mut candles = candle_nn::AdamW::new_lr(alone.map.all_vars(), 1.)?;
            for step in 0..steps {
                candles.set_learning_rate(rate(step));
                candles.backward_step(&alone.loss(step, (0, 1))?)?;
            }
            model.assert_near(&alone);
            Ok(())
        });
    }
}

#[test]
fn missing_gradients_samples_and_clipping_are_the_servers() {
    on_ranks(2, |group| {
        let map = VarMap::new();
        let vars = ["a", "b", "c"].map(|it| add(&map, it, DType::F32, &[1], 8.).unwrap());
        let mut optimizer = ShardedOptimizer::<f32>::new(group, &map, map.all_vars(), |server| {
            server.optimizer(Sgd::new(1.)).clip_norm(100.)
        })?;
        optimizer.backward_step(&linear_loss(vars.iter().map(|var| (var, 1.)))?)?;
        let samples = [1, 3][group.rank()];
        optimizer.with_server(|server| server.split()?.1.set_samples(samples))?;
        let own = [(&vars[0], 16.), (&vars[1], 4.)][group.rank()];
        let report = optimizer.backward_step(&linear_loss([own])?)?;
        assert_eq!(report.gradient_norm(), Some(5.));
        assert_eq!(vars.map(|it| values(&it)[0]), [3., 4., 7.]);
        Ok(())
    });
}

#[test]
fn master_weights_keep_updates_that_bf16_would_lose() {
    on_ranks(2, |group| {
        let map = VarMap::new();
        let var = add(&map, "w", DType::BF16, &[2], 256.)?;
        assert_refused(descent(group, &map), "cannot be in a server of f32");
        let mut optimizer = ShardedOptimizer::<bf16>::new(group, &map, map.all_vars(), |server| {
            server.optimizer(Sgd::new(0.25))
        })?;
        for _ in 0..8 {
            optimizer.backward_step(&linear_loss([(&var, 1.)])?)?;
        }
        assert_eq!(values(&var), [254.; 2]);
        Ok(())
    });
}

#[test]
fn weights_that_are_loaded_too_late_are_not_silently_undone() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(2, |group| {
        let mut map = VarMap::new();
        let var = add(&map, "w", DType::F32, &[1], 0.)?;
        let mut optimizer = descent(group, &map)?;
        if group.rank() == 1 {
            map.set_one("w", Tensor::new(&[3f32], CPU)?)?;
        }
        let outcome = optimizer.backward_step(&linear_loss([(&var, 1.)])?);
        assert_refused(outcome, r#"on rank 1, "w" (f32[1]) was set outside"#);

        let mut optimizer = descent(group, &map)?;
        optimizer.backward_step(&linear_loss([(&var, 1.)])?)?;
        optimizer.with_server(|server| server.save(&folder))?;
        map.set_one("w", Tensor::new(&[3f32], CPU)?)?;
        let outcome = optimizer.backward_step(&linear_loss([(&var, 1.)])?);
        assert_refused(outcome, "was set outside");
        let absent = folder.path().join("absent");
        let outcome = optimizer.with_server(|server| server.load_if_present(absent));
        assert_refused(outcome, "was set outside");
        assert_eq!(values(&var), [3.]);
        Ok(())
    });
}

#[test]
fn a_checkpoint_holds_the_variables_that_are_not_trained() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(2, |group| {
        for resumes in [false, true] {
            let mut map = VarMap::new();
            let weight = add(&map, "w", DType::F32, &[1], 0.)?;
            let mean = add(&map, "mean", DType::F64, &[2], 0.)?;
            let count = add(&map, "count", DType::I64, &[1], 0.)?;
            let mut optimizer =
                ShardedOptimizer::<f32>::new(group, &map, vec![weight.clone()], |it| {
                    it.optimizer(Sgd::new(1.))
                })?;
            if resumes {
                optimizer.with_server(|server| server.load(&folder))?;
            } else {
                map.set_one("mean", Tensor::new(&[0.5, 2.], CPU)?)?;
                map.set_one("count", Tensor::new(&[9i64], CPU)?)?;
                optimizer.backward_step(&linear_loss([(&weight, 1.)])?)?;
                optimizer.with_server(|server| server.save(&folder))?;
            }
            let all = [&weight, &mean, &count].map(|it| values(it)).concat();
            assert_eq!(all, [-1., 0.5, 2., 9.]);
        }
        Ok(())
    });
}

#[test]
fn running_statistics_are_refused_unless_they_are_left_out() {
    on_ranks(2, |group| {
        let map = VarMap::new();
        let builder = VarBuilder::from_varmap(&map, DType::F32, CPU);
        let norm = candle_nn::batch_norm(1, 1e-5, builder)?;
        let batch = Tensor::new(&[[9f32], [11.]], CPU)?;
        let loss = |is_training| norm.forward_t(&batch, is_training)?.sum_all();

        let mut optimizer = descent(group, &map)?;
        optimizer.backward_step(&loss(false)?)?;
        let words = r#""running_mean" (f32[1]) was set outside"#;
        assert_refused(optimizer.backward_step(&loss(true)?), words);

        let all = map.data().lock().unwrap().clone();
        let vars = vec![all["weight"].clone(), all["bias"].clone()];
        let mut optimizer = ShardedOptimizer::<f32>::new(group, &map, vars, |server| {
            server.optimizer(Sgd::new(1.))
        })?;
        optimizer.backward_step(&loss(true)?)?;
        assert_eq!(values(&all["bias"]), [-4.]);
        assert!((values(norm.running_mean())[0] - 1.9).abs() < 1e-6);
        Ok(())
    });
}
