//! `tensorverbs serve`, `fetch` and `export`.
#![cfg(feature = "cli")]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tensorverbs::tensor_transport::Publication;
use tensorverbs::{Config, Group, Link, Node, ParameterServer, Secret, bf16};

const KEY: &str = "the model files' key";

fn tensorverbs(command: &str) -> Command {
    let mut program = Command::new(env!("CARGO_BIN_EXE_tensorverbs"));
    program.arg(command).env_clear().env("TENSORVERBS_KEY", KEY);
    program.stdout(Stdio::piped()).stderr(Stdio::piped());
    program
}

fn fetch(address: &str, output: &Path) -> Command {
    let mut command = tensorverbs("fetch");
    command.args([address, "--output"]).arg(output);
    command
}

/// Starts a server that is expected to fail.
fn serve(path: &Path) -> Child {
    let mut command = tensorverbs("serve");
    command.arg(path).args(["--listen", "127.0.0.1:0"]);
    command.spawn().unwrap()
}

/// Checks the exit status, and that the output mentions `text`.
#[track_caller]
fn assert_ends(mut child: Child, status: i32, text: &str) {
    // A server that takes what it should refuse would run for ever.
    let deadline = Instant::now() + Duration::from_secs(200);
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        output.status.code() == Some(status) && said.contains(text),
        "{}: {said}",
        output.status
    );
}

/// Killed when dropped.
struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(file: &Path, host: &str, link: &str) -> Self {
        Self::of(tensorverbs("serve").arg(file), host, link)
    }

    fn of(serve: &mut Command, host: &str, link: &str) -> Self {
        let mut process = serve
            .args(["--listen", &format!("{host}:0"), "--link", link])
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap())
            .read_line(&mut line)
            .unwrap();
        Self {
            process,
            address: line
                .split_whitespace()
                .last()
                .expect("the server failed")
                .into(),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A model with awkward names, types and shapes, whose largest tensor has about this many bytes.
fn write_model(folder: &Path, largest: usize) -> PathBuf {
    let tensors: [(&str, Dtype, &[usize]); 6] = [
        ("layer.0/weight", Dtype::F32, &[largest / 4000 + 1, 1000]),
        ("../ünïcode \"quoted\"", Dtype::BF16, &[3, 5]),
        ("scalar", Dtype::I64, &[]),
        ("empty", Dtype::F16, &[2, 0]),
        ("mask", Dtype::BOOL, &[7]),
        ("scale", Dtype::F8_E4M3, &[40_001]),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let bytes = tensors.map(|(_, dtype, shape)| {
        let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        random.fill(&mut bytes);
        bytes
    });
    let views = tensors
        .iter()
        .zip(&bytes)
        .map(|(&(name, dtype, shape), bytes)| {
            (name, TensorView::new(dtype, shape.into(), bytes).unwrap())
        });
    let metadata = HashMap::from([
        ("format".into(), "pt".into()),
        ("note".into(), "two\nlines".into()),
    ]);
    let path = folder.join("model.safetensors");
    safetensors::serialize_to_file(views, Some(metadata), &path).unwrap();
    path
}

fn assert_same_model(original: &Path, copy: &Path) {
    let files = [original, copy].map(|path| fs::read(path).unwrap());
    let [original, copy] = files.each_ref().map(|bytes| {
        let tensors =
            HashMap::<_, _>::from_iter(SafeTensors::deserialize(bytes).unwrap().tensors());
        (
            tensors,
            SafeTensors::read_metadata(bytes)
                .unwrap()
                .1
                .metadata()
                .clone(),
        )
    });
    assert!(original == copy);
}

fn names_in(folder: &Path) -> Vec<String> {
    let names = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect()
}

fn several_readers_get_the_model(host: &str, link: &str) {
    let folder = tempfile::tempdir().unwrap();
    let original = write_model(folder.path(), 9 << 20);
    let server = Server::start(&original, host, link);
    let copies = ["one", "two"].map(|name| folder.path().join(name));
    fs::write(&copies[0], "an older file").unwrap();
    let readers = copies
        .each_ref()
        .map(|copy| fetch(&server.address, copy).spawn().unwrap());
    for (reader, copy) in readers.into_iter().zip(&copies) {
        assert_ends(
            reader,
            0,
            &format!("fetched 6 tensors (9.0 MiB) over {link}"),
        );
        assert!(fs::read(&original).unwrap() == fs::read(copy).unwrap());
    }
}

#[test]
fn several_readers_get_the_model_over_tcp() {
    several_readers_get_the_model("127.0.0.1", "tcp");
}

#[test]
fn several_readers_get_the_model_over_shm() {
    several_readers_get_the_model("127.0.0.1", "shm");
}

#[test]
#[ignore = "needs an RDMA device"]
fn several_readers_get_the_model_over_rdma() {
    several_readers_get_the_model(&std::env::var("TENSORVERBS_TEST_HOST").unwrap(), "rdma");
}

/// The most memory that a process has used so far, unless it has ended.
fn peak_of(process: &Child) -> Option<usize> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let line = status.lines().find_map(|it| it.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}

fn peak_in_life_of(process: &Child) -> usize {
    let samples = std::iter::from_fn(|| peak_of(process));
    let pause = |_: &usize| std::thread::sleep(Duration::from_millis(5));
    samples.inspect(pause).max().unwrap()
}

#[test]
fn neither_end_holds_much_more_than_the_model() {
    let (folder, size) = (tempfile::tempdir().unwrap(), 400 << 20);
    let original = write_model(folder.path(), size);
    // On shared memory, the reader's figure includes the server's pages that it has looked at.
    for (link, readers_share) in [("tcp", 0), ("shm", size)] {
        let server = Server::start(&original, "127.0.0.1", link);
        let reader = fetch(&server.address, &folder.path().join(link))
            .spawn()
            .unwrap();
        let peaks = [peak_in_life_of(&reader), peak_of(&server.process).unwrap()];
        assert_ends(reader, 0, "fetched");
        assert!(
            peaks[0] < readers_share + (256 << 20) && peaks[1] < size + (256 << 20),
            "{link}: {peaks:?}"
        );
    }
}

#[test]
fn a_failed_fetch_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("old");
    fs::write(&output, "as it was").unwrap();
    let node =
        Node::builder(Config::new(Secret::new(KEY)).link(Link::Tcp)).bind([127, 0, 0, 1].into());
    let node = node.checksums(true).build().unwrap();
    let address = node.peer().to_string();
    let start = || fetch(&address, &output).spawn().unwrap();

    let mut interrupted = start();
    node.accept().wait().unwrap();
    interrupted.kill().unwrap();
    interrupted.wait().unwrap();
    assert_ends(
        fetch(&address, &output)
            .env("TENSORVERBS_KEY", "another")
            .spawn()
            .unwrap(),
        1,
        "different key",
    );

    let tensor = node.zeros::<u8>([20 << 20]).unwrap();
    let first_byte = tensor.as_ptr();
    node.publish("model", Publication::new().tensor("w", tensor))
        .unwrap();
    // SAFETY: the publication keeps the tensor, and nobody is reading it.
    unsafe { first_byte.write_volatile(1) };
    assert_ends(start(), 1, "\"w\" arrived with another checksum");

    node.unpublish("model");
    let waiting = start();
    node.accept().wait().unwrap();
    node.close().unwrap();
    assert_ends(waiting, 1, "");
    assert_eq!(names_in(folder.path()), ["old"]);
    assert_eq!(fs::read(&output).unwrap(), b"as it was");

    assert_ends(
        fetch(&address, &folder.path().join("absent/x"))
            .spawn()
            .unwrap(),
        1,
        "cannot write",
    );
    assert_ends(
        fetch(&address, folder.path()).spawn().unwrap(),
        1,
        "not a regular file",
    );
    assert_ends(
        fetch("no-port", &output).spawn().unwrap(),
        2,
        "a host and a port",
    );
}

#[test]
fn a_bad_file_is_named_with_its_problem() {
    let folder = tempfile::tempdir().unwrap();
    let mut truncated = Vec::new();
    fs::File::open(write_model(folder.path(), 0))
        .unwrap()
        .take(2000)
        .read_to_end(&mut truncated)
        .unwrap();
    let packed = safetensors::serialize(
        [("w", TensorView::new(Dtype::F4, vec![2], &[0]).unwrap())],
        None,
    )
    .unwrap();
    let cases: [(&[u8], _); 5] = [
        (&truncated, "may be truncated"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS pointer",
        ),
        (b"", "not a safetensors file"),
        (b"PK\x03\x04 a pickle in a zip", "not a safetensors file"),
        (&packed, "\"w\" holds F4"),
    ];
    for (bytes, problem) in cases {
        let path = folder.path().join("bad");
        fs::write(&path, bytes).unwrap();
        assert_ends(serve(&path), 1, problem);
    }
    assert_ends(
        serve(&folder.path().join("absent")),
        1,
        "absent\": No such file",
    );
}

#[test]
fn a_header_cannot_claim_memory_or_write_to_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let with_header = |json: &str| [&json.len().to_le_bytes(), json.as_bytes()].concat();
    let tensor = |name: &str, dtype: &str, start: u64, len: u64| {
        let end = start + len;
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{len}],"data_offsets":[{start},{end}]}}"#)
    };
    let only = |tensor: String| with_header(&format!("{{{tensor}}}"));
    // Their sizes and the header's add up to more than 64 bits hold.
    let eighth = u64::MAX / 8;
    let vast = (0..8).map(|index| tensor(&index.to_string(), "U8", index * eighth, eighth));
    for (start, size, problem) in [
        (only(tensor("\\u001b[2J", "U8", 1, 1)), 1000, "[2J"),
        (only(tensor("w", "\\u001b[2J\\n", 0, 1)), 1000, "[2J"),
        (only(Vec::from_iter(vast).join(",")), 1000, "truncated"),
        (only(tensor("w", "U8", 0, 1)), 1 << 40, "header says"),
        ((1u64 << 39).to_le_bytes().into(), 1 << 40, "over the limit"),
    ] {
        let path = folder.path().join("bad");
        fs::write(&path, start).unwrap();
        // The rest is a hole, which takes no room.
        let file = fs::File::options().write(true).open(&path);
        file.unwrap().set_len(size).unwrap();
        let output = serve(&path).wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        let is_printable = !said.trim_end().contains(char::is_control);
        assert!(said.contains(problem) && is_printable, "{said:?}");
        assert_eq!(output.status.code(), Some(1));
    }
}

#[test]
fn a_servers_names_stay_inside_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let inner = folder.path().join("inner");
    fs::create_dir(&inner).unwrap();
    let node = Node::builder(Config::new(Secret::new(KEY)));
    let node = node.bind([127, 0, 0, 1].into()).build().unwrap();
    let fetch_one = |name: &str| {
        let model = Publication::new().tensor(name, node.zeros::<u8>([1]).unwrap());
        node.publish("model", model).unwrap();
        let mut command = fetch(&node.peer().to_string(), "model".as_ref());
        command.current_dir(&inner).output().unwrap()
    };
    for name in ["../outside", "\x1b[2J"] {
        let output = fetch_one(name);
        assert!(![output.stdout, output.stderr].concat().contains(&0x1b));
        let bytes = fs::read(inner.join("model")).unwrap();
        assert_eq!(SafeTensors::deserialize(&bytes).unwrap().names(), [name]);
    }
    let refusal = String::from_utf8(fetch_one("__metadata__").stderr).unwrap();
    assert!(refusal.contains("cannot hold a tensor named"), "{refusal}");
    assert_eq!(names_in(folder.path()), ["inner"]);
    assert_eq!(names_in(&inner), ["model"]);
}

#[test]
fn a_server_tells_a_reader_with_another_key_nothing() {
    let folder = tempfile::tempdir().unwrap();
    // Neither is UTF-8.
    let [right, wrong] = [b"\xfe", b"\xff"].map(|key| OsStr::from_bytes(key));
    let mut serve = tensorverbs("serve");
    serve.arg(write_model(folder.path(), 0));
    let server = Server::of(serve.env("TENSORVERBS_KEY", right), "127.0.0.1", "auto");
    let copy = folder.path().join("copy");
    let fetch_with = |key| {
        let mut fetch = fetch(&server.address, &copy);
        fetch.env("TENSORVERBS_KEY", key).spawn().unwrap()
    };
    assert_ends(fetch_with(wrong), 1, "different key");
    assert!(!copy.exists());
    assert_ends(fetch_with(right), 0, "fetched");
}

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

/// A file with this header, as it is, and bytes that count up.
fn write_raw(path: &Path, json: &str, len: u8) {
    let data = Vec::from_iter(0..len);
    let bytes = [&json.len().to_le_bytes(), json.as_bytes(), &data].concat();
    fs::write(path, bytes).unwrap();
}

/// Serves `model`, and returns what arrives.
fn fetched(model: &Path) -> Vec<u8> {
    let (server, copy) = (
        Server::start(model, "127.0.0.1", "auto"),
        tempfile::NamedTempFile::new().unwrap(),
    );
    assert_ends(
        fetch(&server.address, copy.path()).spawn().unwrap(),
        0,
        "fetched",
    );
    fs::read(copy.path()).unwrap()
}

#[test]
fn a_file_comes_back_byte_for_byte() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let tensors = r#""z": {"shape": [3], "dtype": "U8", "data_offsets": [0, 3]},
        "\u00e4":{"dtype":"F32","shape":[2],"data_offsets":[3,11]},
        "none":{"dtype":"I64","shape":[0],"data_offsets":[3,3]}"#;
    for (json, len) in [
        (format!("{{{tensors}}}"), 11),
        (
            format!(r#"{{{tensors},"__metadata__":{{"b":"","a":"","c":""}}}}   "#),
            11,
        ),
        (
            format!(r#"{{"__metadata__":{{"__header__":"{{}}"}},{tensors}}}"#),
            11,
        ),
        (r#"{"__metadata__":{}}"#.into(), 0),
    ] {
        write_raw(file.path(), &json, len);
        assert_eq!(
            fetched(file.path()),
            fs::read(file.path()).unwrap(),
            "{json}"
        );
    }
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

fn export(checkpoint: &Path, output: &Path) -> Command {
    let mut command = tensorverbs("export");
    command.arg(checkpoint).arg("--output").arg(output);
    command
}

#[test]
fn an_output_has_the_old_files_mode_or_the_umasks() {
    let folder = tempfile::tempdir().unwrap();
    let (model, path) = (write_model(folder.path(), 0), |it| folder.path().join(it));
    let server = Server::start(&model, "127.0.0.1", "auto");
    let mode_of = |file: &Path| file.symlink_metadata().unwrap().permissions().mode() & 0o7777;
    fs::write(path("usual"), "").unwrap();
    for mut command in [
        fetch(&server.address, &path("out")),
        export(&model, &path("out")),
    ] {
        fs::write(path("blob"), "private").unwrap();
        fs::set_permissions(path("blob"), PermissionsExt::from_mode(0o600)).unwrap();
        for (target, mode) in [("gone", mode_of(&path("usual"))), ("blob", 0o600)] {
            symlink(target, path("out")).unwrap();
            // The first replaces the link, and the second the file.
            for _ in 0..2 {
                assert_ends(command.spawn().unwrap(), 0, "6 tensors");
                assert_eq!(mode_of(&path("out")), mode, "{target}");
            }
            fs::remove_file(path("out")).unwrap();
        }
        assert_eq!(fs::read(path("blob")).unwrap(), b"private");
    }
}

#[test]
fn a_checkpoint_is_exported_in_bounded_memory_and_only_if_it_is_sound() {
    const COUNT: usize = 24 << 20;
    let folder = tempfile::tempdir().unwrap();
    let [run, direct, output] = ["run", "direct", "output"].map(|it| folder.path().join(it));
    let node = Node::builder(Config::new(Secret::new(KEY))).no_listener();
    let group = Group::builder(0, 1).node(node).join().unwrap();
    let weights = Vec::from_iter((0..COUNT).map(|at| bf16::from_bits((at % 30_011) as u16)));
    let builder = ParameterServer::builder(&group).parameter("w", weights);
    let server = builder.untrained("n", [], vec![3i64]).build().unwrap();
    server.save(&run).unwrap();
    server.save_weights(&direct).unwrap();

    let exporter = export(&run, &output).spawn().unwrap();
    let peak = peak_in_life_of(&exporter);
    assert_ends(exporter, 0, "exported 2 tensors");
    assert!(peak < 32 << 20, "{peak} bytes");
    let sound = fs::read(direct).unwrap();
    assert!(fs::read(&output).unwrap() == sound);

    let narrowed = export(&run, &output).args(["--dtype", "F16"]).spawn();
    assert_ends(narrowed.unwrap(), 1, "is too large for f16");
    let mut entries = run.read_dir().unwrap().map(|it| it.unwrap().path());
    let shard = entries
        .find(|it| it.is_dir())
        .unwrap()
        .join("rank-00000.safetensors");
    let inside = export(shard.parent().unwrap(), &output).spawn();
    assert_ends(inside.unwrap(), 1, "give the folder above it");
    let unnamed = export(&run, &folder.path().join("new/")).spawn();
    assert_ends(unnamed.unwrap(), 1, "that names a folder");
    let shard = fs::File::options().write(true).open(shard).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&shard, b"damage", 1 << 20).unwrap();
    assert_ends(
        export(&run, &output).spawn().unwrap(),
        1,
        "does not match its checksum",
    );
    fs::remove_file(run.join("checkpoint.json")).unwrap();
    assert_ends(
        export(&run, &output).spawn().unwrap(),
        1,
        "checkpoint.json is missing",
    );
    assert!(fs::read(&output).unwrap() == sound);
    assert_eq!(names_in(folder.path()).len(), 3);
}
