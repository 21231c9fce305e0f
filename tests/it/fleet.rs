//! Named followers, as `status` shows them and `wait --for loaded` counts them, and a whole rollout.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::engine::{Engine, Product};
use crate::harness::model::{self, step_in};
use crate::harness::proxy::Fault;
use crate::harness::{Process, Site, eventually};

/// The names of the followers in that state.
fn in_state(status: &Value, state: &str) -> Vec<String> {
    let followers = status["fleet"]["followers"].as_array().unwrap().iter();
    followers.filter(|one| one["state"] == state).map(|one| one["name"].as_str().unwrap().into()).collect()
}

/// Each loaded step, and how many have it.
fn loaded(status: &Value) -> Vec<(u64, u64)> {
    let count = |one: &Value| (one["commit"]["step"].as_u64().unwrap(), one["followers"].as_u64().unwrap());
    status["fleet"]["loaded"].as_array().unwrap().iter().map(count).collect()
}

fn age_report(site: &Site, name: &str, minutes: u64) {
    let report =
        std::fs::File::open(site.dir("store").path(&format!(".ckpt-sync/followers/report-{name}.json")));
    report.unwrap().set_modified(SystemTime::now() - Duration::from_secs(60 * minutes)).unwrap();
}

#[test]
fn status_says_who_is_behind_failing_or_silent_and_a_wait_counts_none_of_them() {
    let site = Site::directory();
    site.push_models([1]);
    let engines = [(); 4].map(|()| Engine::start(Product::Sglang));
    let start = |name: &str, engine: &Engine| {
        site.start(&format!("follow URL {name} --name {name} {}", engine.flag()))
    };
    let [good, slow, bad, dead] =
        [0, 1, 2, 3].map(|index| start(["good", "slow", "bad", "dead"][index], &engines[index]));
    site.run("wait URL --for loaded --count 4");
    drop(dead);
    age_report(&site, "dead", 4);
    (engines[1].inside().hangs, engines[2].inside().refuses) = (true, vec![2]);
    let early = site.start("wait URL --for loaded:checkpoint-2 --count 1 --json");
    site.push_models([2]);
    assert_eq!(early.exits(0).json()["followers"], json!(["good"]));
    eventually("each is in its state", || {
        ["current", "behind", "failing", "silent"].map(|state| in_state(&site.status(), state))
            == [["good"], ["slow"], ["bad"], ["dead"]]
    });
    assert_eq!(loaded(&site.status()), [(2, 1), (1, 2)]);
    let text = site.run("status URL").out();
    assert!(
        text.contains("bad has installed checkpoint-2 and loaded checkpoint-1")
            && text.contains("CUDA out of memory"),
        "{text}"
    );
    site.fails("wait URL --for loaded --timeout 1s", 14)
        .said("1 of 4 followers")
        .said("dead has been silent for 4m");

    (engines[1].inside().hangs, engines[2].inside().refuses) = (false, Vec::new());
    site.run("wait URL --for loaded --count 3");
    site.fails("wait URL --for loaded --timeout 1s", 14).said("3 of 4 followers");
    age_report(&site, "dead", 16);
    site.run("wait URL --for loaded").said("not counting dead");
    drop([good, slow, bad].map(Process::terminate));
    assert_eq!(site.status()["fleet"]["followers"].as_array().unwrap().len(), 1);
    site.fails("wait URL --for loaded --timeout 1s", 14).said("0 of 1 followers");
    age_report(&site, "dead", 25 * 60);
    let _next = site.start("follow URL next --name next");
    eventually("its report is deleted", || !site.has(".ckpt-sync/followers/report-dead.json"));
}

#[test]
fn a_named_follower_that_may_not_write_still_follows_and_says_so_once() {
    let site = Site::in_process();
    site.push_models([1]);
    site.proxy()
        .spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.is_write() && seen.key.contains("followers/"));
    let follower = site.start("follow URL worker --name worker --link current --listen 127.0.0.1:0").ready();
    follower.await_log("following without reports");
    site.push_models([2]);
    site.await_model("worker", 2);
    assert_eq!(follower.metric("alarm", ""), Some(0.0));
    assert_eq!(follower.terminate().log().matches("WARN").count(), 1);
    site.proxy().take();
    site.run("follow URL unnamed -- true");
    assert_eq!(site.proxy().count(|seen| seen.is_write()), 0);
}

#[test]
fn weights_that_a_reset_has_abandoned_do_not_count_as_loaded() {
    let (site, engine) = (Site::directory(), Engine::start(Product::Sglang));
    site.push_models([5]);
    let _follower = site.start(&format!("follow URL worker --name worker {}", engine.flag()));
    site.run("wait URL --for loaded:checkpoint-1");
    site.fails("wait URL --for loaded --tag prod --timeout 0s", 14).said("has no tag \"prod\"");
    site.run("reset URL");
    site.fails("wait URL --for loaded:checkpoint-1 --timeout 1s", 14).said("nothing is committed");
    engine.inside().refuses = vec![6];
    model::save(&site.dir("anew"), 6);
    site.run("push anew URL");
    site.fails("wait URL --for loaded:checkpoint-1 --timeout 1s", 14);
    engine.inside().refuses.clear();
    site.run("wait URL --for loaded:checkpoint-1");
}

#[test]
fn two_followers_with_one_name_are_found_out() {
    let site = Site::directory();
    site.push_models([1]);
    let followers = ["a", "b"].map(|dir| site.start(&format!("follow URL {dir} --name twin")).ready());
    site.fails("follow URL c --name ../twin", 2).said("letters, digits");
    let mut step = 1;
    eventually("one notices", || {
        step += 1;
        site.push_models([step]);
        followers.iter().any(|follower| follower.log().contains("another follower also reports as \"twin\""))
    });
    assert_eq!(site.keys(".ckpt-sync/followers/").len(), 1);
}

#[test]
#[ignore = "needs MinIO"]
fn sixteen_followers_go_through_a_rollout_and_its_undoing_while_some_are_killed_and_one_engine_refuses() {
    const REFUSING: usize = 9;
    let site = Site::minio();
    let publisher = site.start("publish trainer URL --delta --keep 1 --grace 1s").ready();
    let train = |steps: std::ops::RangeInclusive<u64>| {
        for step in steps {
            model::save(&site.dir("trainer"), step);
            publisher.await_log(&format!("committed \"checkpoint-{step}\""));
        }
    };
    let engines: [_; 16] =
        std::array::from_fn(|index| Engine::start([Product::Vllm, Product::Sglang][index % 2]));
    let start = |index: usize| {
        let (tag, reload) = (if index < 2 { "canary" } else { "prod" }, engines[index].flag());
        let flags = format!("--name gpu{index} --tag {tag} {reload} --poll 500ms --keep 1 --grace 0s");
        Some(site.start(&format!("follow URL gpu{index} {flags}")))
    };
    let mut followers: [_; 16] = std::array::from_fn(start);
    let mut random = fastrand::Rng::with_seed(19);
    // The first dies while its engine loads, and the others wherever they happen to be.
    let mut kill_during = |command: &str, first: usize, others: usize| {
        engines[first].inside().hangs = true;
        let loads = ["/collective_rpc", "/update_weights_from_disk"][first % 2];
        engines[first].inside().requests.clear();
        site.run(command);
        for index in random.choose_multiple((2..16).filter(|index| *index != first), others) {
            std::thread::sleep(Duration::from_millis(random.u64(..250)));
            followers[index] = None;
            followers[index] = start(index);
        }
        engines[first].await_requests(loads, 1);
        followers[first] = None;
        engines[first].inside().hangs = false;
        followers[first] = start(first);
    };
    let served = || engines.each_ref().map(|engine| engine.inside().step.unwrap());

    train(1..=1);
    site.run("tag URL prod checkpoint-1");
    site.run("tag URL canary prod");
    site.run("wait URL --for loaded --count 16");
    train(2..=3);
    engines[REFUSING].inside().refuses = vec![3];

    kill_during("tag URL canary checkpoint-3", 0, 1);
    site.run("wait URL --for loaded --tag canary");
    assert_eq!(served(), std::array::from_fn(|index| if index < 2 { 3 } else { 1 }));
    train(4..=5);

    kill_during("tag URL prod canary --if checkpoint-1", 4, 4);
    site.run("wait URL --for loaded:checkpoint-3 --count 15");
    eventually("status names the one that refused", || {
        in_state(&site.status(), "failing") == [format!("gpu{REFUSING}")]
    });
    assert!(site.run("status URL").out().contains("gpu9 has installed checkpoint-3 and loaded"));
    site.fails("wait URL --for loaded --timeout 2s", 14).said("15 of 16").said("gpu9");
    assert_eq!(served(), std::array::from_fn(|index| if index == REFUSING { 1 } else { 3 }));
    train(6..=7);

    site.run("tag URL canary --back");
    kill_during("tag URL prod --back", 7, 4);
    site.run("wait URL --for loaded --count 16");
    let status = site.status();
    assert_eq!((loaded(&status), in_state(&status, "current").len(), served()), (vec![(1, 16)], 16, [1; 16]));
    for (index, engine) in engines.iter().enumerate() {
        let dir = site.dir(&format!("gpu{index}"));
        assert_eq!(
            (step_in(&dir.path("current")), engine.inside().is_paused, dir.aside()),
            (Some(1), false, vec![])
        );
        eventually("the other version is gone", || !dir.has("checkpoint-3"));
    }
    publisher.said("as a delta");
}
