//! Real trainers as two nodes, each with a directory and a publisher of its own, on MinIO. Either node is lost
//! with its disk, in a save and in an upload, and the test restarts what exits, as an orchestrator would.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::proxy::Fault;
use crate::harness::{BINARY, Process, Site, eventually_within};

/// Two interpreters start slowly beside other tests.
const PATIENCE: Duration = Duration::from_secs(300);

struct Job {
    site: Site,
    script: &'static str,
    /// `--node-rank` for the node of each of the trainer's ranks.
    node_ranks: [&'static str; 2],
    port: u16,
    nodes: Vec<Process>,
}

impl Job {
    fn trainer(&self, mut command: Command, rank: usize, dir: &str) -> Process {
        let python = std::env::var("TRAINERS_PYTHON").expect("TRAINERS_PYTHON; see docs/architecture.md");
        let script = format!("{}/tests/peers/trainers/{}.py", env!("CARGO_MANIFEST_DIR"), self.script);
        command.args([&python, &script, dir]).process_group(0).env("BRAKE", self.site.dir("").path("brake"));
        command.envs([("HF_HUB_OFFLINE", "1"), ("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        command.envs([("STEPS", "80"), ("PAUSE", "0.5"), ("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "1")]);
        command.envs([("LOCAL_RANK", "0"), ("MASTER_ADDR", "127.0.0.1"), ("GROUP_WORLD_SIZE", "2")]);
        command.envs([("RANK", rank), ("GROUP_RANK", rank)].map(|(name, rank)| (name, rank.to_string())));
        command.env("MASTER_PORT", self.port.to_string());
        Process::start(command).leading_its_group()
    }

    fn node(&self, rank: usize) -> Process {
        let (mut command, dir) = (self.site.program(BINARY), format!("node{rank}"));
        // The timings only keep the test short.
        command.envs([
            ("CKPT_SYNC_LEASE_TTL", "4s"),
            ("CKPT_SYNC_SETTLE", "300ms"),
            ("CKPT_SYNC_POLL", "100ms"),
        ]);
        command.args([
            "publish",
            &dir,
            &self.site.url,
            "--nodes",
            "auto",
            "--node-rank",
            self.node_ranks[rank],
            "--",
        ]);
        self.trainer(command, rank, &dir)
    }

    #[track_caller]
    fn run_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        eventually_within(PATIENCE, what, || {
            for rank in 0..2 {
                if !self.nodes[rank].is_running() && self.nodes[rank].code() != 0 {
                    self.nodes[rank] = self.node(rank);
                }
            }
            holds(self)
        });
    }

    fn head(&self) -> serde_json::Value {
        self.site
            .get(".ckpt-sync/head")
            .map_or_else(Default::default, |head| serde_json::from_slice(&head).unwrap())
    }

    /// Returns once the generation after `before` has made a commit.
    fn run_past(&mut self, before: &serde_json::Value) {
        self.run_until("a new generation commits", |job| {
            let head = job.head();
            head["team"]["generation"] != *before && head["newest"]["id"] != head["team"]["restore"]["id"]
        });
    }

    fn is_saving(&self, marker: &str) -> bool {
        let entries = std::fs::read_dir(self.site.node(0).0).into_iter().flatten().flatten();
        let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let newest =
            names.filter_map(|name| Some((name.rsplit_once('-')?.1.parse::<u64>().ok()?, name))).max();
        newest.is_some_and(|(_, name)| !self.site.node(0).has(&format!("{name}/{marker}")))
    }

    fn stop_in_a_save(&mut self, victim: usize, marker: &str) {
        self.run_until("the node is caught in a save", |job| {
            if job.is_saving(marker) {
                job.nodes[victim].signal_group(Signal::SIGSTOP);
                if job.is_saving(marker) {
                    return true;
                }
                job.nodes[victim].signal_group(Signal::SIGCONT);
            }
            false
        });
    }

    fn stall_in_an_upload(&mut self, file: String) {
        let held = file.clone();
        self.site.proxy().take();
        self.site.proxy().spoil(Fault::Silence, move |seen| seen.is("PUT", &held));
        self.run_until("its upload hangs", |job| job.site.proxy().count(|seen| seen.is("PUT", &file)) > 0);
    }

    fn lose(&mut self, victim: usize) {
        let generation = self.head()["team"]["generation"].clone();
        self.nodes[victim].signal_group(Signal::SIGKILL);
        self.nodes[victim].code();
        self.site.proxy().heal();
        std::fs::remove_dir_all(self.site.node(victim as u32).0).unwrap();
        self.run_past(&generation);
    }
}

fn weights(run: &Process) -> String {
    run.out().lines().find_map(|line| line.strip_prefix("weights ")).expect("weights").into()
}

fn survives(
    script: &'static str,
    node_ranks: [&'static str; 2],
    marker: &str,
    own_file: fn(usize) -> String,
) {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut job = Job { site: Site::minio(), script, node_ranks, port, nodes: Vec::new() };
    let mut alone = [0, 1].map(|rank| {
        std::fs::create_dir(job.site.dir(&format!("alone{rank}")).0).unwrap();
        job.trainer(job.site.program("env"), rank, &format!("alone{rank}"))
    });
    eventually_within(PATIENCE, "the uninterrupted run ends", || !alone.iter_mut().any(Process::is_running));
    let expected = alone.map(|run| weights(&run.exits(0)));

    job.site.dir("").write("brake", "");
    job.nodes = vec![job.node(0), job.node(1)];
    job.run_past(&serde_json::Value::Null);
    for victim in [1, 0] {
        job.stop_in_a_save(victim, marker);
        job.lose(victim);
        job.stall_in_an_upload(own_file(victim));
        job.lose(victim);
    }
    job.site.dir("").remove("brake");
    job.run_until("the run ends", |job| {
        job.nodes.iter_mut().all(|node| !node.is_running() && node.code() == 0)
    });
    assert_eq!(job.nodes.iter().map(weights).collect::<Vec<_>>(), expected);
    assert!(job.head()["team"]["restore"]["step"].as_u64() > Some(0) && job.site.has(".finished"));
    assert_eq!(job.site.steps()[0], 80);
    job.site.run("verify URL");
}

#[test]
#[ignore = "needs MinIO and the trainers"]
fn distributed_checkpoint_with_its_first_rank_on_node_1_survives_the_loss_of_either_node() {
    survives("with_dcp", ["1", "0"], ".metadata", |rank| format!("__{rank}_0.distcp"));
}

#[test]
#[ignore = "needs MinIO and the trainers"]
fn hugging_face_trainer_survives_the_loss_of_either_node() {
    survives("with_huggingface", ["auto"; 2], "trainer_state.json", |rank| format!("rng_state_{rank}.pth"));
}
