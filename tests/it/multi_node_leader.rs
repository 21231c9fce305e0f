//! The trainer's marker may be written on any node, and that node then leads.

use crate::harness::nodes::shards;
use crate::harness::saves::save;
use crate::harness::{Site, assert_order};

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
    nodes.iter().for_each(|node| node.signal(nix::sys::signal::Signal::SIGTERM));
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
