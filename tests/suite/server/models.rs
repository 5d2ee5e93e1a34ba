//! Plain safetensors files, in and out, and the untrained tensors that make a model whole.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tensorverbs::model::ModelReader;
use tensorverbs::{
    DType, Group, Layout, Link, ParameterServer, ServerBuilder, Sgd, Weight, bf16, f16,
};

use super::folders::alone;
use crate::support::{Job, SharedFolder, assert_mentions};

on_every_link!(a_model_makes_the_round_trip);

/// Longer than the blocks in which files are read.
const LONG: usize = 300_000;

/// Each tensor's dtype, shape and bytes, by its name.
pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// Small whole numbers, which every float holds.
fn numbers(count: usize) -> impl Iterator<Item = f32> {
    (0..count).map(|at| (at % 251) as f32 - 100.0)
}

fn floats(dtype: Dtype, values: impl Iterator<Item = f32>) -> Vec<u8> {
    let bytes = values.flat_map(|value| match dtype {
        Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(value).to_le_bytes().into(),
        Dtype::F32 => value.to_le_bytes().into(),
        _ => f64::from(value).to_le_bytes().into(),
    });
    bytes.collect()
}

/// What [`declare`] describes, with the weights in `dtype`.
pub fn pretrained(dtype: Dtype) -> Tensors {
    let of = |dtype, shape: &[usize]| {
        let values = floats(dtype, numbers(shape.iter().product()));
        (dtype, shape.to_vec(), values)
    };
    let batches = (1i64 << 60 | 1).to_le_bytes();
    Tensors::from([
        ("conv.weight".into(), of(dtype, &[3, LONG / 3])),
        ("fc.bias".into(), of(dtype, &[5])),
        ("empty".into(), of(dtype, &[0, 2])),
        ("bn.mean".into(), of(Dtype::F32, &[LONG])),
        ("bn.batches".into(), (Dtype::I64, vec![], batches.into())),
        ("mask".into(), (Dtype::BOOL, vec![3], vec![1, 0, 1])),
    ])
}

pub fn declare<T: Weight>(builder: ServerBuilder<'_, T>, fill: T) -> ServerBuilder<'_, T> {
    builder
        .shaped_parameter("conv.weight", [3, LONG / 3], vec![fill; LONG])
        .untrained_bytes("mask", &Layout::new(DType::Bool, [3]).unwrap(), vec![0; 3])
        .untrained("bn.mean", [LONG], vec![0f32; LONG])
        .untrained("bn.batches", [], vec![0i64])
        .parameter("fc.bias", vec![fill; 5])
        .shaped_parameter("empty", [0, 2], vec![])
}

fn server<T: Weight<Master = f32>>(group: &Group, fill: T) -> ParameterServer<T> {
    let builder = ParameterServer::builder(group).optimizer(Sgd::new(1.0).momentum(0.5));
    declare(builder, fill).build().unwrap()
}

pub fn write(path: &Path, tensors: &Tensors) -> std::io::Result<()> {
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    let metadata = [("format".into(), "pt".into())].into();
    fs::write(path, safetensors::serialize(views, Some(metadata)).unwrap())
}

pub fn read(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let owned = |it: TensorView| (it.dtype(), it.shape().into(), it.data().into());
    Tensors::from_iter(tensors.into_iter().map(|(name, it)| (name, owned(it))))
}

/// What this rank alone writes of the server.
pub fn written<T: Weight>(server: &ParameterServer<T>) -> Tensors {
    let file = tempfile::NamedTempFile::new().unwrap();
    server.save_weights(file.path()).unwrap();
    read(file.path())
}

pub fn exported(checkpoint: &Path) -> Tensors {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut model = ModelReader::open(checkpoint).unwrap();
    model.export(file.path(), None).unwrap();
    read(file.path())
}

fn write_shards(folder: &Path, tensors: Tensors) -> std::io::Result<()> {
    fs::create_dir(folder)?;
    let mut map = BTreeMap::new();
    for (number, (name, tensor)) in tensors.into_iter().enumerate() {
        let shard = format!("model-{number:05}-of-00006.safetensors");
        write(&folder.join(&shard), &[(name.clone(), tensor)].into())?;
        map.insert(name, shard);
    }
    let index = json!({ "weight_map": map }).to_string();
    fs::write(folder.join("model.safetensors.index.json"), index)
}

fn a_model_makes_the_round_trip(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 3).sharing(&folder).run(|group| {
        let (file, shards) = (folder.join("model.safetensors"), folder.join("shards"));
        alone(&group, || {
            write(&file, &pretrained(Dtype::F32))?;
            write_shards(&shards, pretrained(Dtype::F16))
        });
        let mut wide = server(&group, 9f32);
        wide.load_weights(&*folder).unwrap();
        let (run, copy) = (folder.join("run"), folder.join(group.rank().to_string()));
        wide.save_weights(&copy).unwrap();
        assert!(fs::read(&copy).unwrap() == fs::read(&file).unwrap());
        wide.save(&run).unwrap();
        ModelReader::open(&run)
            .unwrap()
            .export(&copy, None)
            .unwrap();
        assert!(fs::read(&copy).unwrap() == fs::read(&file).unwrap());

        let mut narrow = server(&group, bf16::ONE);
        narrow.load_weights(&shards).unwrap();
        assert!(written(&narrow) == pretrained(Dtype::BF16));
        // The step is too small for most of the weights, but not for their masters.
        let (_, mut gradients) = narrow.split().unwrap();
        gradients
            .get_mut("fc.bias")
            .unwrap()
            .fill(bf16::from_f32(0.125));
        narrow.step().unwrap();
        narrow
            .set_untrained("bn.batches", &[7 + group.rank() as i64])
            .unwrap();
        narrow.save(&run).unwrap();
        wide.load(&run).unwrap();
        let weights = wide.weights().unwrap();
        assert!(
            numbers(5)
                .map(|it| it - 0.125)
                .eq(weights.to_vec("fc.bias").unwrap())
        );
        let batches = weights.untrained("bn.batches").unwrap();
        assert_eq!(batches.as_slice::<i64>().unwrap(), [7]);

        let mut checkpoint = ModelReader::open(&run).unwrap();
        checkpoint.export(&copy, Some(DType::F32)).unwrap();
        assert!(read(&copy) == written(&wide));
        checkpoint.export(&copy, None).unwrap();
        assert_eq!(read(&copy) == written(&narrow), group.rank() == 0);

        let builder = ParameterServer::builder(&group);
        let mut double = declare(builder, 9f64).build().unwrap();
        double.load_weights(&run).unwrap();
        let bias = double.weights().unwrap().get("fc.bias").unwrap();
        assert_eq!(bias[..2], [-100.125, -99.125]);
    });
}

/// As `docs/checkpoints.md` declares a model from its file.
#[test]
#[ignore = "needs an f32 model's safetensors file in TENSORVERBS_TEST_MODEL"]
fn a_published_model_makes_the_round_trip() {
    let file = std::env::var("TENSORVERBS_TEST_MODEL").unwrap();
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 3).sharing(&folder).run(|group| {
        let mut builder = ParameterServer::builder(&group).optimizer(Sgd::new(1.0).momentum(0.5));
        for (name, layout) in ModelReader::open(&file).unwrap().tensors() {
            builder = match layout.dtype() == DType::F32 && !name.contains(".running_") {
                true => builder.shaped_parameter(
                    name,
                    layout.shape(),
                    vec![0f32; layout.element_count()],
                ),
                false => builder.untrained_bytes(name, layout, vec![0; layout.byte_len()]),
            };
        }
        let (mut server, original) = (builder.build().unwrap(), read(file.as_ref()));
        server.load_weights(&file).unwrap();
        assert!(written(&server) == original);
        server.save(&*folder).unwrap();
        assert!(exported(&folder) == original);
    });
}

#[test]
fn a_model_that_does_not_fit_is_named_and_changes_nothing() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let (file, mut server) = (folder.join("bad"), server(&group, f16::ONE));
        let before = written(&server);
        let mut assert_refused = |change: &dyn Fn(&mut Tensors), words: &[&str]| {
            let mut tensors = pretrained(Dtype::F32);
            change(&mut tensors);
            alone(&group, || write(&file, &tensors));
            assert_mentions(server.load_weights(&file).unwrap_err(), words);
            assert!(written(&server) == before);
        };
        let rename = |tensors: &mut Tensors| {
            for (old, new) in [("fc.bias", "head.bias"), ("mask", "Mask")] {
                let tensor = tensors.remove(old).unwrap();
                tensors.insert(new.into(), tensor);
            }
        };
        let names = [
            r#"no parameter named "fc.bias", "mask""#,
            r#"it has "Mask", "head.bias", which this server lacks"#,
        ];
        assert_refused(&rename, &names);
        assert_refused(
            &|it| it.get_mut("conv.weight").unwrap().1.reverse(),
            &["\"conv.weight\" with the shape [100000, 3]"],
        );
        assert_refused(
            &|it| it.get_mut("fc.bias").unwrap().0 = Dtype::I32,
            &["\"fc.bias\" as i32, and this server as f16"],
        );
        assert_refused(
            &|it| {
                it.get_mut("conv.weight").unwrap().2[4 * LONG - 4..]
                    .copy_from_slice(&7e4f32.to_le_bytes())
            },
            &["on rank 1", "\"conv.weight\", 7e4 is too large for f16"],
        );

        let mut tensors = pretrained(Dtype::F16);
        rename(&mut tensors);
        let files = [file.clone(), folder.join("other")];
        alone(&group, || {
            write(&files[0], &tensors)?;
            write(&files[1], &pretrained(Dtype::F16))
        });
        let error = server.load_matching_weights(&files[group.rank()]);
        assert_mentions(
            error.unwrap_err(),
            &["on rank 1", "not the same as on rank 0"],
        );
        let error = server.load_weights(folder.join("absent")).unwrap_err();
        assert_mentions(error, &["absent", "No such file"]);

        let step = |server: &mut ParameterServer<f16>| {
            server
                .split()
                .unwrap()
                .1
                .set("fc.bias", &[f16::ONE; 5])
                .unwrap();
            server.step().unwrap();
        };
        step(&mut server);
        let unmatched = server.load_matching_weights(&file).unwrap();
        assert_eq!(unmatched.missing, ["fc.bias", "mask"]);
        assert_eq!(unmatched.unexpected, ["Mask", "head.bias"]);
        // What was not loaded has kept its master weights, and lost its momentum.
        step(&mut server);
        let mut expected = pretrained(Dtype::F16);
        expected.get_mut("fc.bias").unwrap().2 = floats(Dtype::F16, [-1.0; 5].into_iter());
        expected.get_mut("mask").unwrap().2.fill(0);
        assert!(server.steps() == 1 && written(&server) == expected);
    });
}

#[test]
fn untrained_tensors_start_as_rank_zeros_and_keep_their_kind() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let builder = || ParameterServer::builder(&group).parameter("w", vec![1f32; 2]);
        let own = [group.rank() as f32 + 3.0; 2];
        let mut server = builder().untrained("x", [2], &own).build().unwrap();
        let (weights, _) = server.split().unwrap();
        assert!(weights.untrained_names().eq(["x"]) && weights.names().eq(["w"]));
        let frozen = weights.untrained("x").unwrap();
        assert_eq!(frozen.to_vec::<f32>().unwrap(), [3.0; 2]);
        assert_mentions(frozen.as_slice::<i32>().unwrap_err(), &["f32", "i32"]);
        assert_mentions(
            weights.untrained("w").unwrap_err(),
            &["no untrained tensor"],
        );
        assert_mentions(server.set_untrained("x", &[1i32; 2]).unwrap_err(), &["i32"]);
        let error = server.set_untrained("x", &[1f32; 3]).unwrap_err();
        assert_mentions(error, &["length of 3", "call for 2"]);

        server.publish("model").unwrap();
        let other = group.peer(1 - group.rank()).unwrap();
        let version = group.transport().latest(other, "model").wait().unwrap();
        let published = version.fetch("x").wait().unwrap();
        assert_eq!(published.as_slice::<f32>().unwrap(), [3.0; 2]);

        server.save(&*folder).unwrap();
        let mut thawed = builder().parameter("x", &own).build().unwrap();
        let error = thawed.load(&*folder).unwrap_err();
        assert_mentions(error, &["did not train \"x\"", "load_weights"]);
        thawed.load_weights(&*folder).unwrap();
        assert_eq!(thawed.weights().unwrap().get("x").unwrap(), [3.0; 2]);

        for (builder, problem) in [
            (
                builder().untrained("w", [2], &own),
                "two tensors are named \"w\"",
            ),
            (
                builder().untrained("x", [3], &own),
                "\"x\" is f32[3], but its values have 8",
            ),
            (
                builder().untrained("x", vec![1; group.rank()], vec![0u8]),
                "but on rank 0",
            ),
        ] {
            assert_mentions(builder.build().unwrap_err(), &[problem]);
        }
    });
}
