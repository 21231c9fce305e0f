//! Followers that must stay up: on a slow link, on a small disk, with the store down, and beside a server of another user.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::harness::engine::{Engine, Product};
use crate::harness::model::{self, SHARDS, step_in};
use crate::harness::proxy::{Fault, Gate};
use crate::harness::small_disk::SmallDisk;
use crate::harness::{MIB, Process, Site, eventually};

/// Lets the follower's downloads of weights through one at a time, and has the trainer save and prune before each. Returns once the follower is ready.
fn outrun(site: &Site, publisher: &Process, follower_flags: &str, may_write: bool) -> Process {
    let (held, asked) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicUsize::new(0)));
    let (gates, count) = (held.clone(), asked.clone());
    site.proxy().rule(move |seen| match () {
        () if seen.is_write() && seen.key.contains("followers/") && !may_write => {
            Fault::Answer(403, "AccessDenied")
        }
        () if seen.is("GET", ".safetensors") => {
            count.fetch_add(1, SeqCst);
            Fault::Hold(gates.lock().push_mut(Gate::new()).clone())
        }
        () => Fault::None,
    });
    let follower =
        site.start(&format!("follow URL worker --link current --stall-timeout 5m {follower_flags}"));
    for step in 2..10 {
        eventually("it downloads or is ready", || {
            !held.lock().is_empty() || follower.log().contains("INFO ready")
        });
        if follower.log().contains("INFO ready") {
            site.proxy().heal();
            held.lock().iter().for_each(Gate::cancel);
            site.await_model("worker", step - 1);
            return follower;
        }
        // One shard of the first try gets through in time.
        if step == 2 {
            eventually("both shards are asked for", || asked.load(SeqCst) == 2);
            held.lock().remove(0).cancel();
            eventually("one is staged", || {
                site.dir("worker").all_files().iter().any(|file| {
                    std::fs::read(file)
                        .is_ok_and(|bytes| (0..2).any(|index| bytes == model::shard(index, 1, model::SMALL)))
                })
            });
        }
        model::save(&site.dir("trainer"), step);
        eventually("the one before is dropped", || site.steps() == [step] && site.status()["step"] == step);
        publisher.await_log(&format!("committed \"checkpoint-{step}\""));
        let is_held = || !site.keys(".ckpt-sync/followers/hold-").is_empty();
        eventually("it is deleted, unless it is held", || {
            is_held() || !site.has(&format!("checkpoint-{}/{}", step - 1, SHARDS[0]))
        });
        held.lock().drain(..).for_each(|gate| gate.cancel());
    }
    follower.await_log("the trainer has stopped outrunning it");
    follower
}

#[test]
fn a_follower_that_the_trainer_outruns_holds_a_commit_until_it_has_it() {
    let site = Site::in_process();
    site.push_models([1]);
    let publisher = site.start("publish trainer URL --keep 1 --grace 0s").ready();
    let _follower = outrun(&site, &publisher, "", true);
    eventually("no hold is left, and nothing that it held", || {
        site.keys(".ckpt-sync/followers/").is_empty() && site.keys("checkpoint-").len() == 4
    });
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn a_disk_with_room_for_two_checkpoints_is_enough_even_while_the_engine_refuses() {
    let site = Site::in_process();
    let disk = SmallDisk::of(&site);
    let push = |step, size| {
        model::save_as(&site.dir("trainer"), &format!("checkpoint-{step}"), step, size);
        site.run("push trainer URL");
    };
    let await_step =
        |step| eventually(&format!("it has {step}"), || step_in(&disk.dir.path("current")) == Some(step));
    push(1, 4 * MIB);
    let follower = disk.start(&site, "follow URL small --link current --grace 0s").ready();
    for step in 2..=3 {
        push(step, 4 * MIB);
        await_step(step);
    }
    assert!(!follower.terminate().log().contains("ERROR"));

    site.dir("").write("hook", "test $CKPT_SYNC_INSTALLED_STEP = 3 -o $CKPT_SYNC_INSTALLED_STEP -ge 6");
    site.dir("").set_mode("hook", 0o755);
    let follower = disk.start(&site, "follow URL small --link current --hook-command ./hook");
    follower.await_log("has succeeded");
    for step in 4..=6 {
        push(step, 4 * MIB);
        follower.await_log(&format!("the hook for \"checkpoint-{step}\""));
        assert!(step == 6 || step_in(&disk.dir.path("checkpoint-3")) == Some(3));
    }
    push(7, 7 * MIB);
    follower.await_log("give the disk room for two checkpoints");
    await_step(6);
    push(8, 4 * MIB);
    await_step(8);
}

#[test]
fn nothing_piles_up_when_the_trainer_keeps_going_back() {
    let site = Site::directory();
    site.push_models([1]);
    let _follower = site.start("follow URL worker --link current --grace 0s").ready();
    for version in 2..6 {
        let trainer = format!("trainer{version}");
        site.run(&format!("pull URL {trainer}"));
        model::save_as(&site.dir(&trainer), "checkpoint-2", version, model::SMALL);
        site.run(&format!("push {trainer} URL"));
        site.await_model("worker", version);
        site.run("rollback URL checkpoint-1");
        site.await_model("worker", 1);
    }
    let size = |file: &std::path::PathBuf| file.metadata().map_or(0, |file| file.len() as usize);
    let shards = || site.dir("worker").all_files().iter().filter(|file| size(file) >= model::SMALL).count();
    eventually("one checkpoint is left", || shards() == 2);
}

#[test]
fn a_follower_that_restarts_while_the_store_is_down_serves_what_it_has() {
    let (site, engine) = (Site::in_process(), Engine::start(Product::Sglang));
    site.push_models([1]);
    site.run("tag URL prod last");
    let line = format!("follow URL worker --listen 127.0.0.1:0 {}", engine.flag());
    site.start(&line).await_log("has succeeded");
    for fault in [Fault::Silence, Fault::Cut] {
        engine.inside().step = None;
        site.proxy().spoil(fault, |_| true);
        let follower = site.start(&line).ready();
        follower.await_log("has succeeded").said("which was installed before");
        assert_eq!((engine.inside().step, follower.probe("/loadedz")), (Some(1), 200));
    }
    site.run(&format!("{line} -- test -f worker/current/config.json"));
    // It cannot know that a tag is on that checkpoint, nor serve one that has been changed.
    let refuses = |line: &str| {
        let follower = site.start(&format!("{line} --alarm-after 1s"));
        follower.await_log("ERROR");
        assert_eq!(follower.probe("/readyz"), 503);
        follower
    };
    refuses(&format!("{line} --tag prod"));
    site.dir("worker").write(&format!("checkpoint-1/{}", SHARDS[0]), "cut");
    let follower = refuses(&line);
    site.proxy().heal();
    follower.await_log("has succeeded");
    site.await_model("worker", 1);
}

#[test]
#[ignore = "needs root"]
fn a_server_under_another_user_can_be_given_read_access() {
    const NOBODY: u32 = 65534;
    let site = Site::directory();
    site.dir("").set_mode("", 0o755);
    let push = |step| {
        model::save(&site.dir("trainer"), step);
        site.dir("trainer").set_mode(&format!("checkpoint-{step}/{}", SHARDS[0]), 0o600);
        site.dir("trainer").set_mode(&format!("checkpoint-{step}"), 0o700);
        site.run("push trainer URL");
    };
    let can = |group: u32, script: &str| {
        let mut command = site.program("setpriv");
        command.args([format!("--reuid={NOBODY}"), format!("--regid={group}")]).args([
            "--clear-groups",
            "sh",
            "-c",
            script,
        ]);
        Process::start(command).code() == 0
    };
    let reads = |group, dir: &str| can(group, &format!("cat {dir}/current/* >/dev/null"));
    push(1);
    site.run("follow URL worker --link current -- true");
    assert!(!reads(NOBODY, "worker"));
    let _follower = site.start(&format!("follow URL worker --link current --read-access {NOBODY}")).ready();
    assert!(reads(NOBODY, "worker"));
    push(2);
    site.await_model("worker", 2);
    assert!(reads(NOBODY, "worker") && !reads(NOBODY - 1, "worker"));
    assert!(!can(NOBODY, "touch worker/current/new || echo >>worker/current/config.json"));
    site.run("pull URL open --link current --read-access everyone");
    assert!(reads(NOBODY - 1, "open"));
    site.fails("pull URL other --read-access no-such-group", 2).said("no-such-group");
}
