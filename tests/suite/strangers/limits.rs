//! Limits that need a process of their own to be reached, or to be measured.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use tensorverbs::tensor_transport::{ErrorKind, limits};
use tensorverbs::{Link, ParameterServer};

use crate::support::{Job, SharedFolder, assert_mentions, heap};

#[test]
fn one_operation_too_many_is_refused_and_the_node_goes_on() {
    Job::new(Link::Tcp, 1).run(|group| {
        let node = group.transport();
        let mut pending = Vec::from_iter((0..limits::PENDING_OPERATIONS).map(|_| node.accept()));
        assert!(!pending.last().unwrap().is_finished());
        let refusal = node.next_notice().wait().unwrap_err();
        assert!(
            matches!(refusal.kind(), ErrorKind::Limit { .. }),
            "{refusal}"
        );
        pending.pop();
        node.notify(node.peer(), b"").wait().unwrap();
    });
}

#[test]
fn a_checkpoint_that_claims_much_is_refused_with_no_memory_set_aside() {
    let folder = SharedFolder::new();
    Job::new(Link::Tcp, 1).sharing(&folder).run(|group| {
        let server = ParameterServer::builder(&group).parameter("w", &[1f32; 4]);
        let mut server = server.build().unwrap();
        server.save(&*folder).unwrap();
        let mut entries = fs::read_dir(&*folder).unwrap().map(|it| it.unwrap().path());
        let shards = entries.find(|path| path.is_dir()).unwrap();
        let mut assert_refused = |problem| {
            heap::forget_peak();
            assert_mentions(server.load(&*folder).unwrap_err(), &[problem]);
            assert!(heap::peak() < 8 << 20, "{} bytes", heap::peak());
        };
        let mut spoil = |path: &Path, problem| {
            // It has holes, and so takes no room.
            let file = File::create(path).unwrap();
            file.set_len(2 << 30).unwrap();
            file.write_all_at(&(1u64 << 30).to_le_bytes(), 0).unwrap();
            assert_refused(problem);
            fs::remove_file(path).unwrap();
            symlink("/dev/zero", path).unwrap();
            assert_refused("not a regular file");
        };
        spoil(&shards.join("rank-00000.safetensors"), "header is too long");
        spoil(&folder.join("checkpoint.json"), "limit of 1073741824");
    });
}
