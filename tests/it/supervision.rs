//! The command's exits, signals and descendants.

use nix::sys::signal::Signal;

use crate::harness::{BINARY, Process, Site, eventually, name};

pub const IDLE: &str = "touch started; while :; do sleep 0.05; done";

pub fn await_start(site: &Site) {
    eventually("it starts", || site.dir("").has("started"));
}

/// With this option of `env`, since which signals are ignored is otherwise inherited from whoever runs the tests.
fn publish_under(site: &Site, signal_option: &str, script: &str) -> Process {
    let mut command = site.program("env");
    command.args([signal_option, BINARY, "publish", "trainer", &site.url, "--", "sh", "-c", script]);
    Process::start(command)
}

/// The id that a process of the test has written to this file.
fn id_in(site: &Site, file: &str) -> String {
    eventually("the id is written", || site.dir("").text(file).ends_with('\n'));
    site.dir("").text(file).trim().into()
}

fn is_alive(id: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn a_chosen_exit_code_commits_and_runs_the_command_again() {
    let site = Site::directory();
    let script = "echo \"[$CKPT_SYNC_RESUME_FROM] $(cat store/w.pt)\"; echo x >>trainer/w.pt; test $(wc -l <trainer/w.pt) = 3 || exit 3";
    let out = site.run(&format!("publish trainer URL --rerun-on 3,75 --require-empty -- {script}")).out();
    assert_eq!(out, format!("[] \n[{0}] x\n[{0}] x\nx\n", site.dir("trainer").0.display()));
    assert!(site.listed("id").len() == 3 && site.has(".finished"));

    let publisher = site.start(&format!(
        "publish trainer URL --rerun-on 3 --finish-on-any-exit -- trap 'exit 3' TERM; {IDLE}"
    ));
    await_start(&site);
    publisher.signal(Signal::SIGTERM);
    assert!(!publisher.exits(3).log().contains("again") && !site.has(".finished"));
}

#[test]
fn finished_may_go_up_on_any_exit_after_the_last_whole_checkpoint() {
    let site = Site::directory();
    site.push([1]);
    site.fails(
        &format!("publish trainer URL --finish-on-any-exit -- touch trainer/{}.index; exit 1", name(2)),
        1,
    );
    assert!(site.has(".finished") && site.steps() == [1]);
}

#[test]
fn markers_have_other_names_on_both_sides_and_in_the_bucket() {
    let site = Site::directory();
    let names = "--ready-name go --finished-name done";
    let (trainer, publisher) = (
        site.dir("trainer"),
        site.start(&format!("publish trainer URL {names} --ready-when trainer")).ready(),
    );
    ["w.pt", "go", "done"].iter().for_each(|path| trainer.write(path, "text"));
    site.run(&format!("follow URL worker {names} --exit-on-finished"));
    publisher.terminate();
    assert_eq!(site.plain_keys(), [".finished", ".ready", "done", "go", "w.pt"]);
    assert!(site.dir("worker").names() == ["done", "go", "w.pt"] && !site.dir("worker").has(".finished"));
    assert_eq!(site.pulled().names(), ["w.pt"]);
    site.run(&format!("wait worker --for finished {names} --timeout 0s"));
    site.fails(
        &format!("publish trainer URL {names} -- test -e trainer/done || test -e store/done || exit 7"),
        7,
    );
    site.run("reset URL");
    assert!(!site.has("go"));
}

#[test]
fn a_snapshots_finished_waits_for_the_exit_of_a_command_that_writes_on() {
    let site = Site::directory();
    let script = "echo one >trainer/w.pt; touch trainer/.finished; $BINARY flush trainer; test -e store/.finished && exit 9; echo two >trainer/w.pt; exit 5";
    site.fails(&format!("publish trainer URL -- {script}"), 5);
    assert!(site.text("w.pt") == "two\n" && site.has(".finished"));
}

#[test]
fn every_users_signal_reaches_the_command_once() {
    let site = Site::directory();
    let signals = [
        Signal::SIGHUP,
        Signal::SIGUSR1,
        Signal::SIGUSR2,
        Signal::SIGALRM,
        Signal::SIGXCPU,
        Signal::SIGWINCH,
    ];
    let traps = signals.map(|signal| format!("trap 'echo {signal}' {}; ", signal as i32)).concat();
    let publisher = publish_under(&site, "--default-signal", &format!("{traps}{IDLE}"));
    let mut expected = String::new();
    await_start(&site);
    for signal in signals {
        publisher.signal(signal);
        expected += &format!("{signal}\n");
        eventually("it arrives", || publisher.out() == expected);
    }
}

#[test]
fn a_job_started_as_by_nohup_outlives_a_hangup() {
    let site = Site::directory();
    let publisher =
        publish_under(&site, "--ignore-signal=HUP", &format!("kill -HUP $$; trap 'exit 0' USR1; {IDLE}"));
    await_start(&site);
    publisher.signal(Signal::SIGHUP);
    publisher.signal(Signal::SIGUSR1);
    publisher.exits(138);
}

#[test]
fn sigterm_becomes_the_save_signal_and_the_command_is_stopped_after_its_save() {
    let site = Site::directory();
    site.dir("trainer").write("w.pt", "old");
    site.run("push trainer URL");
    let save = "trap 'sleep 1; echo a >trainer/w.pt; sleep 0.1; echo b >trainer/o.pt' USR2";
    let publisher =
        site.start(&format!("publish trainer URL --save-signal usr2 --settle 1s -- {save}; {IDLE}"));
    await_start(&site);
    publisher.signal(Signal::SIGTERM);
    publisher.await_log("waiting for the command to save").signal(Signal::SIGTERM);
    publisher.exits(143).said("has saved");
    assert!(
        site.pulled().names() == ["o.pt", "w.pt"] && site.text("w.pt") == "a\n" && !site.has(".finished")
    );

    site.dir("").remove("started");
    let deaf = site.start(&format!(
        "publish trainer URL --save-signal USR2 --save-timeout 200ms -- trap '' USR2; {IDLE}"
    ));
    await_start(&site);
    deaf.signal(Signal::SIGTERM);
    deaf.exits(143).said("no save came");
}

#[test]
fn no_descendant_outlives_a_killed_publisher_even_if_it_ignores_sigterm() {
    let site = Site::directory();
    let script = "(setsid sh -c 'trap \"\" TERM; echo $$ >deaf; exec sleep 100' &); sh -c 'echo $$ >inner; exec sleep 100'; true";
    let publisher = site.start(&format!("publish trainer URL -- {script}"));
    let ids = ["deaf", "inner"].map(|file| id_in(&site, file));
    assert!(ids.iter().all(|id| is_alive(id)));
    drop(publisher);
    eventually("both are gone", || !ids.iter().any(|id| is_alive(id)));
}

#[test]
fn a_trainer_under_a_shell_that_dies_of_sigterm_still_saves() {
    let site = Site::directory();
    site.dir("next").save(1);
    let inner = format!(
        "trap \"sleep 0.5; cp -p next/*ckpt* trainer; cp next/.coach_checkpoint trainer; exit\" TERM; {IDLE}"
    );
    let publisher = site.start(&format!("publish trainer URL -- sh -c '{inner}'; true"));
    await_start(&site);
    publisher.signal(Signal::SIGTERM);
    publisher.exits(143);
    assert_eq!(site.steps(), [1]);
}

#[test]
fn a_helper_neither_holds_up_a_command_that_stops_by_itself_nor_outlives_one_that_runs_again() {
    let site = Site::directory();
    let again =
        "if test -e helper; then test ! -e /proc/$(cat helper); else sleep 100 & echo $! >helper; exit 3; fi";
    site.run(&format!("publish trainer URL --rerun-on 3 -- {again}"));
    let helper = "(trap '' TERM; for _ in $(seq 2000); do test -e go && rm go && exit; sleep 0.1; done) &";
    let publisher = site.start(&format!(
        "publish trainer URL --save-timeout 1h -- {helper} trap 'echo last >trainer/w.pt; exit' TERM; {IDLE}"
    ));
    await_start(&site);
    publisher.preempt();
    assert_eq!(site.text("w.pt"), "last\n");
    site.dir("").write("go", "");
    eventually("the helper ends", || !site.dir("").has("go"));
}

#[test]
fn what_a_command_leaves_running_when_it_ends_well_is_left_alone() {
    let site = Site::directory();
    site.run("publish trainer URL -- (for _ in $(seq 900); do test -e go && touch alive && exit; sleep 0.1; done) &");
    site.dir("").write("go", "");
    eventually("it answers", || site.dir("").has("alive"));
}

#[test]
#[ignore = "needs user, mount and PID namespaces"]
fn as_pid_1_it_reaps_orphans_passes_signals_on_and_keeps_exit_codes() {
    let site = Site::directory();
    site.push([1]);
    let mut command = site.program("unshare");
    command.args([
        "--map-root-user",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        BINARY,
        "follow",
        &site.url,
        "worker",
    ]);
    let orphan = "(sh -c 'echo $$ >id; sleep 0.2; grep PPid /proc/$$/status >parent; mv id orphan' &)";
    let script = "trap 'exit 42' USR1; until test -s orphan && ! test -e /proc/$(cat orphan); do sleep 0.05; done; kill -USR1 1; while :; do sleep 0.05; done";
    command.args(["--hook-command", orphan, "--", "sh", "-c", script]);
    Process::start(command).exits(42).said("has succeeded");
    assert!(site.dir("").text("parent") == "PPid:\t1\n");
}
