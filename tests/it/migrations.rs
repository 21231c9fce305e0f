//! The configurations in examples/, as they are, around stand-ins that know only local files. Keys, contents
//! and orders are those of the systems' own S3 code.

use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;

use crate::coach::coach;
use crate::harness::{Process, STATE, Site, assert_order, eventually, name};

/// Runs `examples/CONFIG.yaml` around `script`, in a working directory of its own.
fn start(site: &Site, node: &str, config: &str, script: &str) -> Process {
    let (root, url) = (env!("CARGO_MANIFEST_DIR"), site.url.trim_end_matches('/'));
    std::fs::create_dir_all(site.dir(node).0).unwrap();
    let mut command = site.command("run --grace 0s --lease-ttl 3s -c");
    command.current_dir(site.dir(node).0).arg(format!("{root}/examples/{config}.yaml"));
    let (script, arguments) = script.split_once(' ').unwrap_or((script, ""));
    command.args(["--", "sh", &format!("{root}/tests/peers/stand-ins/{script}.sh"), arguments]);
    command.envs([("RUN_URL", url), ("CUSTOM_URL", &format!("{url}/custom_files")), ("RUN_ID", "race-7")]);
    command.envs([
        ("BUCKET", site.server().bucket),
        ("CHECKPOINT_DIR", "checkpoint"),
        ("MPRL_DEFAULT_SAVE_PATH", "data"),
    ]);
    command.envs([("EXPERIMENT", "learners/leduc"), ("ROOT", "population"), ("CLOUD_PREFIX", "leduc-")]);
    command.process_group(0);
    Process::start(command).leading_its_group()
}

fn files_of(number: u64) -> [String; 3] {
    ["data-00000-of-00001", "index", "meta"].map(|suffix| format!("{}.{suffix}", name(number)))
}

#[test]
#[ignore = "needs MinIO"]
fn deepracer_with_three_workers() {
    let site = Site::minio().under("run/");
    site.put("custom_files/model_metadata.json", r#"{"sensor": ["CAMERA"]}"#);
    site.put("custom_files/reward_function.py", "reward\n");
    for (key, text) in [
        ("ip/ip.json", r#"{"IP": "old"}"#),
        ("ip/done", "done"),
        ("model/.ready", ""),
        ("model/.finished", ""),
    ] {
        site.put(key, text);
    }
    let worker = |number| {
        start(&site, &format!("worker-{number}"), "deepracer/worker", &format!("deepracer-worker {number}"))
    };
    let early = worker(0);
    early.await_log("waiting for the handshake");
    let trainer = start(&site, "trainer", "deepracer/trainer", "deepracer-trainer");
    let workers = [early, worker(1), worker(2)];
    workers.iter().for_each(|worker| drop(worker.await_log("has arrived").log()));
    assert!(!site.has("model/.ready") && !site.has("model/.finished"));
    let writes = site.plain_writes();
    assert_order(
        &writes,
        &[
            "DELETE ip/done",
            "PUT presets/preset.py",
            "PUT ip/hyperparameters.json",
            "PUT ip/ip.json",
            "PUT ip/done",
        ],
    );
    assert_eq!(["ip/ip.json", "ip/done"].map(|key| site.text(key)), [r#"{"IP": "10.0.0.5"}"#, "done"]);
    assert_eq!(site.text("ip/hyperparameters.json"), "{\n  \"batch_size\": 64,\n  \"lr\": 0.0003\n}");

    let entry =
        |number| format!(r#"{{"name": "{}", "avg_eval_metric": null, "time_stamp": 1.5}}"#, name(number));
    for number in 0..=6 {
        site.dir("trainer").write(&format!("go-{number}"), "");
        eventually("all act", || {
            (0..3).all(|k| site.dir(&format!("worker-{k}")).has(&format!("acted-{number}")))
        });
        let evaluated = format!(
            r#"{{"best_checkpoint": {}, "last_checkpoint": {}}}"#,
            entry(number.min(1)),
            entry(number)
        );
        site.await_text("model/deepracer_checkpoints.json", &evaluated);
        site.run("flush trainer/checkpoint_sagemaker/agent");
        let (writes, state) = (site.plain_writes(), format!("PUT model/{STATE}"));
        for file in files_of(number).into_iter().chain([format!("model_{number}.pb")]) {
            assert_order(
                &writes,
                &["PUT model/.lock", &format!("PUT model/{file}"), &state, "DELETE model/.lock"],
            );
        }
        if number == 0 {
            assert_order(&writes, &[&state, "PUT model/.ready"]);
            assert!(site.has("model/model_metadata.json"));
        }
        assert!(site.text(&format!("model/{STATE}")) == name(number) && !site.has("model/.finished"));
    }
    site.dir("trainer").write("go-end", "");
    trainer.exits(0);
    for worker in workers {
        assert_eq!(worker.exits(0).out(), "{\"IP\": \"10.0.0.5\"}reward\npreset\n{\"sensor\": [\"CAMERA\"]}");
    }
    assert!(
        site.proxy()
            .take()
            .iter()
            .any(|seen| seen.is("PUT", ".finished")
                && seen.headers["x-amz-acl"] == "bucket-owner-full-control")
    );

    let kept =
        [1, 4, 5, 6].into_iter().flat_map(|n| files_of(n).into_iter().chain([format!("model_{n}.pb")]));
    let beside =
        [STATE, ".ready", ".finished", "deepracer_checkpoints.json", "model_metadata.json"].map(String::from);
    let mut expected: Vec<_> = kept.chain(beside).map(|key| format!("model/{key}")).collect();
    for iteration in 0..=6 {
        expected.extend((0..3).map(|k| format!("{k}/training-simtrace/{iteration}-iteration.csv")));
        expected.push(format!("mp4/camera-pip/{iteration}-video.mp4"));
    }
    expected.extend(["", "_1", "_2"].map(|k| format!("metrics/TrainingMetrics{k}.json")));
    let start_up = "custom_files/model_metadata.json custom_files/reward_function.py ip/done ip/hyperparameters.json ip/ip.json presets/preset.py";
    expected.extend(start_up.split(' ').map(String::from));
    expected.sort();
    assert_eq!(site.plain_keys(), expected);
    assert_eq!(site.text("2/training-simtrace/6-iteration.csv"), format!("episode,steps\n6,{}\n", name(6)));
    assert_eq!(site.text("metrics/TrainingMetrics_1.json"), r#"{"metrics": [6], "version": 2.0}"#);
    assert_eq!(site.text("model/model_4.pb"), "graph 4\n");
    site.run(&format!("pull {}model best --checkpoint best", site.url));
    assert_eq!(
        (site.dir("best").text(STATE), site.dir("best").text("model_1.pb")),
        (name(1), "graph 1\n".into())
    );
}

#[test]
#[ignore = "needs MinIO and Coach"]
fn coach_with_a_worker_and_its_own_reader() {
    let site = Site::minio().under("");
    let (trainer, worker) = (
        start(&site, "trainer", "coach/trainer", "coach-trainer"),
        start(&site, "worker", "coach/worker", "coach-worker"),
    );
    for number in 0..=2 {
        site.dir("trainer").write(&format!("go-{number}"), "");
        eventually("the worker acts", || site.dir("worker").has(&format!("acted-{number}")));
    }
    trainer.exits(0);
    assert_eq!(worker.exits(0).out(), [0, 1, 2].map(|number| name(number) + "\n").concat());
    let (writes, state) = (site.plain_writes(), format!("PUT {STATE}"));
    assert_order(
        &writes,
        &[
            "PUT .lock",
            &format!("PUT {}.index", name(0)),
            &state,
            "PUT .ready",
            &format!("PUT {}.meta", name(2)),
            "PUT .finished",
        ],
    );
    let experiment =
        ["episode-1.gif", "episode-1.mp4", "network_parameters.json", "worker_0.csv"].map(String::from);
    let expected = [STATE, ".finished", ".ready"]
        .map(String::from)
        .into_iter()
        .chain((0..=2).flat_map(files_of))
        .chain(experiment);
    assert_eq!(site.plain_keys(), expected.collect::<Vec<_>>());
    assert_eq!((site.text(STATE), site.text("worker_0.csv")), (name(2), "0,1.0\n1,1.0\n2,1.0\n".into()));
    coach(&site, "reader", "load");
    let reader = site.dir("reader");
    assert_eq!(reader.names(), [STATE.into()].into_iter().chain(files_of(2)).collect::<Vec<_>>());
    assert!(reader.has(".ready") && reader.has(".finished"));
}

#[test]
#[ignore = "needs MinIO"]
fn pipeline_psro_with_a_population_an_alias_and_a_bulletin() {
    let site = Site::minio().under("");
    let (learner, manager) = (
        start(&site, "learner", "psro/learner", "psro-learner"),
        start(&site, "manager", "psro/manager", "psro-manager"),
    );
    let _evaluator = start(&site, "evaluator", "psro/evaluator", "psro-evaluator");
    let (evaluator, latest) = (site.dir("evaluator/data"), "population/payoff_tables/latest.dill");
    let bulletin = "leduc-bulletin/population_payoff_tables_latest.dill.txt";
    learner.exits(0);
    for table in ["1_polices_0", "1_polices_1", "2_polices_0"] {
        site.proxy().take();
        site.dir("manager").write(&format!("go-{table}"), "");
        evaluator.await_text(latest, &format!("table {table}\n"));
        site.proxy().await_request(|seen| seen.is("PUT", bulletin));
        site.await_text(bulletin, latest);
        let own = format!(
            "PUT population/payoff_tables/payoff_table_{table}_pending_host_pid_7_01.00.59PM_Dec-31-2026.dill"
        );
        assert_order(&site.plain_writes(), &[&own, &format!("PUT {latest}"), &format!("PUT {bulletin}")]);
        assert_eq!(site.text(latest), format!("table {table}\n"));
    }
    manager.exits(0);
    let dills: Vec<_> = site
        .plain_keys()
        .into_iter()
        .filter(|key| key.starts_with("learners/") && key.ends_with(".dill"))
        .collect();
    assert_eq!(dills.len(), 5);
    for key in &dills {
        assert_eq!(site.text(key), site.dir("learner/data").text(key));
        evaluator.await_text(key, &site.text(key));
    }
    let newest = site.run("pull s3://bucket/learners/leduc/policy_checkpoints newest").out();
    assert!(newest.ends_with("policy_0_01.02.00AM_Jan-01-2027_iter_16.dill\n"), "{newest}");

    let submission = dills.last().unwrap();
    site.dir("learner/data").write(submission, "another policy");
    site.fails("push learner/data/learners/leduc/policy_submissions s3://bucket/learners/leduc/policy_submissions --layout none --write-once *.dill", 2)
        .said("write-once");
    assert_eq!(site.text(submission), "submission\n");
}

#[test]
#[ignore = "needs MinIO"]
fn cwyc_resumes_after_a_kill_and_after_a_preemption() {
    let site = Site::minio();
    let run_until = |node: &str, episodes: std::ops::Range<u64>| {
        episodes.clone().for_each(|episode| site.dir(node).write(&format!("go-{episode}"), ""));
        let job = start(&site, node, "cwyc/sidecar", "cwyc");
        eventually("it gets there", || {
            episodes.end == 6 || site.dir(node).has(&format!("in-episode-{}", episodes.end))
        });
        job
    };
    let first = run_until("first", 0..3);
    assert_eq!(
        first.said("running the command again").out(),
        "starting afresh\nresuming at 2 with 0 1 end\n"
    );
    site.fails("flush first/jobdir --state-dir first/jobdir.ckpt-sync", 14)
        .said("has not written \"restart\"");
    assert!(!site.dir("first").has("jobdir/restart") && site.listed("id").len() == 1);
    assert_eq!((site.get("restart"), site.text("agent_latest.npy")), (Some(Vec::new()), " 0 1 end\n".into()));
    first.signal_group(Signal::SIGKILL);
    drop(first);

    // On the same disk, where the marker is gone and the episode that the kill cut short has left a file.
    site.dir("first").remove("in-episode-3");
    let again = run_until("first", 0..3);
    assert_eq!(again.out(), "resuming at 2 with 0 1 end\n");
    again.signal(Signal::SIGTERM);
    again.exits(143).said("the command has saved");
    assert!(site.has("restart") && !site.has(".finished") && !site.has("done"));

    site.proxy().take();
    let last = run_until("second", 2..6).exits(0);
    assert_eq!(
        last.out(),
        "resuming at 2 with 0 1 end 2 forced\nresuming at 4 with 0 1 end 2 forced 2 3 end\n"
    );
    assert_eq!(site.text("agent_latest.npy"), " 0 1 end 2 forced 2 3 end 4 5 end\n");
    let writes = site.plain_writes();
    let after_weights = &writes[writes.iter().rposition(|write| write == "PUT agent_latest.npy").unwrap()..];
    assert_order(after_weights, &["PUT .finished", "PUT done"]);
    assert_eq!(writes.iter().filter(|write| *write == "PUT .finished").count(), 1);
    let numbered = (0..6).map(|episode| format!("agent_00{episode}.npy"));
    let fixed = "agent_buffer_latest.npy agent_latest.npy basic_params.json done events.log train_latest.npy"
        .split(' ');
    let expected =
        [".finished", ".ready"].map(String::from).into_iter().chain(numbered).chain(fixed.map(String::from));
    assert_eq!(site.plain_keys(), expected.collect::<Vec<_>>());
}
