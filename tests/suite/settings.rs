//! The libraries' variables, as people type them.

use tensorverbs::Link;

use crate::support::{Job, log};

#[test]
fn a_misspelt_variable_is_traced_once() {
    let job = Job::new(Link::Tcp, 1).env("TENSORVERBS_TIMOUT", "5");
    job.run_unjoined(|_| {
        log::record();
        for _ in 0..2 {
            tensorverbs::join_from_env().unwrap();
        }
        let (log, advice) = (log::recorded(), "did you mean TENSORVERBS_TIMEOUT?");
        assert_eq!(log.matches(advice).count(), 1, "{log}");
    });
}

#[test]
fn ranks_agree_however_each_one_spells_its_settings() {
    Job::new(Link::Tcp, 3)
        .env("TENSORVERBS_KEY", "a secret")
        // As `$(cat FILE)` gives one that was saved on Windows.
        .env_of(0, "TENSORVERBS_KEY", "\u{feff}a secret\r")
        .env_of(1, "RANK", " 1\r")
        .env_of(1, "MASTER_ADDR", " LOCALHOST ")
        .env_of(2, "TENSORVERBS_TWO_LEVEL", "")
        .on_hosts(&["node1", " Node1", "node2"])
        .run(|group| assert!(group.is_two_level()));
}
