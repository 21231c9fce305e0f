//! `--delta` where each node saves a shard of its own.

use crate::harness::model::{SMALL, shard};
use crate::harness::proxy::{Fault, Gate};
use crate::harness::weights::suited_to;
use crate::harness::{Site, eventually};

const NODES: usize = 3;

fn file(rank: usize, step: u64) -> String {
    format!("checkpoint-{step}/model-0000{}-of-00003.safetensors", rank + 1)
}

fn save(site: &Site, step: u64) {
    for rank in 0..NODES {
        let (node, random) = (site.node(rank as u32), format!("checkpoint-{step}/rng_state_{rank}.pth"));
        node.write(&file(rank, step), shard(rank, step, SMALL));
        node.write(&random, suited_to(&random, step));
    }
    site.node(0).write(&format!("checkpoint-{step}/trainer_state.json"), "{}");
}

fn has(site: &Site, dir: &str, step: u64) -> bool {
    (0..NODES).all(|rank| site.dir(dir).read(&file(rank, step)) == Some(shard(rank, step, SMALL)))
}

#[test]
fn each_node_patches_its_own_shard_and_followers_need_no_full_copy() {
    let site = Site::in_process();
    let nodes = site.start_nodes::<NODES>("--delta --stall-timeout 5m");
    save(&site, 1);
    site.await_step(1);
    let follower = site.start("follow URL worker").ready();
    site.proxy().take();
    for step in 2..=3 {
        let gate = Gate::new();
        site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("PUT", ".safetensors"));
        save(&site, step);
        eventually("the follower has it", || has(&site, "worker", step));
        let status = site.status();
        assert_eq!((&status["step"], &status["delta"]["step"]), (&(step - 1).into(), &step.into()));
        assert!(status["delta"]["delta_bytes"].as_u64().unwrap() < SMALL as u64 / 4);
        gate.cancel();
        site.await_step(step);
    }
    assert_eq!(site.proxy().count(|seen| seen.is("GET", ".safetensors")), 0);
    assert_eq!(follower.terminate().log().matches("installed \"checkpoint-3\"").count(), 1);
    site.run("verify URL");
    site.run("pull URL late");
    assert!(has(&site, "late", 3) && nodes.iter().all(|node| !node.log().contains("WARN")));
}

#[test]
fn a_job_that_dies_between_a_delta_and_its_full_copy_resumes_as_one_and_goes_on_with_deltas() {
    let site = Site::in_process();
    let nodes = site.start_nodes::<NODES>("--delta --stall-timeout 5m");
    for step in 1..=2 {
        save(&site, step);
        site.await_step(step);
    }
    let _follower = site.start("follow URL worker").ready();
    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", ".safetensors"));
    save(&site, 3);
    eventually("the follower has it", || has(&site, "worker", 3));
    drop(nodes);
    site.proxy().heal();
    (0..NODES).for_each(|rank| std::fs::remove_dir_all(site.node(rank as u32).0).unwrap());
    let nodes = site.start_nodes::<NODES>("--delta");
    assert!(
        (0..NODES)
            .all(|rank| has(&site, &format!("node{rank}"), 2) && !site.node(rank as u32).has("checkpoint-3"))
    );
    eventually("the follower goes back", || !site.dir("worker").has("checkpoint-3"));
    save(&site, 4);
    site.await_step(4);
    nodes[0].said("committed \"checkpoint-4\" as a delta");
    eventually("the follower has it", || has(&site, "worker", 4));
}
