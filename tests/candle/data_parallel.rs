//! `DataParallel`.

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, SGD, VarMap};
use tensorverbs::Group;
use tensorverbs::candle::DataParallel;

use crate::support::{
    CPU, Model, add, assert_refused, insert, linear_loss, on_link, on_ranks, values,
};

/// A step takes the average gradient off each weight.
fn descent(group: &Group, map: &VarMap) -> Result<DataParallel<SGD>> {
    DataParallel::from_varmap(group, map, 1.)
}

/// The same loop serves for candle's optimizer and for ours.
fn train(model: &Model, mut optimizer: impl Optimizer, part: (usize, usize)) -> Result<()> {
    for step in 0..8 {
        optimizer.set_learning_rate(optimizer.learning_rate() * 0.9);
        optimizer.backward_step(&model.loss(step, part)?)?;
    }
    Ok(())
}

fn assert_matches_one_process<O: Optimizer<Config: Clone + Sync>>(config: O::Config) {
    on_ranks(3, |group| {
        let (model, alone) = (Model::new(group.rank())?, Model::new(0)?);
        let ours = DataParallel::<O>::from_varmap(group, &model.map, config.clone())?;
        train(&model, ours, (group.rank(), 3))?;
        let candles = O::new(alone.map.all_vars(), config.clone())?;
        train(&alone, candles, (0, 1))?;
        model.assert_near(&alone);
        Ok(())
    });
}

#[test]
fn candles_optimizers_reach_their_one_process_weights() {
    assert_matches_one_process::<SGD>(0.5);
    assert_matches_one_process::<AdamW>(ParamsAdamW::default());
}

#[test]
fn many_variables_of_one_shape_are_paired_by_name_in_few_messages() {
    const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
    on_link(tensorverbs::Link::Tcp, 2, |group| {
        let (map, rank) = (VarMap::new(), group.rank() as f64);
        let make = |at: usize| {
            add(
                &map,
                &at.to_string(),
                FLOATS[at % 4],
                &[2],
                at as f64 + rank,
            )
        };
        let vars = (0..120).map(make).collect::<Result<Vec<_>>>()?;
        let mut optimizer = descent(group, &map)?;
        let terms = (vars.iter().enumerate()).map(|(at, var)| (var, 2. * (at as f64 + rank)));

        let other = group.peer(1 - group.rank()).unwrap();
        let sent = || group.transport().report(other).unwrap().messages_sent;
        let before = sent();
        optimizer.backward_step(&linear_loss(terms)?)?;
        assert!((1..20).contains(&(sent() - before)));
        for (at, var) in vars.iter().enumerate() {
            assert_eq!(values(var), [-(at as f64) - 1.; 2], "variable {at}");
        }
        Ok(())
    });
}

#[test]
fn variables_that_fill_several_buckets_keep_their_own_gradients() {
    on_ranks(2, |group| {
        let (map, mut gradients) = (VarMap::new(), GradStore::default());
        let mut vars = Vec::new();
        // One is larger than a bucket, and is followed by an empty one and a scalar.
        for (at, shape) in [&[3][..], &[3 << 20, 1], &[13 << 18], &[0], &[]]
            .iter()
            .enumerate()
        {
            let var = Var::zeros(*shape, DType::F64, CPU)?;
            insert(&map, &at.to_string(), &var);
            let gradient = vec![(at + 2 * group.rank()) as f64; var.elem_count()];
            gradients.insert(&var, Tensor::from_vec(gradient, *shape, CPU)?);
            vars.push(var);
        }
        let averages = descent(group, &map)?.average(&gradients)?;
        for (at, var) in vars.iter().enumerate() {
            let average = averages.get(var).unwrap();
            assert_eq!(average.dims(), var.dims());
            assert!(values(average) == vec![at as f64 + 1.; var.elem_count()]);
        }
        Ok(())
    });
}

#[test]
fn a_missing_gradient_is_zero_unless_every_rank_lacks_it() {
    on_ranks(2, |group| {
        let map = VarMap::new();
        let [first, second, unused] =
            ["a", "b", "c"].map(|it| add(&map, it, DType::F32, &[1], 8.).unwrap());
        let mut optimizer = descent(group, &map)?;
        let own = [(&first, 2.), (&second, 6.)][group.rank()];
        let averages = optimizer.average(&linear_loss([own])?.backward()?)?;
        assert!(averages.get(&unused).is_none());
        optimizer.inner_mut().step(&averages)?;
        // Rank 0 has run out of data.
        optimizer.step(&match group.rank() {
            0 => GradStore::default(),
            _ => linear_loss([(&first, 4.)])?.backward()?,
        })?;
        optimizer.step(&GradStore::default())?;
        assert_eq!(
            [first, second, unused].map(|it| values(&it)[0]),
            [5., 5., 8.]
        );
        Ok(())
    });
}

#[test]
fn frozen_integer_and_tied_variables_start_alike_and_are_updated_at_most_once() {
    on_ranks(2, |group| {
        let (map, own) = (VarMap::new(), 10. + group.rank() as f64);
        let tied = add(&map, "embedding", DType::F32, &[1], own)?;
        insert(&map, "head", &tied);
        let frozen = add(&map, "frozen", DType::F32, &[1], own)?;
        let counter = add(&map, "counter", DType::I64, &[1], own)?;
        let trained = vec![tied.clone(), counter.clone(), tied.clone()];
        let mut optimizer = DataParallel::<SGD>::new(trained, (group.clone(), map, 1.))?;
        optimizer.backward_step(&linear_loss([(&tied, 3.), (&frozen, 3.)])?)?;
        assert_eq!(
            [&tied, &frozen, &counter].map(|it| values(it)[0]),
            [7., 10., 10.]
        );

        frozen.set(&Tensor::new(&[own as f32], CPU)?)?;
        optimizer.broadcast(1)?;
        assert_eq!(values(&frozen), [11.]);
        Ok(())
    });
}

#[test]
fn ranks_with_different_models_all_fail_and_keep_their_weights() {
    type Odd = fn(&VarMap, &Var) -> Result<Option<Var>>;
    let cases: [(Odd, &str); 7] = [
        (
            |map, _| add(map, "B", DType::F32, &[2, 3], 0.).map(Some),
            r#"the model has "B" (f32[2, 3]) where rank 0's has "b" (f32[2, 3])"#,
        ),
        (
            |map, _| add(map, "b", DType::F32, &[3, 2], 0.).map(Some),
            r#"the model has "b" (f32[3, 2]) where"#,
        ),
        (
            |map, _| add(map, "b", DType::F64, &[2, 3], 0.).map(Some),
            r#"the model has "b" (f64[2, 3]) where"#,
        ),
        (
            |map, _| add(map, "b", DType::F32, &[2, 3], 0.).map(|_| None),
            r#"the model has "b" (f32[2, 3], frozen) where"#,
        ),
        (|_, _| Ok(None), r#"the model lacks "b" (f32[2, 3])"#),
        (
            |map, first| Ok(Some(first.clone()).inspect(|it| insert(map, "b", it))),
            r#"the model has "a" (f32[2, 3], tied to "b")"#,
        ),
        (
            |_, _| Var::zeros(5, DType::F32, CPU).map(Some),
            "a variable to train (f32[5]) is not in the VarMap",
        ),
    ];
    on_ranks(3, |group| {
        for (odd, words) in cases {
            let (map, own) = (VarMap::new(), group.rank() as f64);
            let first = add(&map, "a", DType::F32, &[2, 3], own)?;
            let second = match group.rank() {
                1 => odd(&map, &first)?,
                _ => Some(add(&map, "b", DType::F32, &[2, 3], 0.)?),
            };
            let vars = second.into_iter().chain([first.clone()]).collect();
            let outcome = DataParallel::<SGD>::new(vars, (group.clone(), map, 1.));
            assert_refused(outcome, &format!("on rank 1, {words}"));
            assert_eq!(values(&first), [own; 6]);
        }
        Ok(())
    });
}

#[test]
fn models_that_cannot_be_trained_are_refused() {
    on_ranks(2, |group| {
        let map = VarMap::new();
        assert_refused(descent(group, &map), "make the model before the optimizer");
        add(&map, "tiny", DType::F8E4M3, &[1], 1.)?;
        assert_refused(descent(group, &map), "(f8e4m3[1]) cannot be averaged");
        Ok(())
    });
}

#[test]
fn a_step_that_would_part_the_ranks_fails_on_all_and_changes_nothing() {
    on_ranks(2, |group| {
        let map = VarMap::new();
        let var = add(&map, "w", DType::F32, &[2], 5.)?;
        let mut optimizer = descent(group, &map)?;
        let mut gradients = linear_loss([(&var, 1.)])?.backward()?;
        optimizer.set_learning_rate([0.5, 0.25][group.rank()]);
        assert_refused(optimizer.step(&gradients), "differ, from 0.25 to 0.5");

        optimizer.set_learning_rate(1.);
        if group.rank() == 1 {
            gradients.insert(&var, Tensor::ones(2, DType::I32, CPU)?);
        }
        let words = r#"on rank 1, the gradient of "w" (f32[2]) is i32[2]"#;
        assert_refused(optimizer.step(&gradients), words);
        assert_eq!(values(&var), [5.; 2]);
        Ok(())
    });
}
