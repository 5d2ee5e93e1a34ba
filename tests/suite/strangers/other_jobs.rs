//! Jobs of one user, with one key and one `MASTER_PORT`, and ranks of another release.

use std::fs;
use std::net::TcpListener;

use tensorverbs::{GroupBuilder, Link};

use super::{assert_works, master, relay};
use crate::support::{Job, SharedFolder, assert_mentions, eventually};

/// Process 2 is rank 1 of a job that differs only in `variable`, and comes before the true one.
fn assert_kept_apart_by(variable: &'static str, others: &[(&'static str, &'static str)]) {
    let folder = SharedFolder::new();
    let is_slurms = others.contains(&("RANK", ""));
    let (rank, size) = match is_slurms {
        true => ("SLURM_PROCID", "SLURM_NTASKS"),
        false => ("RANK", "WORLD_SIZE"),
    };
    let job = (others.iter()).fold(Job::new(Link::Tcp, 3), |job, (name, value)| {
        job.env(name, value)
    });
    let job = job.env(size, "2").env_of(0, rank, "0");
    let job = job.env_of(1, rank, "1").env_of(2, rank, "1");
    let job = job.env(variable, "7").env_of(2, variable, "8");
    job.sharing(&folder).run_unjoined(|process| {
        let refused = folder.join("refused");
        eventually(|| process != 1 || refused.exists());
        let joined = tensorverbs::join_from_env();
        if process == 2 {
            assert_mentions(joined.unwrap_err(), &["job id", "TENSORVERBS_JOB"]);
            fs::write(refused, "").unwrap();
        } else {
            assert_works(&joined.unwrap());
        }
    });
}

#[test]
fn each_launchers_job_id_keeps_jobs_apart() {
    assert_kept_apart_by("TENSORVERBS_JOB", &[("SLURM_JOB_ID", "1")]);
    assert_kept_apart_by("TORCHELASTIC_RUN_ID", &[("SLURM_JOB_ID", "1")]);
    assert_kept_apart_by("PMIX_NAMESPACE", &[("SLURM_JOB_ID", "1")]);
    assert_kept_apart_by("SLURM_JOB_ID", &[]);
}

#[test]
fn torchruns_default_id_does_not_hide_slurms() {
    assert_kept_apart_by("SLURM_JOB_ID", &[("TORCHELASTIC_RUN_ID", "none")]);
}

#[test]
fn the_steps_of_a_slurm_job_are_apart_unless_the_user_gives_the_ranks() {
    let from_slurm = [("SLURM_JOB_ID", "1"), ("RANK", ""), ("WORLD_SIZE", "")];
    assert_kept_apart_by("SLURM_STEP_ID", &from_slurm);
    let job = Job::new(Link::Tcp, 2).env("SLURM_JOB_ID", "1");
    let job = job
        .env("SLURM_STEP_ID", "7")
        .env_of(1, "SLURM_STEP_ID", "8");
    job.run(|group| assert_works(&group));
}

#[test]
fn with_no_job_id_a_second_rank_0_fails_the_first_ones_join() {
    let job = Job::new(Link::Tcp, 2).env("RANK", "0");
    job.run_unjoined(|process| {
        if process == 1 {
            super::call(master());
        }
        let error = tensorverbs::join_from_env().unwrap_err();
        match process {
            0 => assert_mentions(error, &["two processes claim rank 0", "TENSORVERBS_JOB"]),
            _ => assert_mentions(error, &["cannot listen on", "choose another port"]),
        }
    });
}

#[test]
fn a_rank_of_another_version_is_named_to_every_rank() {
    let job = Job::new(Link::Tcp, 3).env_of(0, "TENSORVERBS_TIMEOUT", "4");
    job.run_unjoined(|rank| {
        let mut builder = GroupBuilder::from_env().unwrap();
        if rank == 2 {
            let front = TcpListener::bind("127.0.0.1:0").unwrap();
            builder = builder.master("127.0.0.1", front.local_addr().unwrap().port());
            relay(front, master, 100);
        }
        let message = builder.join().unwrap_err().to_string();
        let after = |words| {
            let (_, rest) = message.split_once(words).expect(&message);
            rest.split([' ', ';'])
                .next()
                .unwrap()
                .parse::<u8>()
                .unwrap()
        };
        assert_eq!(after("protocol version "), after("process speaks ") + 100);
        assert_eq!(message.contains("rank 2 did not arrive"), rank != 2);
    });
}
