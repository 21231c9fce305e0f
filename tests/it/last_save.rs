//! The end of a job: its last save is waited for until it is safe, unless the user says otherwise.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::proxy::{Fault, Gate};
use crate::harness::{MIB, Process, Site, eventually, name};
use crate::supervision::{IDLE, await_start};

const WAITING: &str = "still waiting for";
/// The third such line comes after 23 seconds.
const LONG_WAIT: usize = 3;

fn started(site: &Site, line: &str) -> Process {
    let process = site.start(line);
    await_start(site);
    process
}

/// A publisher that has been told to stop while checkpoint 2 cannot reach the store.
fn stopped_in(site: &Site, fault: Fault, flags: &str) -> Process {
    let trainer = site.push([1]);
    let publisher = site.start(&format!("publish trainer URL {flags}")).ready();
    site.proxy().spoil(fault, |_| true);
    trainer.save(2);
    publisher.signal(Signal::SIGTERM);
    publisher
}

#[test]
fn the_last_upload_outlasts_an_outage_and_then_a_refusal_and_says_so() {
    let site = Site::in_process();
    let publisher = stopped_in(&site, Fault::Cut, "");
    publisher.await_lines(WAITING, LONG_WAIT - 1).said("the last upload: cannot");
    site.proxy().spoil(Fault::Answer(403, "InvalidAccessKeyId"), |_| true);
    publisher.await_lines(WAITING, LONG_WAIT).await_log("check the credentials");
    site.proxy().heal();
    publisher.exits(0);
    assert_eq!(site.steps(), [2, 1]);
}

#[test]
fn a_save_that_was_still_settling_at_the_exit_is_not_given_up_when_its_upload_fails_for_a_while() {
    let site = Site::in_process();
    site.proxy().spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.key.contains("objects/"));
    let save = "trap 'head -c 5000 /dev/zero >trainer/w.pt; exit 0' TERM";
    let mut publisher = started(&site, &format!("publish trainer URL -- {save}; {IDLE}"));
    publisher.signal(Signal::SIGTERM);
    eventually("it has waited or left", || {
        publisher.log().matches(WAITING).count() > 1 || !publisher.is_running()
    });
    site.proxy().heal();
    publisher.exits(143);
    assert_eq!(site.get("w.pt"), Some(vec![0; 5000]));
}

#[test]
fn a_checkpoint_that_ends_during_the_last_upload_goes_up_too() {
    let site = Site::in_process();
    let (trainer, gate) = (site.push([1]), Gate::new());
    let publisher = site.start("publish trainer URL --settle 5s --stall-timeout 1h").ready();
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("PUT", &format!("{}.meta", name(2))));
    trainer.write_files(&name(2), "first", 1000);
    publisher.signal(Signal::SIGTERM);
    publisher.await_log(WAITING);
    trainer.save(2);
    site.proxy().await_request(|seen| seen.is("PUT", &format!("{}.meta", name(2))));
    trainer.save(3);
    eventually("it has been seen", || trainer.text(".ckpt-sync/state.json").contains(&name(3)));
    gate.cancel();
    publisher.exits(0);
    assert_eq!(site.steps()[0], 3);
}

#[test]
fn a_limit_of_the_users_ends_the_last_upload_and_so_does_a_second_ctrl_c() {
    stopped_in(&Site::in_process(), Fault::Cut, "--shutdown-timeout 1s")
        .exits(13)
        .said("the last upload failed");

    let site = Site::in_process();
    let publisher = stopped_in(&site, Fault::Silence, "");
    publisher.await_log(WAITING).signal(Signal::SIGINT);
    publisher.exits(14).said("a second Ctrl-C");
}

#[test]
fn with_nothing_to_send_it_does_not_wait_for_the_store() {
    for fault in [Fault::Cut, Fault::Silence] {
        let site = Site::in_process();
        site.push([1]).write("train.log", "text");
        let publisher = site.start("publish trainer URL --lease-ttl 1s").ready();
        site.run("flush trainer");
        site.proxy().spoil(fault, |_| true);
        // By then it doubts the prefix, and would check that before it answers a flush.
        publisher.await_lines("trying again", 1);
        eventually("it has tried for a while", || site.proxy().count(|seen| seen.is("PUT", "/head")) > 0);
        assert!(!publisher.terminate().log().contains(WAITING));
    }
}

#[test]
fn an_unsent_side_file_is_waited_for_too() {
    let site = Site::in_process();
    let trainer = site.push([1]);
    let publisher = site.start("publish trainer URL").ready();
    site.run("flush trainer");
    site.proxy().spoil(Fault::Cut, |_| true);
    trainer.write("train.log", "last line");
    publisher.signal(Signal::SIGTERM);
    publisher.await_log(WAITING);
    site.proxy().heal();
    publisher.exits(0);
    assert_eq!(site.text("train.log"), "last line");
}

#[test]
fn a_sidecar_that_has_restarted_in_an_outage_still_sends_what_the_first_could_not() {
    let site = Site::in_process();
    drop(stopped_in(&site, Fault::Cut, ""));
    let again = site.start("publish trainer URL");
    again.await_log("trying again").signal(Signal::SIGTERM);
    again.await_log(WAITING);
    site.proxy().heal();
    again.exits(0);
    assert_eq!(site.steps(), [2, 1]);
}

#[test]
fn a_plain_sidecar_waits_for_a_save_that_is_being_written() {
    let site = Site::directory();
    let trainer = site.push([1]);
    let publisher = site.start("publish trainer URL --settle 5s").ready();
    trainer.write_files(&name(2), "first", 1);
    publisher.signal(Signal::SIGTERM);
    let mut size = 1;
    eventually("it says that it waits", || {
        size += 1;
        trainer.write_files(&name(2), "first", size);
        publisher.log().contains(WAITING)
    });
    trainer.save(2);
    publisher.exits(0);
    assert_eq!(site.steps(), [2, 1]);
}

#[test]
fn an_upload_that_is_nearly_done_ends_before_a_longer_one_begins_and_any_other_gives_way() {
    for (held, first_commit) in [(".meta", 2), (".data-00000-of-00001", 3)] {
        let site = Site::in_process();
        let (trainer, gate) = (site.push([1]), Gate::new());
        // With so few requests at a time, a part that is held keeps the later ones back.
        let publisher = site.start("publish trainer URL --concurrency 2 --stall-timeout 1h").ready();
        let key = format!("{}{held}", name(2));
        site.proxy().spoil(Fault::Hold(gate.clone()), move |seen| seen.is("PUT", &key));
        trainer.save_as(2, "first", 30 * MIB);
        site.proxy().await_request(|seen| seen.is("PUT", &format!("{}{held}", name(2))));
        if held == ".meta" {
            eventually("the large file is up", || {
                trainer.text(".ckpt-sync/uploads.jsonl").contains(".data-")
            });
        }
        trainer.save_as(3, "first", 30 * MIB);
        publisher.signal(Signal::SIGTERM);
        eventually("it has chosen", || {
            [WAITING, "committed"].iter().any(|text| publisher.log().contains(text))
        });
        gate.cancel();
        let log = publisher.exits(0).log();
        let first = log.lines().find(|line| line.contains("committed")).unwrap();
        assert!(first.contains(&name(first_commit)) && site.steps()[0] == 3, "{log}");
    }
}

/// A trainer that saves on a signal once the file `go` is there. It runs `first` as it begins to.
fn write_trainer(site: &Site, first: &str) {
    let save = "touch saving; until test -e go; do sleep 0.05; done";
    let copy = "cp -p next/*ckpt* trainer; cp next/.coach_checkpoint trainer; exit 0";
    site.dir("")
        .write("train.sh", format!("save() {{ {first}; {save}; {copy}; }}; trap save TERM USR1; {IDLE}"));
    site.dir("next").save(1);
}

#[test]
fn a_trainer_behind_a_wrapper_gets_all_the_time_that_its_save_takes() {
    let site = Site::directory();
    write_trainer(&site, "true");
    let publisher = started(&site, "publish trainer URL -- sh train.sh; true");
    publisher.signal(Signal::SIGTERM);
    publisher.await_lines(WAITING, LONG_WAIT);
    site.dir("").write("go", "");
    publisher.exits(143);
    assert_eq!(site.steps(), [1]);
}

#[test]
fn a_trainer_that_outlives_any_wrapper_gets_the_signal_once_and_is_waited_for() {
    let (fragile, deaf) = ("trap - TERM USR1", "trap '' TERM USR1");
    let forward = |signal| {
        format!(
            "sh train.sh & trap \"kill -{signal} $!\" {signal}; wait; until test -e saving; do sleep 0.05; done"
        )
    };
    let jobs = [
        ("sh train.sh; true".into(), fragile, Signal::SIGTERM, Process::signal as fn(&Process, Signal)),
        ("sh train.sh; true".into(), fragile, Signal::SIGTERM, Process::signal_group),
        ("sh train.sh; true".into(), fragile, Signal::SIGUSR1, Process::signal),
        ("trap exit TERM; (sh train.sh; true) & wait".into(), fragile, Signal::SIGTERM, Process::signal),
        (forward("TERM"), fragile, Signal::SIGTERM, Process::signal),
        (forward("TERM"), deaf, Signal::SIGTERM, Process::signal),
        (forward("USR1"), fragile, Signal::SIGUSR1, Process::signal),
    ];
    for (wrapper, first, signal, send) in jobs {
        let site = Site::directory();
        write_trainer(&site, first);
        let mut command = site.command(&format!("publish trainer URL -- {wrapper}"));
        command.process_group(0);
        let publisher = Process::start(command).leading_its_group();
        await_start(&site);
        send(&publisher, signal);
        publisher.await_log("the processes that it started");
        site.dir("").write("go", "");
        publisher.exits(128 + signal as i32);
        assert_eq!(site.listed("step").first(), Some(&1.into()), "{wrapper}, {first}, {signal}");
    }
}

#[test]
fn a_wrapper_that_exits_0_does_not_hide_that_its_trainer_was_killed_in_its_save() {
    let site = Site::directory();
    write_trainer(&site, "echo $$ >id; echo half >trainer/w.pt");
    let publisher = started(&site, "publish trainer URL -- sh train.sh & trap 'exit 0' TERM; wait");
    publisher.signal(Signal::SIGTERM);
    site.dir("trainer").await_text("w.pt", "half\n");
    kill(Pid::from_raw(site.dir("").text("id").trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    publisher.exits(137);
    assert!(site.confirmed("id").is_empty() && !site.has(".finished"));
}

#[test]
fn a_trainer_that_never_stops_is_ended_by_save_timeout_or_left_by_a_second_ctrl_c() {
    let deaf = format!("sh -c 'trap \"\" TERM INT; {IDLE}'; true");
    let site = Site::directory();
    started(&site, &format!("publish trainer URL --save-timeout 200ms -- {deaf}"))
        .preempt()
        .said("killing what");

    let site = Site::directory();
    let publisher = started(&site, &format!("publish trainer URL -- {deaf}"));
    publisher.signal(Signal::SIGTERM);
    publisher.await_log(WAITING).signal(Signal::SIGINT);
    publisher.exits(130);
}

#[test]
fn the_last_upload_of_a_node_waits_for_another_that_is_still_at_work() {
    let site = Site::directory();
    let [leader, member] = site.start_nodes::<2>("");
    site.save_share(0, 1, 1);
    site.await_missing(&[1]);
    leader.signal(Signal::SIGTERM);
    leader.await_log("it needs the share of node 1");
    site.save_share(1, 1, 1);
    leader.exits(0);
    member.terminate();
    assert_eq!(site.steps(), [1]);
}
