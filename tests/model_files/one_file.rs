//! `serve` and `fetch`, on a model in one file.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tensorverbs::tensor_transport::Publication;
use tensorverbs::{Config, Link, Node, Secret};

use crate::support::{
    KEY, Server, assert_ends, fetch, fetched, names_in, peak_in_life_of, peak_of, serve,
    tensorverbs, write_model, write_raw,
};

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
    let socket = folder.path().join("socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_ends(
        fetch(&address, &socket).spawn().unwrap(),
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
            format!(r#"{{"__metadata__":{{"__header__":"{{}}","__files__":"1"}},{tensors}}}"#),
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
