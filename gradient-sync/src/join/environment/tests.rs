use super::*;

const STEP: &str = "SLURM_JOB_ID=1000 SLURM_STEP_ID=3 SLURM_STEP_NODELIST=n[04-05]";

/// Each ` > ` starts a process inside the one before, which inherits its variables.
fn read(text: &str) -> Result<Placement> {
    let find = |name: &str| {
        text.rsplit(" > ").enumerate().find_map(|(age, process)| {
            let mut pairs = process.split(' ').filter_map(|pair| pair.split_once('='));
            Some((age, pairs.rfind(|pair| pair.0 == name)?.1.to_owned()))
        })
    };
    let value = |name: &str| Some(find(name)?.1);
    let age = |names: &[&str]| names.iter().filter_map(|it| Some(find(it)?.0)).min();
    let variables = Variables {
        value: &value,
        age: &|names| age(names).unwrap_or(usize::MAX),
        job_id: &|| value("PMIX_NAMESPACE").or_else(|| value("PMI_JOBID")),
    };
    variables.placement()
}

fn meeting(text: &str) -> Meeting {
    read(text).unwrap().meeting
}

fn place(text: &str) -> (usize, usize) {
    read(text).map(|it| (it.rank, it.size)).unwrap()
}

fn error(text: &str) -> String {
    read(text).unwrap_err().to_string()
}

#[test]
fn the_inner_launcher_decides_and_a_tie_names_both() {
    let launchers = [
        ("RANK=1 WORLD_SIZE=2", (1, 2)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", (3, 4)),
        ("SLURM_PROCID=5 SLURM_NTASKS=6", (5, 6)),
        ("PMI_RANK=1 PMI_SIZE=8", (1, 8)),
    ];
    for (inner, expected) in launchers {
        for (outer, _) in launchers.into_iter().filter(|it| it.0 != inner) {
            assert_eq!(place(&format!("{outer} > {inner}")), expected);
            let message = error(&format!("{outer} {inner}"));
            assert!(
                message.contains(inner) && message.contains(outer),
                "{message}"
            );
        }
        let pod = "JOB_COMPLETION_INDEX=2 WORLD_SIZE=3";
        assert_eq!(place(&format!("{pod} > {inner}")), expected);
    }
}

#[test]
fn a_step_of_one_task_yields_but_a_leftover_group_of_one_does_not_win() {
    let one = format!("{STEP} SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1");
    assert_eq!(place(&one), (0, 1));
    assert_eq!(place(&format!("{one} RANK=1 WORLD_SIZE=2")), (1, 2));
    let three = format!("{STEP} SLURM_PROCID=0 SLURM_NTASKS=3 RANK=0 WORLD_SIZE=1");
    assert!(error(&three).contains("SLURM_NTASKS=3"));
}

#[test]
fn variables_that_agree_complete_each_other() {
    let task = format!("{STEP} SLURM_PROCID=1 SLURM_NTASKS=2");
    for more in ["", "WORLD_SIZE=2", "> RANK=1", "> RANK=1 WORLD_SIZE=2"] {
        let expected = Placement {
            rank: 1,
            size: 2,
            meeting: Meeting::At("n04".into(), 25003),
            step: Some("3".into()),
        };
        assert_eq!(read(&format!("{task} {more}")).unwrap(), expected);
    }
    let message = error(&format!("{task} > WORLD_SIZE=8"));
    assert!(message.contains("WORLD_SIZE=8") && message.contains("SLURM_NTASKS=2"));
    assert_eq!(place("WORLD_SIZE=4 > PMI_ID=3"), (3, 4));
    assert_eq!(place("JOB_COMPLETION_INDEX=2 WORLD_SIZE=3"), (2, 3));
}

#[test]
fn a_process_in_an_allocation_that_srun_did_not_start_is_no_rank() {
    for shell in [
        "",
        "SLURM_PROCID=0",
        "SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1",
        "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=38021",
    ] {
        let job = format!("SLURM_JOB_ID=1 {shell} SLURM_NTASKS");
        assert!(error(&format!("{job}=4")).contains("srun"), "{shell}");
        assert_eq!(place(&format!("{job}=1")), (0, 1));
        assert_eq!(place(&format!("{job}=4 RANK=1 WORLD_SIZE=2")), (1, 2));
    }
}

#[test]
fn ranks_that_are_not_told_where_rank_0_is_meet_through_a_file() {
    let job = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_SERVER_TMPDIR=/prte HOME=/home";
    let place = |text: &str| match meeting(text) {
        Meeting::File(host, file) => (host, file),
        other => panic!("{other:?}"),
    };
    let assert_at = |text: &str, host, folder: &str| {
        let (own_host, file) = place(text);
        assert_eq!(own_host.as_deref(), host);
        assert_eq!(file.parent(), Some(folder.as_ref()));
    };
    let (here, cache) = (Some("localhost"), "/home/.cache/tensorverbs");
    let local = format!("{job} PMIX_NAMESPACE=../a OMPI_COMM_WORLD_LOCAL_SIZE");
    assert_at(&format!("{local}=2"), here, "/prte");
    assert_at(&format!("{local}=1"), None, cache);
    let pmi = "PMI_RANK=0 PMI_SIZE=2 PMI_JOBID=7 HOME=/home MPI_LOCALNRANKS";
    assert_at(&format!("{pmi}=2"), here, cache);
    assert_at(&format!("{pmi}=1"), None, cache);
    let outer = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9";
    assert_at(&format!("{outer} > {pmi}=2"), here, cache);
    let step = format!("{STEP} SLURM_PROCID=0 SLURM_NTASKS=2 PMI_JOBID=7 HOME=/home");
    assert_at(&format!("{step} SLURM_DISTRIBUTION=arbitrary"), None, cache);
    assert_at(&format!("{step} SLURM_HET_SIZE=2"), None, cache);
    let file_of = |id| place(&format!("{job} PMIX_NAMESPACE={id}")).1;
    assert_ne!(file_of("a"), file_of("b"));
}

#[test]
fn torchruns_port_is_its_agents_and_serves_no_job_inside_it() {
    let job = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9 TORCHELASTIC_USE_AGENT_STORE";
    let inside = |more: &str| meeting(&format!("{job}={more}"));
    assert_eq!(inside("True"), Meeting::Agent("a".into(), 9));
    assert_eq!(inside("False"), Meeting::At("a".into(), 9));
    assert_eq!(inside("True > MASTER_PORT=7"), Meeting::At("a".into(), 7));
    assert_eq!(
        inside(&format!("True > {STEP} SLURM_PROCID=0 SLURM_NTASKS=3")),
        Meeting::At("n04".into(), 25003)
    );
}

#[test]
fn a_bad_or_missing_variable_is_named() {
    assert_eq!(
        meeting("RANK=0 WORLD_SIZE=2"),
        Meeting::Unknown("MASTER_ADDR")
    );
    assert_eq!(
        meeting("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a"),
        Meeting::Unknown("MASTER_PORT")
    );
    for (variables, start) in [
        ("", "RANK is not set"),
        ("RANK=0 SLURM_NTASKS=2", "WORLD_SIZE is not set"),
        ("JOB_COMPLETION_INDEX=0", "WORLD_SIZE is not set"),
        ("PMI_SIZE=2", "PMI_RANK is not set"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""),
        ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
        (
            "RANK=2 WORLD_SIZE=2",
            "RANK is \"2\", but must be a number from 0 to 1",
        ),
        (
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536",
            "MASTER_PORT is \"65536\"",
        ),
    ] {
        let message = error(variables);
        assert!(message.starts_with(start), "{variables}: {message}");
    }
}
