//! Addresses that are wrong, or right only from some hosts.

use std::process::Command;
use std::thread;

use tensorverbs::Link;

use super::{join_error, warnings};
use crate::support::two_hosts::with_two_hosts;
use crate::support::{Job, assert_mentions, eventually};

/// Runs `script` beside the two hosts. Ranks run the test from its start, and skip this.
fn prepare(script: &str) {
    let run = || Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(Job::is_rank() || run().success());
}

/// Has both hosts lose every packet for 192.0.2.9.
const DROP_PACKETS: &str = "for host in 1 2; do
    ip -n $host neighbour add 192.0.2.9 dev cable lladdr 02:00:00:00:00:99; done";

fn on_two_hosts() -> Job {
    let job = Job::new(Link::Tcp, 2).in_namespaces(&["1", "2"]);
    job.env("MASTER_ADDR", "192.0.2.1")
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn a_rank_0_on_localhost_says_so_unless_a_bind_address_opens_it() {
    with_two_hosts(|| {
        let job = || on_two_hosts().env_of(0, "MASTER_ADDR", "localhost");
        job().env("TENSORVERBS_TIMEOUT", "1").run_unjoined(|rank| {
            let expected = ["listened only on loopback", "did not answer at 192.0.2.1"];
            assert_mentions(join_error(), &[expected[rank]]);
        });
        for (name, value) in [
            ("TENSORVERBS_BIND", "192.0.2.1"),
            ("TENSORVERBS_BIND", "0.0.0.0"),
            ("TENSORVERBS_INTERFACE", "cable"),
        ] {
            // Rank 2 is beside rank 0, and comes by loopback.
            let job = Job::new(Link::Tcp, 3).in_namespaces(&["1", "2", "1"]);
            job.env("MASTER_ADDR", "localhost")
                .env_of(1, "MASTER_ADDR", "192.0.2.1")
                .env_of(0, name, value)
                .env_of(2, name, value)
                .run(|group| group.barrier().unwrap());
        }
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn rank_0_listens_on_no_other_address_than_the_one_that_is_bound() {
    with_two_hosts(|| {
        let job = on_two_hosts().env_of(0, "TENSORVERBS_BIND", "192.0.2.1");
        job.run_unjoined(|rank| {
            if rank == 1 {
                let listeners = || {
                    let ss = Command::new("ss").args(["-N", "1", "-Hltn"]).output();
                    String::from_utf8(ss.unwrap().stdout).unwrap()
                };
                let master = format!(":{} ", std::env::var("MASTER_PORT").unwrap());
                eventually(|| listeners().contains(&master));
                let all = listeners();
                assert!(all.lines().all(|it| it.contains("192.0.2.1:")), "{all}");
            }
            tensorverbs::join_from_env().unwrap();
        });
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn a_names_first_address_may_drop_packets() {
    with_two_hosts(|| {
        prepare(
            "ip -n 2 address add 2001:db8::2/64 dev cable nodad
            ip -n 2 neighbour add 2001:db8::1 dev cable lladdr 02:00:00:00:00:99
            printf '2001:db8::1 master\n192.0.2.1 master\n' > /run/hosts
            mount --bind /run/hosts /etc/hosts
            ip netns exec 2 getent ahosts master | head -1 | grep -q ^2001",
        );
        // A dial of the first address lasts for the peer timeout, which is longer.
        let job = on_two_hosts().env("TENSORVERBS_TIMEOUT", "30");
        job.env("MASTER_ADDR", "master").run(|group| {
            if group.rank() == 1 {
                let port = group.peer(0).unwrap().address().unwrap().port();
                let node = tensorverbs::NodeBuilder::from_env()
                    .unwrap()
                    .build()
                    .unwrap();
                let found = node.connect(("master", port)).wait().unwrap();
                assert_eq!(found, group.peer(0).unwrap());
            }
            group.barrier().unwrap();
        });
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn an_address_that_leads_to_another_rank_is_named_with_its_setting() {
    with_two_hosts(|| {
        on_two_hosts()
            .env("TENSORVERBS_PORTS", "29600")
            .env_of(0, "TENSORVERBS_ADVERTISE", "192.0.2.2")
            .env_of(1, "TENSORVERBS_ADVERTISE", "192.0.2.1")
            .run_unjoined(|rank| {
                let error = tensorverbs::join_from_env().unwrap_err().to_string();
                let address = format!("192.0.2.{}:29600", rank + 1);
                assert_mentions(&error, &[&address, "TENSORVERBS_ADVERTISE"]);
                assert!(!error.contains("restart"), "{error}");
            });
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn an_address_that_drops_packets_is_named_with_its_settings() {
    let named = ["192.0.2.9:", "TENSORVERBS_PORTS", "TENSORVERBS_ADVERTISE"];
    with_two_hosts(|| {
        prepare(DROP_PACKETS);
        let job = || on_two_hosts().env("TENSORVERBS_ADVERTISE", "192.0.2.9");
        for first_to_pass in ["TENSORVERBS_TIMEOUT", "TENSORVERBS_PEER_TIMEOUT"] {
            job().env(first_to_pass, "3").run_unjoined(|_| {
                let error = tensorverbs::join_from_env().unwrap_err().to_string();
                assert_mentions(&error, &named);
                assert!(!error.contains("matching call"), "{error}");
            });
        }
        job().env("TENSORVERBS_TIMEOUT", "300").run_unjoined(|_| {
            let warnings = warnings::record();
            thread::spawn(tensorverbs::join_from_env);
            eventually(|| warnings().ends_with('\n'));
            assert_mentions(warnings(), &named);
        });
        let job = on_two_hosts().env("MASTER_ADDR", "192.0.2.9");
        job.env("TENSORVERBS_TIMEOUT", "1").run_unjoined(|rank| {
            let expected = ["did not arrive", "nothing comes back from 192.0.2.9"];
            assert_mentions(join_error(), &[expected[rank]]);
        });
    });
}
