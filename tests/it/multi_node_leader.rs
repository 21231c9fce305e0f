//! The trainer's marker may be written on any node, and that node then leads.

use nix::sys::signal::Signal;

use crate::harness::nodes::shards;
use crate::harness::saves::save;
use crate::harness::weights::safetensors;
use crate::harness::{Process, Site, assert_order};

/// The trainer's rank 0 runs on node 1, as torchrun's c10d rendezvous may have it.
fn save_with_ranks_swapped(site: &Site, step: u64) {
    site.save_rank_on(0, 1, step, step);
    site.save_rank_on(1, 0, step, step);
}

#[test]
fn the_node_that_writes_the_marker_leads_and_a_restart_may_move_it_back() {
    let site = Site::in_process();
    let nodes = site.start_nodes::<2>("");
    save_with_ranks_swapped(&site, 1);
    site.await_step(1);
    assert_eq!(site.status()["nodes"]["leader"], 1);
    let writes = site.plain_writes();
    for rank in 0..2 {
        let shard = format!("PUT checkpoint-1/shard_{rank}.pt");
        assert_order(&writes, &["PUT .lock", &shard, "PUT checkpoint-1/trainer_state.json", "DELETE .lock"]);
    }
    save_with_ranks_swapped(&site, 2);
    site.run("flush node0");
    assert_eq!(shards(&site.pulled(), 2, 2), [Some(2); 2]);

    drop(nodes.map(|node| node.terminate()));
    let _nodes = site.start_nodes::<2>("--attempt 2");
    assert_eq!([0, 1].map(|node| shards(&site.node(node), 2, 2)), [[Some(2); 2]; 2]);
    site.save_shares(2, 3);
    site.await_step(3);
    assert_eq!(site.status()["nodes"]["leader"], 0);
    site.run("verify URL");
}

#[test]
fn a_job_that_ends_right_after_its_first_save_has_it_committed_with_the_side_files_of_the_leader() {
    let site = Site::directory();
    let nodes = site.start_nodes::<2>("-- until [ -e end ]; do sleep 0.05; done");
    save_with_ranks_swapped(&site, 1);
    site.node(1).write("train.log", "loss 0.5");
    site.dir("").write("end", "");
    drop(nodes.map(|node| node.exits(0)));
    assert_eq!(shards(&site.pulled(), 1, 2), [Some(1); 2]);
    assert_eq!(site.text("train.log"), "loss 0.5");
    assert!(site.has(".finished") && !site.has(".lock"));
}

#[test]
fn a_preemption_right_after_the_first_save_loses_nothing() {
    let site = Site::directory();
    let nodes = site.start_nodes::<2>("");
    save_with_ranks_swapped(&site, 1);
    nodes.iter().for_each(|node| node.signal(Signal::SIGTERM));
    drop(nodes.map(|node| node.exits(0)));
    assert_eq!(shards(&site.pulled(), 1, 2), [Some(1); 2]);
}

#[test]
fn a_node_that_saves_alone_may_be_any_node() {
    let site = Site::directory();
    let _nodes = site.start_nodes::<3>("--savers 1");
    for step in 1..=2 {
        save(&site.node(2), step, None);
        site.await_step(step);
    }
    assert_eq!(site.status()["nodes"]["leader"], 2);
    site.run("verify URL");
}

#[test]
fn where_every_node_writes_the_marker_the_lead_stays() {
    let site = Site::directory();
    let _nodes = site.start_nodes::<2>("");
    for step in 1..=2 {
        site.save_rank_on(1, 1, step, step);
        (0..2).for_each(|node| site.save_rank_on(node, 0, step, step));
        site.await_step(step);
        assert_eq!(site.status()["nodes"]["leader"], 0);
    }
    site.run("verify URL");
}

/// Each node's trainer runs until the test writes `endR`, and then does as its part of the script says.
fn start_trainers(site: &Site, flags: &str, endings: [&str; 2]) -> [Process; 2] {
    let script = |node: usize| format!("until [ -e end{node} ]; do sleep 0.05; done; {}", endings[node]);
    [0, 1]
        .map(|node| site.start_node(node as u32, 2, &format!("{flags} -- {}", script(node))))
        .map(Process::ready)
}

#[test]
fn the_node_with_the_marker_takes_the_lead_from_a_leader_that_has_left() {
    let site = Site::directory();
    let [first, second] = start_trainers(&site, "--savers 1", ["kill -9 $$", "true"]);
    site.dir("").write("end0", "");
    first.exits(137);
    save(&site.node(1), 1, None);
    site.dir("").write("end1", "");
    second.exits(0);
    assert_eq!(site.steps(), [1]);

    let site = Site::directory();
    let [first, second] = site.start_nodes("--savers 1 --scan 1h");
    save(&site.node(1), 1, None);
    first.terminate();
    second.terminate();
    assert_eq!(site.steps(), [1]);
}

#[test]
fn a_part_of_a_save_is_not_committed_as_a_checkpoint_while_another_node_may_write_the_marker() {
    for flags in ["--savers 1", ""] {
        let site = Site::directory();
        let nodes = start_trainers(&site, flags, ["true"; 2]);
        site.save_rank_on(0, 1, 1, 1);
        site.dir("").write("end0", "");
        site.await_missing(&[1]);
        assert!(site.listed("name").is_empty() && !site.has(".finished"));
        site.save_rank_on(1, 0, 1, 1);
        site.dir("").write("end1", "");
        if flags.is_empty() {
            nodes.into_iter().for_each(|node| assert!(!node.exits(0).log().contains("ERROR")));
            assert_eq!(shards(&site.pulled(), 1, 2), [Some(1); 2]);
        } else {
            drop(nodes.map(|node| node.exits(0)));
        }
        assert!(site.listed("name") == ["checkpoint-1"] && site.has(".finished"));
    }
}

#[test]
fn a_run_that_only_exports_has_its_export_sent_from_whichever_node_wrote_it() {
    let site = Site::directory();
    let nodes = site.start_nodes::<2>("");
    save_with_ranks_swapped(&site, 1);
    site.await_step(1);
    drop(nodes.map(|node| node.terminate()));

    let nodes = start_trainers(&site, "", ["true"; 2]);
    site.node(0).write("final/model.safetensors", safetensors(2));
    ["end0", "end1"].iter().for_each(|end| site.dir("").write(end, ""));
    drop(nodes.map(|node| node.exits(0)));
    assert!(site.get("final/model.safetensors") == Some(safetensors(2)) && site.has(".finished"));
}

#[test]
fn a_leader_puts_itself_back_in_a_head_that_an_earlier_release_has_rewritten() {
    let site = Site::directory();
    let nodes = site.start_nodes::<2>("");
    save_with_ranks_swapped(&site, 1);
    site.await_step(1);
    nodes[1].signal(Signal::SIGSTOP);
    let mut head: serde_json::Value = serde_json::from_str(&site.text(".ckpt-sync/head")).unwrap();
    head["team"].as_object_mut().unwrap().remove("leader");
    head.as_object_mut().unwrap().remove("seal");
    site.put(".ckpt-sync/head", head.to_string());
    nodes[1].signal(Signal::SIGCONT);
    save_with_ranks_swapped(&site, 2);
    site.await_step(2);
    assert_eq!(shards(&site.pulled(), 2, 2), [Some(2); 2]);
}
