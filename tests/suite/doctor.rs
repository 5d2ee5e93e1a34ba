//! `tensorverbs doctor`. Its diagnoses have unit tests, and its GPUs are tested under `gpu`.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use tensorverbs::Link;

use crate::command_line::{PROGRAM, finish, launch_script, tensorverbs};
use crate::support::{assert_mentions, reserve_port};

on_every_link!(a_job_tests_every_pair);

pub fn doctor(arguments: &str) -> Command {
    let mut command = tensorverbs(&format!("doctor {arguments}"));
    command.env("TENSORVERBS_BIND", "127.0.0.1");
    command
}

/// The JSON that a doctor prints, alone or as rank 0 of `launch`.
#[track_caller]
pub fn report_of(command: &mut Command, status: i32) -> Value {
    serde_json::from_str(&finish(command, status).0.replace("[rank 0] ", "")).unwrap()
}

/// The command for the one problem that mentions `text`.
#[track_caller]
pub fn remedy<'a>(owner: &'a Value, text: &str) -> &'a str {
    let problems = owner["problems"].as_array().unwrap().iter();
    let found = problems.filter(|it| it["problem"].as_str().unwrap().contains(text));
    match Vec::from_iter(found)[..] {
        [problem] => problem["command"].as_str().unwrap(),
        _ => panic!("not one problem mentions {text:?}: {:#}", owner["problems"]),
    }
}

/// Each rank runs `setup`, and then the doctor.
fn job(ranks: usize, setup: &str, arguments: &str) -> Command {
    let mut launch = launch_script(ranks, &format!("{setup}\nexec \"$0\" doctor {arguments}"));
    launch.arg(PROGRAM).env("TENSORVERBS_BIND", "127.0.0.1");
    launch
}

#[test]
fn a_host_without_rdma_or_gpus_gets_a_whole_report() {
    // Whatever this machine has, these hide it.
    let libraries = tempfile::tempdir().unwrap();
    fs::write(libraries.path().join("libibverbs.so.1"), "").unwrap();
    let bare = |arguments| {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            "ulimit -l 64; exec \"$0\" doctor $1",
            PROGRAM,
            arguments,
        ]);
        command.env_clear().envs([
            ("LD_LIBRARY_PATH", libraries.path().to_str().unwrap()),
            ("CUDA_VISIBLE_DEVICES", "-1"),
            ("TENSORVERBS_BIND", "localhost"),
            ("TENSORVERBS_KEY", "not for printing"),
        ]);
        command
    };
    let report = report_of(&mut bare("--json"), 0);
    let host = &report["hosts"][0];
    for nothing in [&host["devices"], &host["gpus"], &report["pairs"]] {
        assert_eq!(*nothing, json!([]));
    }
    assert_eq!(host["locked_memory_limit"], 65536);
    assert_eq!(host["peer_on_this_host"]["link"], "shm");
    assert_eq!(host["peer_on_another_host"]["link"], "tcp");
    assert_mentions(
        remedy(host, "cannot load libibverbs"),
        &["install libibverbs"],
    );

    let (text, err) = finish(&mut bare(""), 0);
    let parts = [
        "address for peers: 127.0.0.1",
        "locked-memory limit: 64.0 KiB",
        "NUMA node",
        "GPUs\n  none: ",
        "another host gets tcp\n    not shm: the peer is on another host; not rdma: cannot",
        "\n    $ sudo ",
    ];
    assert_mentions(&text, &parts);
    assert!(err.is_empty() && !format!("{text}{report}").contains("not for printing"));
}

#[test]
fn the_command_for_a_bad_setting_mends_it() {
    let home = tempfile::tempdir().unwrap();
    let key = home.path().join(".config/tensorverbs/key");
    fs::create_dir_all(key.parent().unwrap()).unwrap();
    fs::write(&key, "secret").unwrap();
    fs::set_permissions(&key, fs::Permissions::from_mode(0o644)).unwrap();
    for (name, value, problem) in [
        ("TENSORVERBS_LNIK", "tcp", "did you mean TENSORVERBS_LINK?"),
        ("TENSORVERBS_LINK", "nvlink", "is \"nvlink\", but must be"),
        ("TENSORVERBS_LINK", "shm", "on another host cannot connect"),
        ("TENSORVERBS_NICS", "mlx5_0:one", "is \"mlx5_0:one\""),
        ("TENSORVERBS_TIMEOUT", "soon", "is \"soon\""),
        ("TENSORVERBS_TWO_LEVEL", "maybe", "is \"maybe\""),
        ("TENSORVERBS_KEY_FILE", "/dev/null", "it is empty"),
        ("TENSORVERBS_KEY", "", "other users have access"),
    ] {
        let report_after = |command: &str| {
            let mut shell = Command::new("sh");
            shell.args([
                "-c",
                &format!("{command}\nexec \"$0\" doctor --json"),
                PROGRAM,
            ]);
            shell.env_clear().env("PATH", env::var_os("PATH").unwrap());
            if !name.starts_with("TENSORVERBS_KEY") {
                shell.env("TENSORVERBS_KEY", "secret");
            }
            shell.env("HOME", home.path()).env(name, value);
            report_of(shell.env("TENSORVERBS_BIND", "127.0.0.1"), 0)["hosts"][0].take()
        };
        let mended = report_after(remedy(&report_after(""), problem));
        assert!(
            !mended.to_string().contains(&problem.replace('"', "\\\"")),
            "{mended}"
        );
        assert_eq!(mended["address"], "127.0.0.1", "{mended}");
    }
}

fn a_job_tests_every_pair(link: Link) {
    // One pair is slow enough on an emulated guest.
    let (ranks, expected) = match link {
        Link::Rdma => (vec![0, 1], json!([[0, 1]])),
        _ => (vec![0, 1, 2], json!([[0, 1], [0, 2], [1, 2]])),
    };
    let mut launch = job(ranks.len(), "", "--json");
    let report = report_of(launch.env("TENSORVERBS_LINK", link.to_string()), 0);
    assert_eq!(report["hosts"][0]["ranks"], json!(ranks));
    assert_eq!(report["problems"], json!([]));
    let pairs = report["pairs"].as_array().unwrap();
    let ranks = Value::from_iter(pairs.iter().map(|pair| pair["ranks"].clone()));
    assert_eq!(ranks, expected);
    for pair in pairs {
        assert_eq!(pair["link"], link.to_string());
        assert_mentions(&pair["reason"], &["was asked for"]);
        for figure in ["latency_microseconds", "bytes_per_second"] {
            assert!(pair[figure].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn a_pair_that_cannot_connect_fails_alone() {
    // The join does not connect ranks 0 and 3.
    let setup =
        "case $RANK in 0) export TENSORVERBS_LINK=shm;; 3) export TENSORVERBS_LINK=tcp;; esac";
    let (text, err) = finish(&mut job(4, setup, ""), 1);
    let row = |ranks: &str| text.lines().find(|line| line.contains(ranks)).unwrap();
    assert_mentions(
        row(" 0-3 "),
        &["FAILED", "asks for shm and the peer for tcp"],
    );
    assert_mentions(row(" 1-2 "), &[" shm ", "the peer is on this host"]);
    assert_mentions(row(" 2-3 "), &[" tcp ", "tcp was asked for"]);
    let problem = "ranks 0 and 3 found no link";
    assert_mentions(
        &text,
        &[
            ", rank 0\n",
            ", ranks 1, 2\n",
            problem,
            "$ export TENSORVERBS_LINK=auto",
        ],
    );
    assert_mentions(err, &["1 of 6 pairs of ranks failed"]);
}

#[test]
fn a_rank_whose_job_never_forms_still_reports_its_host() {
    let (_reservation, master) = reserve_port([127, 0, 0, 1].into());
    let mut alone = doctor("--json");
    alone.envs([
        ("RANK", "0"),
        ("MASTER_ADDR", "127.0.0.1"),
        ("TENSORVERBS_TIMEOUT", "0.2"),
    ]);
    alone.env("MASTER_PORT", master.port().to_string());
    let report = report_of(&mut alone, 0);
    assert_mentions(
        remedy(&report["hosts"][0], "WORLD_SIZE is not set"),
        &["launch"],
    );
    let (out, err) = finish(alone.env("WORLD_SIZE", "2"), 1);
    assert_mentions(out, &["peer_on_this_host"]);
    assert_mentions(err, &["rank 1 did not arrive"]);

    let report = report_of(doctor("--json").env("SLURM_NTASKS", "2"), 0);
    assert!(!report.to_string().contains("SLURM"), "{report}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_ports_are_listed_with_the_gid_that_connections_use() {
    let address = env::var("TENSORVERBS_TEST_HOST").unwrap();
    let mut report = report_of(&mut doctor("--json"), 0);
    let list = |value: &Value| value.as_array().unwrap().clone();
    let mut chosen = Vec::new();
    for device in list(&report["hosts"][0]["devices"].take()) {
        for port in list(&device["ports"]) {
            let gids = list(&port["gids"]).into_iter();
            let gids = gids.filter(|gid| gid["chosen"] == true && gid["address"] == address);
            chosen.extend(gids.map(|gid| (device["name"].clone(), port.clone(), gid)));
        }
    }
    let [(name, port, gid)] = &chosen[..] else {
        panic!("{address} is not the choice of one port: {chosen:?}");
    };
    let (name, interface) = (name.as_str().unwrap(), port["interface"].as_str().unwrap());
    assert!(fs::exists(format!("/sys/class/net/{interface}")).unwrap());

    let mut named = doctor("");
    let (text, _) = finish(named.env("TENSORVERBS_NICS", name.to_uppercase()), 0);
    let parts = [
        &*format!("GID {}: RoCE v2 {address}  <- chosen", gid["index"]),
        &format!("on {interface}, MTU {}", port["mtu"]),
        &format!("rdma: {name}:{} by", port["number"]),
        "another host gets rdma",
    ];
    assert_mentions(&text, &parts);
    assert_eq!(text.matches("<- chosen").count(), 1, "{text}");
}
