//! What one node can do, several can: groups of files, block reuse, `write_once` and the trainer's `.lock`.

use crate::harness::nodes::shards;
use crate::harness::trainer::content;
use crate::harness::{MIB, STATE, Site, assert_order, eventually, name};

fn data(prefix: &str, shard: u32) -> String {
    format!("{prefix}.data-0000{shard}-of-00002")
}

/// Node 0 writes its shard, the index and then the state file. The commit must wait for node 1's shard.
fn a_group_of_files_is_shared(
    prefix: impl Fn(u64) -> String,
    state_file: &str,
    state: impl Fn(&str) -> String,
) {
    let site = Site::in_process();
    let nodes = site.start_nodes::<2>("");
    for step in 1..=2 {
        let prefix = prefix(step);
        site.proxy().take();
        site.node(0).write(&data(&prefix, 0), format!("first of {step}"));
        site.node(0).write(&format!("{prefix}.index"), "index");
        site.node(0).write(state_file, state(&prefix));
        site.await_missing(&[1]);
        assert_eq!(site.plain_writes(), [""; 0]);
        site.node(1).write(&data(&prefix, 1), format!("second of {step}"));
        site.await_step(step);
        let shard = format!("PUT {}", data(&prefix, 1));
        assert_order(
            &site.plain_writes(),
            &["PUT .lock", &shard, &format!("PUT {state_file}"), "DELETE .lock"],
        );
    }
    drop(nodes.map(|node| node.terminate()));
    (0..2).for_each(|node| std::fs::remove_dir_all(site.node(node).0).unwrap());
    let _nodes = site.start_nodes::<2>("--attempt 2");
    for node in [site.node(0), site.node(1)] {
        assert_eq!([0, 1].map(|shard| node.text(&data(&prefix(2), shard))), ["first of 2", "second of 2"]);
        assert_eq!(node.text(state_file), state(&prefix(2)));
    }
}

#[test]
fn coach_shards_on_two_nodes_are_one_checkpoint() {
    a_group_of_files_is_shared(name, STATE, str::to_owned);
}

#[test]
fn tensorflow_shards_on_two_nodes_are_one_checkpoint() {
    let state = |prefix: &str| format!("model_checkpoint_path: \"{prefix}\"\n");
    a_group_of_files_is_shared(|step| format!("ckpt-{step}"), "checkpoint", state);
}

#[test]
fn a_lock_that_the_trainer_holds_on_any_node_holds_back_the_commit() {
    for locker in 0..2 {
        let site = Site::directory();
        let _nodes = site.start_nodes::<2>("--node-timeout 1s");
        site.node(locker).write(".lock", "");
        site.save_shares(2, 1);
        site.fails("flush node0 --timeout 3s", 14);
        assert!(site.steps().is_empty());
        site.node(locker).write("checkpoint-1/late.json", "{}");
        site.node(locker).remove(".lock");
        site.await_step(1);
        assert!(site.pulled().has("checkpoint-1/late.json") && shards(&site.pulled(), 1, 2) == [Some(1); 2]);
    }
}

#[test]
fn blocks_that_the_last_checkpoint_had_are_not_sent_again_by_any_node() {
    let site = Site::in_process();
    let _nodes = site.start_nodes::<2>("");
    let path = |step: u64, node: u32| format!("checkpoint-{step}/part_{node}.data");
    let bytes = |step: u64, node: u32| {
        [&content(&format!("frozen {node}"), 10 * MIB)[..10 * MIB], &content(&step.to_string(), MIB)].concat()
    };
    let mib_sent = [1, 2].map(|step| {
        (0..2).for_each(|node| site.node(node).write(&path(step, node), bytes(step, node)));
        site.save_shares(2, step);
        site.await_step(step);
        site.proxy().take().iter().map(|seen| seen.bytes).sum::<usize>() / MIB
    });
    assert_eq!(mib_sent, [22, 2]);
    let pulled = site.pulled();
    assert!((0..2).all(|node| pulled.read(&path(2, node)) == Some(bytes(2, node))));
}

#[test]
fn a_write_once_file_of_any_node_is_not_saved_again_with_other_bytes() {
    let site = Site::directory();
    let [leader, _member] = site.start_nodes("--write-once **/shard_1.pt --node-timeout 2s");
    site.save_shares(2, 1);
    site.await_step(1);
    let stored = site.get("checkpoint-1/shard_1.pt");
    (0..2).for_each(|node| site.save_share(node, 1, 7));
    leader.await_log("shard_1.pt\" is write-once");
    eventually("the flush is refused", || site.start("flush node0").code() != 0);
    assert!(site.get("checkpoint-1/shard_1.pt") == stored && shards(&site.pulled(), 1, 2) == [Some(1); 2]);
    site.save_shares(2, 2);
    site.await_step(2);
}
