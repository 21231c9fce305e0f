//! Followers that must stay up: on a slow link, on a small disk, with the store down, and beside a server of another user.

use crate::harness::engine::{Engine, Product};
use crate::harness::model::{self, SHARDS, step_in};
use crate::harness::proxy::{Fault, Gate};
use crate::harness::small_disk::SmallDisk;
use crate::harness::{MIB, Process, Site, eventually, name};

/// A trainer that keeps one checkpoint, and a follower whose first download it has outrun: one shard came, and the other was pruned.
struct Outrun {
    site: Site,
    _publisher: Process,
    follower: Process,
    /// While it is closed, the follower's later downloads of weights stand still.
    later: Gate,
}

impl Outrun {
    fn begin(publisher_flags: &str, holds: Fault) -> Self {
        let (site, first, later) = (Site::in_process(), Gate::new(), Gate::new());
        let _publisher =
            site.start(&format!("publish trainer URL --keep 1 --grace 0s {publisher_flags}")).ready();
        model::save(&site.dir("trainer"), 1);
        site.await_step(1);
        let gates = (first.clone(), later.clone());
        site.proxy().rule(move |seen| match () {
            () if seen.is_write() && seen.key.contains("followers/") => holds.clone(),
            () if seen.is("GET", &format!("checkpoint-1/{}", SHARDS[1])) => Fault::Hold(gates.0.clone()),
            () if seen.is("GET", ".safetensors") && !seen.key.contains("checkpoint-1/") => {
                Fault::Hold(gates.1.clone())
            }
            () => Fault::None,
        });
        let follower = site.start("follow URL worker --link current --stall-timeout 5m");
        let is_first_shard =
            |file| std::fs::read(file).is_ok_and(|bytes| bytes == model::shard(0, 1, model::SMALL));
        eventually("one shard is staged", || site.dir("worker").all_files().into_iter().any(is_first_shard));
        let outrun = Self { site, _publisher, follower, later };
        outrun.save(2);
        outrun.await_deleted(1);
        first.cancel();
        outrun.site.proxy().await_request(|seen| seen.is("GET", &format!("checkpoint-2/{}", SHARDS[1])));
        outrun
    }

    fn save(&self, step: u64) {
        model::save(&self.site.dir("trainer"), step);
        self.site.await_step(step);
    }

    #[track_caller]
    fn await_deleted(&self, step: u64) {
        eventually(&format!("step {step} is deleted"), || {
            self.site.keys(&format!("checkpoint-{step}/")).is_empty()
        });
    }
}

#[test]
fn a_follower_that_the_trainer_outruns_holds_a_commit_until_it_has_it() {
    let run = Outrun::begin("", Fault::None);
    eventually("it holds the commit", || !run.site.keys(".ckpt-sync/followers/hold-").is_empty());
    run.save(3);
    run.save(4);
    run.await_deleted(3);
    run.later.cancel();
    run.follower.await_log("installed \"checkpoint-2\"");
    run.site.await_model("worker", 4);
    run.await_deleted(2);
    eventually("no hold is left", || run.site.keys(".ckpt-sync/followers/").is_empty());
}

#[test]
fn one_that_may_not_hold_patches_what_it_has_and_downloads_only_the_rest() {
    let run = Outrun::begin("--delta", Fault::Answer(403, "AccessDenied"));
    run.later.cancel();
    run.site.await_model("worker", 2);
    assert_eq!(run.site.proxy().count(|seen| seen.is("GET", SHARDS[0])), 1);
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
    site.fails("pull URL other --read-access no-such-group", 2).said("a group that this machine knows");
}

#[test]
fn a_restart_with_other_flags_keeps_the_folder_that_the_link_leads_to() {
    let site = Site::directory();
    let worker = site.dir("worker");
    site.push([1]);
    site.run("follow URL worker -- true");
    let follower = site.start("follow URL worker --link current --grace 0s").ready();
    eventually("the loose files are gone", || !worker.has(&format!("{}.index", name(1))));
    follower.terminate();
    site.run("follow URL worker --link current --grace 0s --exclude *.meta -- true");
    assert!(worker.has(&format!("current/{}.index", name(1))));

    let site = Site::directory();
    site.push_models([1]);
    for flags in ["", "--exclude config.json", ""] {
        site.run(&format!("follow URL worker --link current --grace 0s {flags} -- true"));
        assert_eq!(
            std::fs::read_link(site.dir("worker").path("current")).unwrap().to_str(),
            Some("checkpoint-1")
        );
    }
    site.await_model("worker", 1);
}
