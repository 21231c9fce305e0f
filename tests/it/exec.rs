//! `exec`: a trainer and its publisher in two processes that die and restart apart.

use nix::sys::signal::Signal;

use crate::harness::proxy::Fault;
use crate::harness::weights::{safetensors, torch};
use crate::harness::{Process, STATE, Site, eventually, name};

const IDLE: &str = "touch started; until [ -e go ]; do sleep 0.02; done";

/// It has no credentials and no endpoint.
fn exec(site: &Site, flags: &str, script: &str) -> Process {
    let mut command = site.command(&format!("exec trainer {flags} -- {script}"));
    for variable in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        command.env_remove(variable);
    }
    Process::start(command)
}

fn idling(site: &Site, flags: &str, before: &str, after: &str) -> Process {
    let trainer = exec(site, flags, &format!("{before}; {IDLE}; {after}"));
    eventually("the trainer starts", || site.dir("").has("started"));
    site.dir("").remove("started");
    trainer
}

#[test]
fn the_trainer_waits_for_a_publisher_and_its_restore_and_its_success_finishes_the_run() {
    let site = Site::in_process();
    site.push([3]);
    std::fs::remove_dir_all(site.dir("trainer").0).unwrap();
    let trainer = exec(&site, "", &format!("echo \"$CKPT_SYNC_RESUME_FROM\"; cat trainer/{STATE}"));
    trainer.await_log("waiting for the publisher");
    let mut publisher = site.start("publish trainer URL");
    let resumed = site.dir("trainer").path(&name(3));
    assert_eq!(trainer.exits(0).out(), format!("{}\n{}", resumed.display(), name(3)));
    assert!(site.has(".finished") && publisher.is_running());
    exec(&site, "", "exit 7").exits(7);
    publisher.terminate();
    assert!(!site.has(".finished"));
}

#[test]
fn a_signalled_trainer_has_its_last_save_committed_and_finishes_nothing() {
    for (flags, code) in [("", 143), ("--preempted-exit-code 75", 75)] {
        let site = Site::directory();
        let _publisher = site.start("publish trainer URL").ready();
        let trainer = idling(&site, flags, "trap 'echo last >trainer/w.pt; exit 0' TERM", "");
        trainer.signal(Signal::SIGTERM);
        trainer.exits(code);
        assert_eq!(site.pulled().text("w.pt"), "last\n");
        assert!(!site.has(".finished"));
        exec(&site, flags, "exit 3").exits(3);
        exec(&site, flags, "true").exits(0);
    }
}

#[test]
fn a_publisher_that_is_stopped_waits_for_a_trainer_that_is_stopping_and_for_no_other() {
    let site = Site::directory();
    let publisher = site.start("publish trainer URL").ready();
    let save =
        "trap 'touch told; until [ -e save ]; do sleep 0.02; done; echo last >trainer/w.pt; exit 0' TERM";
    let trainer = idling(&site, "", save, "");
    publisher.terminate();
    let publisher = site.start("publish trainer URL");
    trainer.await_log("the publisher is back").signal(Signal::SIGTERM);
    eventually("the trainer is told", || site.dir("").has("told"));
    publisher.signal(Signal::SIGTERM);
    publisher.await_log("waiting for the trainer");
    site.dir("").write("save", "");
    trainer.exits(143);
    publisher.exits(0);
    assert_eq!(site.pulled().text("w.pt"), "last\n");
}

#[test]
fn a_save_signal_is_followed_by_a_wait_for_the_save() {
    let site = Site::directory();
    let _publisher = site.start("publish trainer URL").ready();
    let traps = "trap 'sleep 0.3; echo asked >trainer/w.pt' USR1; trap 'exit 0' TERM";
    let trainer = idling(&site, "--save-signal USR1 --save-timeout 10m", traps, "");
    trainer.preempt().said("the command has saved");
    assert_eq!(site.pulled().text("w.pt"), "asked\n");
}

#[test]
fn a_trainer_killed_in_a_save_restarts_from_the_last_whole_checkpoint() {
    let site = Site::directory();
    let (dir, _publisher) = (site.push([1]), site.start("publish trainer URL").ready());
    let trainer = idling(&site, "", "true", "");
    dir.save(2);
    dir.write(&format!("{}.index", name(3)), "half");
    drop(trainer);
    assert_eq!(exec(&site, "", &format!("cat trainer/{STATE}")).exits(0).out(), name(2));
    assert_eq!((site.steps(), dir.aside()), (vec![2, 1], vec![format!("{}.index", name(3))]));
}

#[test]
fn a_snapshot_that_a_death_may_have_torn_is_not_committed_even_if_no_publisher_saw_the_death() {
    for is_unseen in [false, true] {
        let (site, start) = (Site::directory(), "publish trainer URL --settle 2s");
        let mut publisher = site.start(start).ready();
        let trainer = idling(&site, "", "echo 1 >trainer/a.pt; echo 1 >trainer/b.pt", "");
        site.run("flush trainer");
        if is_unseen {
            publisher.signal(Signal::SIGKILL);
            publisher.code();
        }
        drop(trainer);
        if !is_unseen {
            publisher.await_log("is gone");
        }
        site.dir("trainer").write("a.pt", "2\n");
        let _next = is_unseen.then(|| site.start(start).ready());
        site.fails("flush trainer", 14).said("has not written a file like \"b.pt\"");
        assert_eq!(exec(&site, "", "cat trainer/a.pt trainer/b.pt").exits(0).out(), "1\n1\n");
        assert_eq!(site.confirmed("id").len(), 1);
    }
}

#[test]
fn a_publisher_that_restarts_disturbs_no_trainer_and_takes_its_last_save() {
    let site = Site::directory();
    let (dir, publisher) = (site.push([1]), site.start("publish trainer URL").ready());
    let trainer = idling(&site, "", "true", "");
    dir.write(&format!("{}.index", name(2)), "half");
    drop(publisher);
    let publisher = site.start("publish trainer URL");
    trainer.await_log("the publisher is back");
    assert_eq!(dir.text(&format!("{}.index", name(2))), "half");

    drop(publisher);
    dir.save(2);
    site.dir("").write("go", "");
    trainer.await_log("the command exited");
    let _publisher = site.start("publish trainer URL");
    trainer.exits(0);
    assert!(site.has(".finished") && site.steps() == [2, 1] && dir.aside().is_empty());
}

#[test]
fn a_trainer_that_succeeds_fails_all_the_same_if_its_last_upload_does() {
    let site = Site::in_process();
    let publisher = site.start("publish trainer URL").ready();
    let trainer = idling(&site, "--timeout 3s --preempted-exit-code 75", "true", "echo 1 >trainer/w.pt");
    site.proxy().spoil(Fault::Cut, |_| true);
    site.dir("").write("go", "");
    trainer.exits(14).said("the last upload failed");
    site.proxy().heal();
    eventually("the save is committed", || !site.listed("id").is_empty());
    assert!(!site.has(".finished"));

    site.dir("").remove("go");
    let trainer = idling(&site, "--shutdown-timeout 1s", "true", "");
    drop(publisher);
    site.dir("").write("go", "");
    trainer.exits(14).said("no publisher is running");
}

#[test]
fn a_trainer_that_ended_well_while_no_publisher_was_there_keeps_its_last_save() {
    let site = Site::directory();
    let publisher = site.start("publish trainer URL").ready();
    let trainer = idling(&site, "--shutdown-timeout 1s", "echo 1 >trainer/w.pt", "echo 2 >trainer/w.pt");
    site.run("flush trainer");
    drop(publisher);
    site.dir("").write("go", "");
    trainer.exits(14);
    let _publisher = site.start("publish trainer URL --settle 3s");
    assert_eq!(exec(&site, "", "cat trainer/w.pt").exits(0).out(), "2\n");
    assert_eq!(site.pulled().text("w.pt"), "2\n");
}

#[test]
fn no_restore_and_no_trainer_starts_while_a_killed_supervisors_trainer_is_still_saving() {
    for start in ["exec trainer", "publish trainer URL"] {
        let site = Site::directory();
        let _publisher = start.starts_with("exec").then(|| site.start("publish trainer URL").ready());
        let torn =
            "trap 'sleep 2; echo 2 >trainer/a.pt; exit' TERM; echo 1 >trainer/a.pt; echo 1 >trainer/b.pt";
        let first = site.start(&format!("{start} -- {torn}; {IDLE}"));
        eventually("the trainer starts", || site.dir("").has("started"));
        site.run("flush trainer");
        drop(first);
        assert_eq!(site.run(&format!("{start} -- sleep 3; cat trainer/a.pt trainer/b.pt")).out(), "1\n1\n");
        assert_eq!(site.listed("id").len(), 1);
    }
}

#[test]
fn a_trainer_keeps_its_directory_through_a_publishers_restart() {
    let site = Site::directory();
    let publisher = site.start("publish trainer URL").ready();
    let first = idling(&site, "", "true", "");
    drop(publisher);
    first.await_log("the publisher is gone").signal(Signal::SIGSTOP);
    let _publisher = site.start("publish trainer URL").ready();
    let second = exec(&site, "", "true");
    second.await_log("waiting for the publisher");
    site.run("flush trainer");
    first.signal(Signal::SIGCONT);
    second.exits(11);
    site.dir("").write("go", "");
    first.exits(0);
}

#[test]
fn the_publisher_learns_the_launchers_ranks_and_keeps_them_through_a_restart() {
    let (site, start) = (Site::directory(), "publish trainer URL --save-signal USR1");
    let publisher = site.start(start).ready();
    let mut command = site.command(&format!("exec trainer -- {IDLE}"));
    command.env("WORLD_SIZE", "2");
    let trainer = Process::start(command);
    eventually("the trainer starts", || site.dir("").has("started"));
    trainer.said("`save_signal` has no effect");
    let dir = site.dir("trainer");
    dir.write("checkpoint-1/model.safetensors", safetensors(1));
    dir.write("checkpoint-1/rng_state_0.pth", torch(1));
    dir.write("checkpoint-1/trainer_state.json", "{}");
    site.fails("flush trainer", 14).said("1 of 2 ranks");
    drop(publisher);
    let _publisher = site.start(start).ready();
    site.fails("flush trainer", 14).said("1 of 2 ranks");
}

#[test]
fn after_sigterm_an_outage_is_named_and_sat_out() {
    let site = Site::in_process();
    let publisher = site.start("publish trainer URL").ready();
    let trainer = idling(&site, "", "trap 'echo last >trainer/w.pt; exit 0' TERM", "");
    site.proxy().spoil(Fault::Answer(503, "ServiceUnavailable"), |_| true);
    trainer.signal(Signal::SIGTERM);
    trainer.await_log("still waiting for the last upload");
    publisher.await_log("work is not reaching the bucket").said("ServiceUnavailable");
    site.proxy().heal();
    trainer.exits(143);
    assert_eq!(site.text("w.pt"), "last\n");
}

#[test]
fn a_lost_lease_stops_the_trainer() {
    let site = Site::directory();
    let publisher = site.start("publish trainer URL --lease-ttl 1s").ready();
    let trainer = idling(&site, "", "true", "");
    publisher.signal(Signal::SIGSTOP);
    let _next = site.start("publish elsewhere URL").ready();
    publisher.signal(Signal::SIGCONT);
    trainer.exits(11).said("stopping the command");
    publisher.exits(11);
}

#[test]
fn a_directory_takes_one_trainer() {
    let site = Site::directory();
    let publisher = site.start("publish trainer URL").ready();
    let first = idling(&site, "", "true", "");
    exec(&site, "", "touch second").exits(11).said("around the launcher");
    site.dir("").write("go", "");
    first.exits(0);
    site.fails("exec other --state-dir trainer/.ckpt-sync -- touch second", 2).said("not the publisher's");
    publisher.terminate();
    let _supervisor = site.start("publish trainer URL -- sleep 600").ready();
    exec(&site, "", "touch second").exits(2).said("a command of its own");
    assert!(!site.dir("").has("second"));
}

#[test]
fn a_copy_of_the_binary_runs_and_can_be_replaced_while_it_does() {
    let site = Site::directory();
    site.run("copy-self tools/bin");
    let mut waiting = site.program("tools/bin/ckpt-sync");
    waiting.args(["exec", "trainer", "--", "true"]);
    let waiting = Process::start(waiting);
    waiting.await_log("waiting for the publisher");
    site.run("copy-self tools/bin");
    assert_eq!(site.dir("tools/bin").names(), ["ckpt-sync"]);
    let _publisher = site.start("publish trainer URL");
    waiting.exits(0);
}
