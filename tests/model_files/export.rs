//! `export`, and the files that it and `fetch` write.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use tensorverbs::{Config, Group, Node, ParameterServer, Secret, bf16};

use crate::support::{
    KEY, Server, assert_ends, fetch, names_in, peak_in_life_of, tensorverbs, write_model,
};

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
