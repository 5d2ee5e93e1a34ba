//! Everything that a job prints about itself.

use std::env;
use std::fmt::Write as _;
use std::io::{Read, Seek};
use std::sync::Mutex;

use tensorverbs::tensor_transport::Publication;
use tensorverbs::{Config, GroupBuilder, Link, Node, NodeBuilder, ParameterServer, Secret, Sgd};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::{Job, SharedFolder, assert_mentions};

on_every_link!(no_key_or_proof_is_in_a_trace_an_error_or_a_debug_output);

const WRONG_KEY: &str = "a key that is nearly right";

fn no_key_or_proof_is_in_a_trace_an_error_or_a_debug_output(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 2).sharing(&folder).run_unjoined(|rank| {
        let mut log = tempfile::tempfile().unwrap();
        tracing_subscriber::fmt()
            .with_max_level(LevelFilter::TRACE)
            .with_span_events(FmtSpan::FULL)
            .with_writer(Mutex::new(log.try_clone().unwrap()))
            .init();
        let mut text = String::new();
        let mut show = |value: &dyn std::fmt::Debug| writeln!(text, "{value:?}").unwrap();

        let builder = GroupBuilder::from_env().unwrap();
        let builder = builder.node(NodeBuilder::from_env().unwrap());
        show(&(Secret::from_env(), Config::from_env(), &builder));
        let group = builder.join().unwrap();
        let (node, other) = (group.transport(), group.peer(1 - rank).unwrap());

        let server = ParameterServer::builder(&group).parameter("w", &[1f32; 50_000]);
        let mut server = server.optimizer(Sgd::new(0.1)).build().unwrap();
        server.split().unwrap().1.zero().unwrap();
        server.step().unwrap();
        server.save(&*folder).unwrap();
        let model = Publication::new().tensor("w", node.zeros::<f32>([50_000]).unwrap());
        node.publish("model", model).unwrap();
        let version = node.latest(other, "model").wait().unwrap();
        show(&version.fetch("w").wait().unwrap());
        let export = node.export(node.zeros::<u8>([1]).unwrap()).unwrap();

        let stranger = Node::builder(Config::new(Secret::new(WRONG_KEY))).no_listener();
        show(&stranger);
        show(&stranger.build().unwrap().notify(other, b"").wait());
        group.barrier().unwrap();
        show(&(&group, node, node.report(other), node.last_refusal()));
        show(&(version, export, server));
        drop(group);

        log.rewind().unwrap();
        log.read_to_string(&mut text).unwrap();
        assert_mentions(
            &text,
            &["Secret(..)", "connected", "refused a caller", "done"],
        );
        for secret in [&env::var("TENSORVERBS_KEY").unwrap(), WRONG_KEY] {
            assert!(!text.contains(secret));
        }
        // Derived keys, nonces and proofs have 32 bytes, and would print as a list or in hex.
        for run in text.split(|c: char| !c.is_ascii_hexdigit() && !", ".contains(c)) {
            let is_long_number = |word: &str| word.len() >= 32;
            assert!(run.split(',').count() < 16, "{run}");
            assert!(!run.split([',', ' ']).any(is_long_number), "{run}");
        }
    });
}
