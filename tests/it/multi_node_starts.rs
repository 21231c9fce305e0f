//! How the nodes of a job start: together, from one commit, and all of them again if one does.

use crate::harness::nodes::shards;
use crate::harness::weights::suited_to;
use crate::harness::{Process, Site, eventually};

const TRAINER: &str = r#"echo "from ${CKPT_SYNC_RESUME_FROM##*/}"; exec sleep 1000"#;

/// Commits the steps from two nodes, which then stop.
fn trained(steps: &[u64]) -> Site {
    let site = Site::directory();
    let nodes = site.start_nodes::<2>("");
    for step in steps {
        site.save_shares(2, *step);
        site.run("flush node1");
    }
    drop(nodes.map(Process::terminate));
    site
}

fn wipe(site: &Site, rank: u32) {
    std::fs::remove_dir_all(site.node(rank).0).unwrap();
}

#[test]
fn no_trainer_starts_before_all_have_restored_and_an_earlier_attempts_share_never_mixes_in() {
    let site = trained(&[1]);
    site.save_share(1, 2, 111);
    wipe(&site, 0);
    let leader = site.start_node(0, 2, &format!("--node-timeout 1s -- {TRAINER}"));
    leader.await_log("waiting for node 1 to start and restore");
    site.await_missing(&[1]);
    assert_eq!(leader.out(), "");

    let member = site.start_node(1, 2, &format!("-- {TRAINER}"));
    for (rank, node) in [&leader, &member].into_iter().enumerate() {
        eventually("the trainer starts", || node.out() == "from checkpoint-1\n");
        assert_eq!(shards(&site.node(rank as u32), 1, 2), [Some(1); 2]);
    }
    assert!(!site.node(1).has("checkpoint-2"));
    assert!(site.node(1).aside().iter().any(|name| name == "shard_1.pt"));

    site.save_share(0, 2, 2);
    site.fails("flush node0", 14).said("waits for node 1");
    site.save_share(1, 2, 2);
    site.await_step(2);
    assert_eq!(shards(&site.pulled(), 2, 2), [Some(2); 2]);
}

#[test]
fn a_restored_file_is_no_share_when_its_step_is_saved_again() {
    let site = trained(&[1]);
    let _nodes = site.start_nodes::<2>("--attempt 2 --node-timeout 1s");
    site.save_share(0, 1, 7);
    site.fails("flush node0", 14).said("waits for node 1");
    site.save_share(1, 1, 7);
    site.run("flush node1");
    assert_eq!(shards(&site.pulled(), 1, 2), [Some(7); 2]);
}

#[test]
fn a_restored_copy_of_a_share_that_was_saved_again_is_neither_committed_nor_resumed_from() {
    let site = trained(&[1]);
    let nodes = site.start_nodes::<2>("--attempt 2");
    (0..2).for_each(|rank| site.save_share(rank, 1, 7));
    site.run("flush node1");
    assert_eq!(shards(&site.node(0), 1, 2), [Some(7), Some(1)]);
    site.node(0).write("checkpoint-1/eval_results.json", "{}");
    site.run("flush node0");
    let pulled = site.pulled();
    assert!(pulled.has("checkpoint-1/eval_results.json"));
    assert_eq!(shards(&pulled, 1, 2), [Some(7); 2]);

    drop(nodes.map(Process::terminate));
    let _nodes = site.start_nodes::<2>("--attempt 3");
    (0..2).for_each(|rank| assert_eq!(shards(&site.node(rank), 1, 2), [Some(7); 2]));
}

#[test]
fn a_restart_on_one_node_restarts_the_others_commands() {
    for victim in [1, 0] {
        let site = Site::directory();
        let mut nodes = site.start_nodes::<3>(&format!("-- {TRAINER}")).map(Some);
        site.save_shares(3, 1);
        site.await_step(1);
        site.save_share(2, 2, 111);
        nodes[victim] = None;
        wipe(&site, victim as u32);
        let replacement = site.start_node(victim as u32, 3, &format!("-- {TRAINER}"));
        for survivor in nodes.iter().flatten() {
            eventually("it starts anew", || survivor.out() == "from \nfrom checkpoint-1\n");
        }
        eventually("the new node starts", || replacement.out() == "from checkpoint-1\n");
        assert!(!site.node(2).has("checkpoint-2"));
    }
}

#[test]
fn the_first_exec_joins_the_generation_and_a_second_restarts_the_others() {
    let site = Site::directory();
    let _sidecars = site.start_nodes::<2>("");
    let generation = site.generation();
    let [first, second] = [0, 1].map(|rank| site.start(&format!("exec node{rank} -- {TRAINER}")));
    eventually("both start", || first.out() == "from \n" && second.out() == "from \n");
    assert_eq!(site.generation(), generation);
    site.save_shares(2, 1);
    site.await_step(1);

    drop(second);
    let second = site.start(&format!("exec node1 -- {TRAINER}"));
    eventually("both resume", || {
        first.out() == "from \nfrom checkpoint-1\n" && second.out() == "from checkpoint-1\n"
    });
    drop(first);
    let first = site.start(&format!("exec node0 -- {TRAINER}"));
    eventually("both resume", || first.out() == "from checkpoint-1\n" && second.out().lines().count() == 2);
}

#[test]
fn a_plain_sidecar_whose_generation_is_over_sends_nothing_and_says_so() {
    let site = Site::directory();
    let [leader, member] = site.start_nodes("");
    drop(leader);
    site.reboot("node0");
    let _leader = site.start_node(0, 2, "");
    member.await_log("can no longer be committed");
    site.save_share(1, 1, 1);
    site.fails("flush node1", 14).said("new --attempt");

    drop(member);
    let _member = site.start_node(1, 2, "").ready();
    site.fails("flush node1", 14).said("started anew");
    assert!(site.node(1).has("checkpoint-1") && site.status()["nodes"]["started"] == false);
}

#[test]
fn a_node_restores_its_own_share_only_while_the_count_is_the_same() {
    let site = trained(&[1]);
    (0..2).for_each(|rank| wipe(&site, rank));
    let nodes = site.start_nodes::<2>("--restore share");
    assert_eq!(shards(&site.node(0), 1, 2), [Some(1), None]);
    assert_eq!(shards(&site.node(1), 1, 2), [None, Some(1)]);
    assert!(
        ["model.safetensors", "trainer_state.json"]
            .iter()
            .all(|f| site.node(1).has(&format!("checkpoint-1/{f}")))
    );
    drop(nodes.map(Process::terminate));

    let nodes = site.start_nodes::<3>("--restore share");
    (0..3).for_each(|rank| assert_eq!(shards(&site.node(rank), 1, 2), [Some(1); 2]));
    site.save_shares(3, 2);
    site.run("flush node2");
    drop(nodes.map(Process::terminate));

    // Node 0's part of a later save looks whole to a single publisher.
    site.save_share(0, 3, 3);
    site.fails("push node0 URL", 2).said("one node's share");
    assert_eq!(
        site.run(r#"publish node0 URL -- echo "${CKPT_SYNC_RESUME_FROM##*/}""#).out(),
        "checkpoint-2\n"
    );
    assert_eq!((shards(&site.node(0), 2, 3), site.steps()), (vec![Some(2); 3], vec![2, 1]));
    assert!(site.status()["nodes"].is_null());
}

#[test]
fn damage_that_one_node_meets_takes_all_back_to_the_commit_before() {
    let site = trained(&[1, 2]);
    site.put("checkpoint-2/shard_1.pt", suited_to("shard.pt", 99));
    wipe(&site, 1);
    let nodes = site.start_nodes::<2>(&format!("--restore share -- {TRAINER}"));
    nodes[0].said("falling back to \"checkpoint-1\"");
    for (rank, node) in (0..).zip(&nodes) {
        eventually("it resumes", || node.out() == "from checkpoint-1\n");
        assert!(!site.node(rank).has("checkpoint-2"));
    }
}

#[test]
fn every_node_starts_from_the_same_checkpoint_of_another_run() {
    let (source, site) = (trained(&[1, 2]), Site::directory());
    let nodes = site
        .start_nodes::<2>(&format!("--init-from {} --init-checkpoint checkpoint-1 -- {TRAINER}", source.url));
    for (rank, node) in (0..).zip(&nodes) {
        eventually("it starts", || node.out() == "from checkpoint-1\n");
        assert_eq!(shards(&site.node(rank), 1, 2), [Some(1); 2]);
    }
    site.save_shares(2, 2);
    site.run("flush node0");
    assert_eq!(site.steps(), [2]);
}

#[test]
fn checkpoints_from_before_the_job_are_not_moved_aside_unasked() {
    let site = Site::directory();
    site.save_shares(2, 5);
    site.start_node(0, 2, "").exits(2).said("ckpt-sync push");
    let _nodes = site.start_nodes::<2>("--prefer bucket");
    assert!((0..2).all(|rank| !site.node(rank).has("checkpoint-5") && !site.node(rank).aside().is_empty()));
}

#[test]
fn a_restart_before_the_first_commit_moves_a_share_aside_and_leaves_pretrained_weights() {
    let site = Site::directory();
    site.node(1).write("gpt2/model.safetensors", suited_to("model.safetensors", 9));
    let nodes = site.start_nodes::<2>("--attempt 1");
    site.save_share(1, 1, 1);
    drop(nodes);
    let _nodes = site.start_nodes::<2>("--attempt 2");
    assert_eq!(site.node(1).aside(), ["rng_state_1.pth", "shard_1.pt"]);
    assert!(site.node(1).has("gpt2/model.safetensors") && !site.node(1).has("checkpoint-1"));
}

/// As a trainer leaves them that is killed at the start of a save, or at the end of a rotation.
fn leave_folders_without_weights(site: &Site) {
    for rank in 0..2 {
        std::fs::create_dir_all(site.node(rank).path("checkpoint-7")).unwrap();
        site.node(rank).write("checkpoint-8/host.json", "{}");
    }
}

#[track_caller]
fn assert_they_are_gone(site: &Site) {
    let left = [0, 1].map(|rank| ["checkpoint-7", "checkpoint-8"].map(|name| site.node(rank).has(name)));
    assert_eq!(left, [[false; 2]; 2]);
}

#[test]
fn a_restart_before_the_first_commit_moves_aside_a_save_that_has_no_weights() {
    let site = Site::directory();
    // One such folder alone would be taken for the start of a save.
    (8..=9).for_each(|step| site.node(1).write(&format!("results/step_{step}/scores.json"), "{}"));
    let nodes = site.start_nodes::<2>("--attempt 1");
    drop(nodes);
    site.save_shares(2, 1);
    leave_folders_without_weights(&site);
    let _nodes = site.start_nodes::<2>("--attempt 2");
    assert_they_are_gone(&site);
    assert!(site.node(1).has("results/step_9/scores.json"));
}

#[test]
fn a_restore_moves_aside_a_later_save_that_has_no_weights() {
    for is_replaced in [false, true] {
        let site = trained(&[1]);
        if is_replaced {
            (0..2).for_each(|rank| wipe(&site, rank));
        }
        leave_folders_without_weights(&site);
        site.node(1).write("results/step_9/scores.json", "{}");
        let _nodes = site.start_nodes::<2>("--attempt 2");
        assert_they_are_gone(&site);
        assert!(site.node(1).has("results/step_9/scores.json"));
    }
}

#[test]
fn auto_reads_the_launcher_and_nodes_that_disagree_never_meet() {
    let site = Site::directory();
    site.fails("publish node0 URL --nodes auto", 2).said("give --nodes a number");
    site.fails("publish node0 URL --node-rank 1", 2).said("--nodes is 1");
    let restarting = "publish node0 URL --nodes 2 --node-rank 0 --timeout 1s";
    let mut command = site.command(restarting);
    command.args(["--", "torchrun", "--max-restarts=3"]);
    Process::start(command).exits(14).said("set it to 0");
    let start = |rank: u32, attempt: &str| {
        let mut command = site.command(&format!("publish node{rank} URL --nodes auto --attempt {attempt}"));
        command.env("SLURM_JOB_NUM_NODES", "2").env("SLURM_NODEID", rank.to_string());
        Process::start(command)
    };
    let (leader, stale) = (start(0, "b"), start(1, "a"));
    stale.await_log("it had --attempt \"b\"");
    drop(stale);
    site.start_node(1, 3, "--attempt b").await_log("it had --nodes 2");
    assert!(!leader.log().contains("INFO ready"));
    drop((start(1, "b").ready(), leader.ready()));
}

#[test]
fn a_second_node_of_one_rank_fails_and_the_job_goes_on() {
    let site = trained(&[1]);
    let nodes = site.start_nodes::<2>(&format!("-- {TRAINER}"));
    let generation = site.generation();
    for rank in 0..2 {
        let line =
            format!("publish twin{rank} URL --nodes 2 --node-rank {rank} --lease-ttl 2s -- echo started");
        assert_eq!(site.fails(&line, 11).said(&format!("is already node {rank}")).out(), "");
    }
    site.save_shares(2, 2);
    site.await_step(2);
    assert!(site.generation() == generation && nodes.iter().all(|node| node.out() == "from checkpoint-1\n"));
}
