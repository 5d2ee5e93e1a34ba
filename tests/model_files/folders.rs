//! `serve`, on a folder in the layout of Hugging Face.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{
    Server, assert_ends, assert_same_model, fetch, fetched, names_in, serve, write_model, write_raw,
};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = [
    "m-00001-of-00002.safetensors",
    "m-00002-of-00002.safetensors",
];

/// Writes a model whole, and in a folder beside it as two shards, the narrow types first.
fn write_shards(parent: &Path) -> (PathBuf, PathBuf) {
    let (whole, folder) = (write_model(parent, 0), parent.join("shards"));
    fs::create_dir(&folder).unwrap();
    let bytes = fs::read(&whole).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let shard_of = |view: &TensorView| SHARDS[usize::from(view.dtype().bitsize() > 8)];
    for shard in SHARDS {
        let mut metadata = SafeTensors::read_metadata(&bytes)
            .unwrap()
            .1
            .metadata()
            .clone();
        metadata
            .as_mut()
            .unwrap()
            .insert("shard".into(), shard.into());
        let own = tensors.iter().filter(|(_, view)| shard_of(view) == shard);
        safetensors::serialize_to_file(own.cloned(), metadata, &folder.join(shard)).unwrap();
    }
    let map = Value::from_iter(tensors.iter().map(|(name, view)| (name, shard_of(view))));
    let index = json!({"metadata": {"total_size": 1}, "weight_map": map});
    fs::write(folder.join(INDEX), format!("{index:#}")).unwrap();
    (whole, folder)
}

/// Serves `model` and fetches it. The copy must be like `whole`, with every tensor aligned.
#[track_caller]
fn assert_serves(model: &Path, whole: &Path) {
    let (server, copy) = (
        Server::start(model, "localhost", " TCP"),
        whole.with_file_name("copy"),
    );
    let reader = fetch(&server.address.replace("127.0.0.1", " LocalHost"), &copy).spawn();
    assert_ends(reader.unwrap(), 0, "fetched 6 tensors");
    assert_same_model(whole, &copy);
    let (_, header) = SafeTensors::read_metadata(&fs::read(copy).unwrap()).unwrap();
    for (name, info) in header.tensors() {
        assert_eq!(8 * info.data_offsets.0 % info.dtype.bitsize(), 0, "{name}");
    }
}

#[test]
fn shards_arrive_as_one_file() {
    let parent = tempfile::tempdir().unwrap();
    let (whole, folder) = write_shards(parent.path());
    fs::write(parent.path().join("._model.safetensors"), "from macOS").unwrap();
    assert_serves(parent.path(), &whole);
    fs::write(folder.join("consolidated.safetensors"), "not listed").unwrap();
    assert_serves(&folder, &whole);

    let index = fs::read_to_string(folder.join(INDEX)).unwrap();
    let from_windows = format!("\u{feff}{}", index.replace('\n', "\r\n"));
    fs::write(folder.join("other.safetensors.index.json"), from_windows).unwrap();
    fs::remove_file(folder.join(INDEX)).unwrap();
    assert_serves(&folder, &whole);
}

#[test]
fn a_snapshot_in_the_cache_of_hugging_face_is_made_of_links() {
    let cache = tempfile::tempdir().unwrap();
    let (whole, blobs) = write_shards(cache.path());
    let snapshot = cache.path().join("snapshots/0a1b");
    fs::create_dir_all(&snapshot).unwrap();
    for (hash, name) in [INDEX, SHARDS[0], SHARDS[1]].into_iter().enumerate() {
        fs::rename(blobs.join(name), blobs.join(hash.to_string())).unwrap();
        symlink(format!("../../shards/{hash}"), snapshot.join(name)).unwrap();
    }
    assert_serves(&snapshot, &whole);
    assert_serves(&snapshot.join(INDEX), &whole);
    fs::remove_file(blobs.join("2")).unwrap();
    assert_ends(
        serve(&snapshot),
        1,
        "link to \"../../shards/2\", which is missing",
    );
}

#[test]
fn a_bad_folder_is_named_with_its_problem() {
    const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    let assert_refused = |problem: &str, damage: &dyn Fn(&Path)| {
        let parent = tempfile::tempdir().unwrap();
        let (_, folder) = write_shards(parent.path());
        damage(&folder);
        assert_ends(serve(&folder), 1, problem);
    };
    let removing = |names: &[&str], problem| {
        assert_refused(problem, &|folder| {
            (names.iter()).for_each(|name| fs::remove_file(folder.join(name)).unwrap());
        });
    };
    removing(&SHARDS[1..], "00002.safetensors\" is missing (1 of 2 are)");
    removing(
        &[INDEX],
        "holds shards, but not their model.safetensors.index.json",
    );
    removing(&[INDEX, SHARDS[1]], "holds shards, but not their");
    removing(&[INDEX, SHARDS[0], SHARDS[1]], "holds no .safetensors file");

    let editing = |name, edit: &dyn Fn(&mut Vec<u8>), problem| {
        assert_refused(problem, &|folder| {
            let mut bytes = fs::read(folder.join(name)).unwrap();
            edit(&mut bytes);
            fs::write(folder.join(name), bytes).unwrap();
        });
    };
    editing(
        SHARDS[1],
        &|it| it.truncate(2000),
        "00002-of-00002.safetensors\": it has 2000 bytes",
    );
    editing(SHARDS[0], &|it| it.truncate(20), "may be truncated");
    editing(
        SHARDS[1],
        &|it| *it = POINTER.into(),
        "00002.safetensors\": it is a Git LFS pointer",
    );
    editing(
        INDEX,
        &|it| *it = POINTER.into(),
        "index.json\": it is a Git LFS pointer",
    );
    editing(INDEX, &|it| it.truncate(70), "may be truncated");
    editing(
        INDEX,
        &|it| *it = b"{}".into(),
        "missing field `weight_map`",
    );
    editing(
        INDEX,
        &|it| *it = br#"{"weight_map": {}}"#.into(),
        "lists no tensor",
    );

    let listing = |tensor: &str, shard: Option<&str>, problem| {
        let edit = |bytes: &mut Vec<u8>| {
            let mut index: Value = serde_json::from_slice(bytes).unwrap();
            let map = index["weight_map"].as_object_mut().unwrap();
            map.remove(tensor);
            map.extend(shard.map(|shard| (tensor.into(), shard.into())));
            *bytes = index.to_string().into();
        };
        editing(INDEX, &edit, problem);
    };
    listing("mask", Some(SHARDS[1]), "which does not hold it");
    listing("bias", Some(SHARDS[0]), "which does not hold it");
    // The first is a real model, beside the folder.
    for outside in [
        "../model.safetensors",
        "a/../../model.safetensors",
        "/dev/null",
    ] {
        listing("mask", Some(outside), "outside its folder");
    }

    assert_refused(
        "name one of [\"a.safetensors\", \"b.safetensors\"]",
        &|folder| {
            fs::remove_file(folder.join(INDEX)).unwrap();
            for (shard, name) in SHARDS.into_iter().zip(["a.safetensors", "b.safetensors"]) {
                fs::rename(folder.join(shard), folder.join(name)).unwrap();
            }
        },
    );
}

#[test]
fn the_one_file_wins_over_an_old_index() {
    let parent = tempfile::tempdir().unwrap();
    let (_, folder) = write_shards(parent.path());
    let newer = fs::read(write_model(&folder, 8000)).unwrap();
    assert!(fetched(&folder) == newer);
    fs::remove_file(folder.join(SHARDS[0])).unwrap();
    assert!(fetched(&folder) == newer);
}

#[test]
fn shards_give_what_their_index_lists() {
    let folder = tempfile::tempdir().unwrap();
    let tensor = |name, at| {
        format!(
            r#""{name}":{{"dtype":"U8","shape":[1],"data_offsets":[{at},{}]}}"#,
            at + 1
        )
    };
    for (shard, names) in SHARDS
        .into_iter()
        .zip([["spare", "a", "b"], ["b", "x", "a"]])
    {
        let tensors = Vec::from_iter(names.into_iter().zip(0..).map(|(it, at)| tensor(it, at)));
        write_raw(
            &folder.path().join(shard),
            &format!("{{{}}}", tensors.join(",")),
            3,
        );
    }
    for (map, data) in [
        (json!({"a": SHARDS[0], "b": SHARDS[1]}), [1, 0]),
        (json!({"a": SHARDS[0], "b": SHARDS[0]}), [1, 2]),
    ] {
        fs::write(
            folder.path().join(INDEX),
            json!({"weight_map": map}).to_string(),
        )
        .unwrap();
        let bytes = fetched(folder.path());
        let model = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(model.len(), 2);
        assert_eq!(
            ["a", "b"].map(|it| model.tensor(it).unwrap().data()[0]),
            data
        );
    }
}

#[test]
fn a_folder_arrives_with_all_its_files_byte_for_byte() {
    let parent = tempfile::tempdir().unwrap();
    let (whole, folder) = write_shards(parent.path());
    fs::create_dir(folder.join("tokenizer")).unwrap();
    fs::write(folder.join("config.json"), "{}\r\n").unwrap();
    fs::write(folder.join("empty"), "").unwrap();
    symlink(&whole, folder.join("tokenizer/völab.model")).unwrap();
    fs::write(folder.join(".token"), "hidden").unwrap();
    let (server, copy) = (
        Server::start(&folder, "127.0.0.1", "auto"),
        parent.path().join("new/copy/"),
    );
    let assert_fetch =
        |status, text| assert_ends(fetch(&server.address, &copy).spawn().unwrap(), status, text);
    let names = [
        INDEX,
        SHARDS[0],
        SHARDS[1],
        "config.json",
        "empty",
        "tokenizer/völab.model",
    ];
    for others in [0, 1] {
        assert_fetch(0, "fetched 6 files");
        for name in names {
            assert!(
                fs::read(copy.join(name)).unwrap() == fs::read(folder.join(name)).unwrap(),
                "{name}"
            );
        }
        assert_eq!(names_in(&copy).len(), names.len() + others);
        fs::write(copy.join("config.json"), "an older and longer file").unwrap();
        fs::write(copy.join("notes"), "the user's").unwrap();
    }

    fs::write(folder.join("config.json"), "[]\r\n").unwrap();
    assert_fetch(1, "\"config.json\" arrived with another checksum");
    fs::remove_file(folder.join("config.json")).unwrap();
    assert_fetch(1, "config.json\": No such file");
    assert_eq!(
        fs::read(copy.join("config.json")).unwrap(),
        b"an older and longer file"
    );

    let outside = parent.path().join("outside");
    fs::rename(copy.join("tokenizer"), &outside).unwrap();
    symlink(&outside, copy.join("tokenizer")).unwrap();
    assert_fetch(1, "tokenizer\" is a link or a file");
}

#[test]
fn a_folder_that_cannot_be_listed_still_gives_its_model() {
    let parent = tempfile::tempdir().unwrap();
    let (whole, folder) = write_shards(parent.path());
    symlink(".", folder.join("again")).unwrap();
    for (served, problem) in [
        (folder.clone(), "leads back"),
        (folder.join(INDEX), "serves the index"),
    ] {
        let server = Server::start(&served, "127.0.0.1", "auto");
        let reader = fetch(&server.address, &parent.path().join("copies/")).spawn();
        assert_ends(reader.unwrap(), 1, problem);
        assert_serves(&served, &whole);
    }
}
