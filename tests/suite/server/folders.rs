//! What counts as no checkpoint, and what a save may remove.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tensorverbs::{Group, Link};

use super::checkpoints::{assert_counted, count_up, counter, shard_of};
use crate::support::{Job, SharedFolder, assert_mentions};

/// Rank 0 changes the files while the others wait.
pub fn alone(group: &Group, change: impl FnOnce() -> std::io::Result<()>) {
    group.barrier().unwrap();
    if group.rank() == 0 {
        change().unwrap();
    }
    group.barrier().unwrap();
}

fn shards_in(folder: &Path) -> PathBuf {
    shard_of(folder, 0).parent().unwrap().into()
}

#[test]
fn a_checkpoint_that_cannot_be_reached_is_not_taken_for_none() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let (run, mut server) = (folder.join("run"), counter(&group, 1000));
        count_up(&mut server).unwrap();
        server.save(&run).unwrap();
        count_up(&mut server).unwrap();
        let (shards, manifest) = (shards_in(&run), run.join("checkpoint.json"));

        let own = [folder.join("unmounted"), run.clone()];
        let error = server.load_if_present(&own[group.rank()]).unwrap_err();
        assert_mentions(error, &["on rank 1", "rank 0 sees none"]);

        let link = folder.join("link");
        alone(&group, || symlink("gone", &link));
        for path in [link.clone(), link.join(""), link.join("inside")] {
            let words = ["link to \"gone\", which is missing"];
            assert_mentions(server.load_if_present(&path).unwrap_err(), &words);
            assert_mentions(server.save(&path).unwrap_err(), &words);
        }

        let aside = folder.join("aside");
        alone(&group, || fs::rename(&manifest, &aside));
        let name = shards.file_name().unwrap().to_str().unwrap();
        let error = server.load_if_present(&run).unwrap_err();
        assert_mentions(error, &[name, "checkpoint.json is missing"]);

        alone(&group, || symlink("blob", &manifest));
        let words = ["checkpoint.json", "link to \"blob\", which is missing"];
        assert_mentions(server.load_if_present(&run).unwrap_err(), &words);
        assert_mentions(server.save(&run).unwrap_err(), &words);

        // Neither save has a manifest that speaks of the first shards.
        alone(&group, || fs::remove_file(&manifest));
        (0..2).for_each(|_| server.save(&run).unwrap());
        assert_counted(&server, 2);
        alone(&group, || fs::rename(&aside, &manifest));
        server.load(&run).unwrap();
        assert_counted(&server, 1);
    });
}

#[test]
fn a_save_removes_what_a_killed_one_left_and_nothing_else() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let (run, mut server) = (folder.join("run"), counter(&group, 1000));
        let leave = |name: &str, files: &[&str]| {
            fs::create_dir_all(run.join(name))?;
            (files.iter()).try_for_each(|file| fs::write(run.join(name).join(file), ""))
        };
        const SHARD: &str = "rank-00000.safetensors";
        // A first save that was killed at each of its stages.
        alone(&group, || {
            leave("shards-000000000000001", &[])?;
            leave("shards-000000000000002", &["unfinished", SHARD])?;
            leave("discarded-000000000000003", &[SHARD])
        });
        assert!(!server.load_if_present(&run).unwrap());
        server.save(&run).unwrap();
        assert_eq!(run.read_dir().unwrap().count(), 2);

        // A save that was killed before it had removed what it replaced.
        let first = shards_in(&run);
        group.barrier().unwrap();
        server.save(&run).unwrap();
        let others = ["shards-000000000000004", "shards-5", "notes"];
        alone(&group, || {
            leave(first.to_str().unwrap(), &[SHARD])?;
            others.iter().try_for_each(|name| leave(name, &[SHARD]))
        });
        server.save(&run).unwrap();
        assert!(!first.exists() && others.iter().all(|it| run.join(it).join(SHARD).exists()));
        assert_eq!(run.read_dir().unwrap().count(), 5);
    });
}
