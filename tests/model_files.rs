//! `tensorverbs serve` and `tensorverbs fetch`.
#![cfg(feature = "cli")]

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tensorverbs::tensor_transport::Publication;
use tensorverbs::{Config, Link, Node, Secret};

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

/// Checks the exit status, and that the output mentions `text`.
#[track_caller]
fn assert_ends(child: Child, status: i32, text: &str) {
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
        let mut process = tensorverbs("serve")
            .arg(file)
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
    let files = [original, copy].map(|path| std::fs::read(path).unwrap());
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
    std::fs::write(&copies[0], "an older file").unwrap();
    let readers = copies
        .each_ref()
        .map(|copy| fetch(&server.address, copy).spawn().unwrap());
    for (reader, copy) in readers.into_iter().zip(&copies) {
        assert_ends(
            reader,
            0,
            &format!("fetched 6 tensors (9.0 MiB) over {link}"),
        );
        assert_same_model(&original, copy);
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

#[test]
fn neither_end_holds_much_more_than_the_model() {
    let (folder, size) = (tempfile::tempdir().unwrap(), 400 << 20);
    let original = write_model(folder.path(), size);
    let peak_of = |process: &Child| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(
            kibibytes
                .trim()
                .strip_suffix(" kB")?
                .parse::<usize>()
                .ok()?
                << 10,
        )
    };
    // On shared memory, the reader's figure includes the server's pages that it has looked at.
    for (link, readers_share) in [("tcp", 0), ("shm", size)] {
        let server = Server::start(&original, "127.0.0.1", link);
        let reader = fetch(&server.address, &folder.path().join(link))
            .spawn()
            .unwrap();
        let samples = std::iter::from_fn(|| peak_of(&reader))
            .inspect(|_| std::thread::sleep(std::time::Duration::from_millis(5)));
        let peaks = [samples.max().unwrap(), peak_of(&server.process).unwrap()];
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
    std::fs::write(&output, "as it was").unwrap();
    let node = Node::builder(Config::new(Secret::from_secret(KEY)).link(Link::Tcp))
        .bind([127, 0, 0, 1].into());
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
    assert_eq!(std::fs::read(&output).unwrap(), b"as it was");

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
    std::fs::File::open(write_model(folder.path(), 0))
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
    let serve = |path: &Path| {
        tensorverbs("serve")
            .arg(path)
            .args(["--listen", "127.0.0.1:0"])
            .spawn()
            .unwrap()
    };
    for (bytes, problem) in cases {
        let path = folder.path().join("bad");
        std::fs::write(&path, bytes).unwrap();
        assert_ends(serve(&path), 1, problem);
    }
    assert_ends(
        serve(&folder.path().join("absent")),
        1,
        "absent\": No such file",
    );
}
