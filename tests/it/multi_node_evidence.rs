//! A trainer that no description knows, on two nodes. Its files are of no format that could show a cut.

use crate::harness::proxy::Fault;
use crate::harness::weights::pickle;
use crate::harness::{Process, Site, eventually};

const WHOLE: usize = 9000;

/// Writes files of that step, in which `{}` stands for the step and `R` for the rank.
fn put(site: &Site, rank: u32, paths: &str, step: u8, bytes: usize) {
    for path in paths.split(' ') {
        let path = path.replace("{}", &step.to_string()).replace('R', &rank.to_string());
        site.node(rank).write(&path, vec![step; bytes]);
    }
}

/// Each node's trainer exits with that code when it is told to.
fn start(site: &Site, code: u8) -> [Process; 2] {
    let _ = std::fs::remove_file(site.dir("").path("end"));
    site.start_nodes(&format!("--scan 100ms -- until [ -e end ]; do sleep 0.02; done; exit {code}"))
}

fn end(site: &Site, nodes: [Process; 2]) {
    site.dir("").write("end", "");
    for mut node in nodes {
        node.code();
    }
}

fn confirm(site: &Site, step: u64) {
    site.await_step(step);
    site.run(&format!("flush node{}", site.status()["nodes"]["leader"]));
    assert_eq!(site.status()["safe"], true);
}

fn files(site: &Site, dir: &str) -> Vec<String> {
    let dir = site.dir(dir);
    dir.names().into_iter().filter(|name| name.ends_with(".msgpack") && dir.path(name).is_file()).collect()
}

#[test]
fn a_whole_share_counts_and_a_cut_one_does_not_whatever_the_exit_code() {
    const SHARD: &str = "step_{}/state_rankR.msgpack";
    for (code, bytes, newest) in [(1, WHOLE, 2), (143, WHOLE, 2), (0, WHOLE - 1, 1), (247, WHOLE - 1, 1)] {
        let site = Site::directory();
        let nodes = start(&site, code);
        (0..2).for_each(|rank| put(&site, rank, SHARD, 1, WHOLE));
        confirm(&site, 1);
        put(&site, 1, SHARD, 2, bytes);
        put(&site, 0, SHARD, 2, WHOLE);
        end(&site, nodes);
        assert_eq!((site.status()["step"].as_u64(), site.steps()), (Some(newest), vec![2, 1]), "exit {code}");
    }
}

#[test]
fn nor_does_the_leaders_cut_share_in_the_first_save_after_a_restart() {
    let (site, shard) = (Site::directory(), "step_{}/state_rankR.msgpack");
    let nodes = start(&site, 1);
    (0..2).for_each(|rank| put(&site, rank, shard, 1, WHOLE));
    confirm(&site, 1);
    end(&site, nodes);
    let nodes = start(&site, 0);
    put(&site, 0, shard, 2, WHOLE - 1);
    put(&site, 1, shard, 2, WHOLE);
    end(&site, nodes);
    assert!(site.status()["step"] == 1 && !site.has(".finished"), "{}", site.status());
}

#[test]
fn every_part_of_a_save_comes_from_every_node_even_one_that_the_leader_does_not_write() {
    let (site, both) = (Site::directory(), "actor/step_{}/rankR.msgpack critic/step_{}/rankR.msgpack");
    let _nodes = start(&site, 1);
    put(&site, 1, &format!("{both} reward/step_{{}}/rankR.msgpack"), 1, WHOLE);
    put(&site, 0, both, 1, WHOLE);
    confirm(&site, 1);
    site.run("pull URL pulled");
    assert_eq!(files(&site, "pulled").len(), 5);
}

#[test]
fn a_file_that_comes_after_the_first_commit_is_committed_too() {
    let site = Site::directory();
    let _nodes = start(&site, 1);
    (0..2).for_each(|rank| put(&site, rank, "step_{}/model_rankR.msgpack", 1, WHOLE));
    site.await_step(1);
    assert_eq!(site.status()["safe"], false);
    put(&site, 1, "step_{}/optimizer_rankR.msgpack", 1, WHOLE);
    eventually("it is committed", || site.pulled().has("step_1/optimizer_rank1.msgpack"));
}

#[test]
fn an_export_on_the_leader_alone_is_committed() {
    let site = Site::directory();
    let nodes = start(&site, 0);
    (0..2).for_each(|rank| put(&site, rank, "step_{}/state_rankR.msgpack", 1, WHOLE));
    confirm(&site, 1);
    put(&site, 0, "exports/step_{}/model.msgpack", 1, WHOLE);
    end(&site, nodes);
    assert!(site.pulled().has("exports/step_1/model.msgpack") && site.has(".finished"));
}

#[test]
fn a_node_keeps_a_restored_share_that_is_named_unlike_the_leaders_and_loses_half_of_the_next() {
    let (site, own) = (Site::directory(), "optimizer_step_{}_rankR.msgpack");
    let nodes = start(&site, 1);
    put(&site, 0, "model_step_{}.msgpack", 1, WHOLE);
    (0..2).for_each(|rank| put(&site, rank, own, 1, WHOLE));
    confirm(&site, 1);
    put(&site, 1, own, 2, WHOLE);
    drop(nodes);
    let _nodes = start(&site, 1);
    let whole = ["model_step_1.msgpack", "optimizer_step_1_rank0.msgpack", "optimizer_step_1_rank1.msgpack"];
    assert_eq!([files(&site, "node0"), files(&site, "node1")], [whole; 2]);
}

/// The trainer's rank 0 runs on the node `first`, and ends its save with the pointer if it `points`.
fn save_with_first_rank_on(site: &Site, first: u32, step: u8, points: bool) {
    put(site, 1 - first, "optimizer_step_{}_rank1.msgpack", step, WHOLE);
    put(site, first, "model_step_{}.msgpack optimizer_step_{}_rank0.msgpack", step, WHOLE);
    if points {
        site.node(first).write("latest", format!("model_step_{step}.msgpack\n"));
    }
}

#[test]
fn a_first_rank_that_moves_at_each_start_keeps_its_pointer_and_stays_one_series() {
    for points in [true, false] {
        let site = Site::directory();
        for (first, step) in [(1, 1), (0, 2), (1, 3)] {
            let nodes = start(&site, 1);
            save_with_first_rank_on(&site, first, step, points);
            confirm(&site, step.into());
            end(&site, nodes);
            assert_eq!(site.status()["nodes"]["leader"], if points { first } else { 0 });
        }
        site.run("pull URL pulled");
        let whole =
            ["model_step_3.msgpack", "optimizer_step_3_rank0.msgpack", "optimizer_step_3_rank1.msgpack"];
        assert_eq!(files(&site, "pulled"), whole, "with a pointer: {points}");
        assert_eq!(site.dir("pulled").read("latest"), points.then(|| b"model_step_3.msgpack\n".into()));
    }
}

#[test]
fn where_every_node_writes_the_pointer_the_lead_stays() {
    let site = Site::directory();
    let _nodes = start(&site, 1);
    for step in 1..=2 {
        for rank in 0..2 {
            put(&site, rank, "step_{}/state_rankR.msgpack", step, WHOLE);
            site.node(rank).write("latest", format!("step_{step}"));
        }
        confirm(&site, step.into());
    }
    assert_eq!(site.status()["nodes"]["leader"], 0);
    assert_eq!(site.pulled().text("latest"), "step_2");
}

#[test]
fn a_first_save_that_got_no_further_than_its_opening_note_is_moved_aside() {
    let site = Site::directory();
    let nodes = start(&site, 1);
    site.node(0).write("step_1/meta.json", "{");
    end(&site, nodes);
    let _nodes = start(&site, 1);
    assert!(!site.node(0).has("step_1"));
}

#[test]
fn the_run_finishes_only_with_every_nodes_part_of_a_first_export() {
    for (late, code) in [("install -D -m644 whole node1/exports/step_1/rank1.msgpack", 0), ("exit 1", 14)] {
        let site = Site::directory();
        site.dir("").write("whole", [1; WHOLE]);
        let waits = |file| format!("--scan 100ms -- until [ -e {file} ]; do sleep 0.02; done");
        let (leader, member) = (
            site.start_node(0, 2, &waits("end")),
            site.start_node(1, 2, &format!("{}; {late}", waits("later"))),
        );
        let (leader, _member) = (leader.ready(), member.ready());
        (0..2).for_each(|rank| put(&site, rank, "step_{}/state_rankR.msgpack", 1, WHOLE));
        confirm(&site, 1);
        put(&site, 0, "exports/step_{}/rankR.msgpack", 1, WHOLE);
        site.dir("").write("end", "");
        leader.await_log("committed \"exports/step_1\"");
        site.dir("").write("later", "");
        leader.exits(code);
        assert_eq!(
            [site.has(".finished"), site.pulled().has("exports/step_1/rank1.msgpack")],
            [code == 0; 2]
        );
    }
}

#[test]
fn a_series_that_the_leader_does_not_have_fails_the_flush_of_its_node() {
    let site = Site::directory();
    let _nodes = site.start_nodes::<2>("--node-timeout 1s");
    put(&site, 1, "critic/step_{}/rankR.msgpack", 3, WHOLE);
    (0..2).for_each(|rank| put(&site, rank, "actor/step_{}/rankR.msgpack", 4, WHOLE));
    site.await_step(4);
    site.fails("flush node1", 14).said("\"critic/step_3/rank1.msgpack\" is in no commit");
}

#[test]
fn a_flush_of_another_node_than_the_leader_warns_of_an_unconfirmed_commit() {
    let site = Site::directory();
    let _nodes = site.start_nodes::<2>("");
    (0..2).for_each(|rank| put(&site, rank, "step_{}/rankR.msgpack", 1, WHOLE));
    site.await_step(1);
    site.run("flush node1").said("\"step_1\" is in the bucket, but unconfirmed");
    assert_eq!(site.status()["safe"], false);
}

#[test]
fn a_part_that_comes_under_a_new_name_during_the_upload_is_in_the_first_commit() {
    let site = Site::in_process();
    let [leader, _member] = site.start_nodes("");
    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", "rank0.msgpack"));
    (0..2).for_each(|rank| put(&site, rank, "actor/step_{}/rankR.msgpack", 1, WHOLE));
    eventually("node 1 has delivered", || site.text(".ckpt-sync/nodes/node-1.json").contains("delivered"));
    put(&site, 1, "critic/step_{}/rankR.msgpack", 1, WHOLE);
    leader.await_log("node 1 stopped sending");
    site.proxy().heal();
    site.await_step(1);
    assert!(site.pulled().has("critic/step_1/rank1.msgpack"));
}

#[test]
fn a_share_of_an_earlier_run_does_not_stand_in_for_that_of_the_next() {
    for [first, second] in [["stage1", "stage2"], ["lr0.1", "lr0.2"]] {
        let site = Site::directory();
        let nodes = start(&site, 1);
        for step in 1..=2 {
            (0..2).for_each(|rank| put(&site, rank, &format!("{first}_step{{}}_rankR.msgpack"), step, WHOLE));
            confirm(&site, step.into());
        }
        (0..2).for_each(|rank| put(&site, rank, &format!("{second}_step{{}}_rankR.msgpack"), 1, WHOLE));
        eventually("the second run has a commit", || site.steps().len() == 3);
        site.run("flush node0");
        put(&site, 0, &format!("{second}_step{{}}_rankR.msgpack"), 2, WHOLE);
        end(&site, nodes);
        site.run("pull URL pulled");
        let expected = [(first, 2), (second, 1)]
            .map(|(run, step)| [0, 1].map(|rank| format!("{run}_step{step}_rank{rank}.msgpack")));
        assert_eq!(files(&site, "pulled"), expected.concat());
    }
}

#[test]
fn the_next_save_of_one_part_does_not_confirm_a_cut_file_of_another() {
    let (site, actor) = (Site::directory(), "actor/step_{}/rankR.msgpack");
    let nodes = start(&site, 1);
    for (step, bytes) in [(1, WHOLE), (2, WHOLE / 3)] {
        put(&site, 1, "reward/step_{}/model.msgpack", step, WHOLE);
        put(&site, 1, actor, step, bytes);
        put(&site, 0, actor, step, WHOLE);
        if step == 1 {
            confirm(&site, 1);
        }
    }
    put(&site, 1, "reward/step_{}/model.msgpack", 3, WHOLE);
    end(&site, nodes);
    assert_eq!((site.status()["step"].as_u64(), site.steps()), (Some(1), vec![2, 1]));
}

#[test]
fn each_run_of_a_known_trainer_comes_back_with_every_nodes_share() {
    let site = Site::directory();
    let nodes = start(&site, 1);
    for (run, step) in [("llama", 1), ("llama", 2), ("llama", 3), ("qwen", 1), ("qwen", 2)] {
        let name = format!("{run}_step_{step}");
        (0..2).for_each(|rank| put(&site, rank, &format!("{name}/__R_0.distcp"), step, WHOLE));
        let index = pickle(&["__0_0.distcp", "__1_0.distcp"]);
        site.node(0).write(&format!("{name}/.metadata"), index);
        eventually("it is the newest commit", || site.status()["newest"]["name"] == name);
    }
    end(&site, nodes);
    let pulled = site.pulled();
    let shards: Vec<_> = pulled.names().into_iter().filter(|name| name.ends_with(".distcp")).collect();
    let expected =
        ["llama_step_3", "qwen_step_2"].map(|name| [0, 1].map(|rank| format!("{name}/__{rank}_0.distcp")));
    assert_eq!(shards, expected.concat());
}
