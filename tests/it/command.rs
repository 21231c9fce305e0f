//! The `-- CMD` form, and the README's first command.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::{BINARY, Process, STATE, Site, eventually, name, on_each_server};

on_each_server!(the_example_runs_twice_on_a_bucket);

fn run_example(site: &Site, store: Option<&str>) {
    let root = env!("CARGO_MANIFEST_DIR");
    for last in [0, 1] {
        let mut command = site.command("run -c");
        command.args([
            &format!("{root}/sidecar.yaml"),
            "--",
            &format!("{root}/examples/trainer.sh"),
            "demo/trainer",
            "1",
        ]);
        command.envs(store.map(|url| ("STORE", url)));
        let run = Process::start(command).exits(0);
        run.said("committed").said("installed").said("the run has finished");
        assert_eq!(run.out().contains("resuming from"), last > 0);
        let worker = site.dir("demo/worker");
        assert_eq!(worker.text(STATE), name(last));
        assert!(worker.has(".finished") && worker.has(&format!("{}.index", name(last))));
        std::fs::remove_dir_all(site.dir("demo/trainer").0).unwrap();
    }
}

#[test]
fn the_example_runs_twice_with_no_server() {
    run_example(&Site::directory(), None);
}

fn the_example_runs_twice_on_a_bucket(site: Site) {
    run_example(&site, Some(&site.url));
    assert!(site.has(".finished") && !site.dir("demo").has("store"));
}

#[test]
#[ignore = "needs MinIO"]
fn the_local_minio_script_runs_twice_and_refuses_a_port_that_is_taken() {
    let site = Site::directory();
    let start = |port: u16| {
        let mut command = site.program(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/local-minio.sh"));
        let folder = std::path::Path::new(BINARY).parent().unwrap().display();
        command
            .env("PORT", port.to_string())
            .env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()));
        command.process_group(0);
        Process::start(command).leading_its_group()
    };
    let bind = || std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = bind();
    start(taken.local_addr().unwrap().port()).exits(1).said("set PORT");
    for last in [2, 5] {
        // Another test may take the port first.
        let run = loop {
            let port = bind().local_addr().unwrap().port();
            let mut run = start(port);
            if run.code() == 0 || !run.log().contains("set PORT") {
                break run.exits(0);
            }
        };
        let end = format!("loaded index of {}\nworker: the run has finished\nsafe:", name(last));
        assert!(run.out().contains(&end));
        std::fs::remove_dir_all(site.dir("demo/minio-trainer").0).unwrap();
    }
}

#[test]
fn the_command_is_told_where_to_resume_and_only_its_success_finishes_the_run() {
    let site = Site::directory();
    let tell = "echo \"[$CKPT_SYNC_RESUME_FROM]\"";
    assert_eq!(site.fails(&format!("publish first URL -- {tell}; exit 3"), 3).out(), "[]\n");
    assert!(!site.has(".finished"));
    site.push([5]);
    assert_eq!(
        site.run(&format!("publish second URL -- {tell}")).out(),
        format!("[{}]\n", site.dir("second").path(&name(5)).display())
    );
    assert!(site.has(".finished"));
    assert!(
        site.run(&format!("follow URL worker -- {tell}; test -e worker/.finished")).out().contains(&name(5))
    );
    site.fails("publish third URL -- test ! -e store/.finished && exit 7", 7);
}

#[test]
fn a_command_that_cannot_start_has_a_shells_exit_code() {
    let site = Site::directory();
    let mut command = site.command("publish trainer URL");
    command.args(["--", "no-such-trainer; touch injected"]);
    Process::start(command).exits(127).said("cannot run \"no-such-trainer; touch injected\"");
    assert!(!site.dir("").has("injected") && !site.has(".finished"));
}

#[test]
fn signals_reach_the_command_and_its_last_save_is_uploaded_but_not_finished() {
    let site = Site::directory();
    let script = "trap 'touch poked' USR1; trap 'echo last >trainer/w.pt; exit 0' TERM; touch started; while :; do sleep 0.05; done";
    let publisher = site.start(&format!("publish trainer URL -- {script}"));
    eventually("it starts", || site.dir("").has("started"));
    publisher.signal(Signal::SIGUSR1);
    eventually("it gets the signal", || site.dir("").has("poked"));
    publisher.preempt();
    assert_eq!(site.pulled().text("w.pt"), "last\n");
    assert!(!site.has(".finished"));
}

#[test]
fn a_command_that_succeeds_with_half_a_checkpoint_does_not_finish_the_run() {
    let site = Site::directory();
    site.push([1]);
    site.fails(&format!("publish trainer URL -- touch trainer/{}.index", name(2)), 14).said("incomplete");
    assert!(!site.has(".finished"));
}

#[test]
fn a_failed_last_upload_fails_a_command_that_succeeded() {
    let site = Site::in_process();
    site.proxy().spoil(crate::harness::proxy::Fault::Answer(403, "AccessDenied"), |seen| {
        seen.key.contains("objects/")
    });
    let save = "head -c 5000 /dev/zero >trainer/w.pt";
    site.fails(&format!("publish trainer URL --timeout 8s -- {save}"), 14)
        .said("the last upload failed: cannot write");
    site.fails(&format!("publish trainer URL --timeout 8s -- {save}; exit 5"), 5)
        .said("the last upload failed");
    assert!(!site.has(".lock") && !site.has(".finished"));
}

#[test]
fn the_command_does_not_outlive_a_killed_publisher() {
    let site = Site::directory();
    let publisher = site.start(
        "publish trainer URL -- trap 'touch stopped; exit' TERM; touch started; while :; do sleep 0.05; done",
    );
    eventually("it starts", || site.dir("").has("started"));
    drop(publisher);
    eventually("it stops", || site.dir("").has("stopped"));
}

#[test]
fn a_follower_stays_up_after_finished_and_mirrors_its_withdrawal() {
    let site = Site::directory();
    site.push([1]);
    site.run("publish trainer URL -- true");
    let (worker, mut follower) = (site.dir("worker"), site.start("follow URL worker").ready());
    eventually(".finished arrives", || worker.has(".finished"));
    std::thread::sleep(Duration::from_millis(200));
    assert!(follower.is_running());
    let _publisher = site.start("publish elsewhere URL").ready();
    eventually(".finished is withdrawn", || !worker.has(".finished"));
    follower.terminate();
}

#[test]
fn flush_needs_no_credentials_and_reaches_a_publisher_on_a_long_path() {
    let site = Site::in_process();
    let dir = "d".repeat(150);
    site.fails(&format!("flush {dir}"), 1).said("no publisher is running");
    let _publisher = site.start(&format!("publish {dir} URL --scan 1h")).ready();
    site.dir(&dir).save(1);
    let mut flush = site.command(&format!("flush {dir}"));
    flush.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY");
    Process::start(flush).exits(0);
    assert_eq!(site.plain(), Some((1, "first".into())));
    site.fails(&format!("push {dir} URL"), 11).said("ckpt-sync flush");
}

#[test]
fn a_command_that_exits_0_on_any_signal_has_not_finished() {
    let site = Site::directory();
    let publisher =
        site.start("publish trainer URL -- trap 'exit 0' USR1; touch started; while :; do sleep 0.05; done");
    eventually("it starts", || site.dir("").has("started"));
    publisher.signal(Signal::SIGUSR1);
    publisher.exits(138);
    assert!(!site.has(".finished"));
}

#[test]
fn a_snapshot_that_has_shrunk_as_its_trainer_ended_does_not_replace_a_confirmed_one() {
    let site = Site::directory();
    site.run("publish trainer URL -- echo whole >trainer/w.pt");
    site.fails("publish trainer URL --settle 8s -- echo ha >trainer/w.pt; exit 1", 1)
        .said("may have died while it wrote that");
    assert_eq!(site.pulled().text("w.pt"), "whole\n");
}

#[test]
fn a_save_that_a_signal_cuts_short_is_no_snapshot_however_long_the_exit_takes() {
    let site = Site::directory();
    let first = "echo whole >trainer/w.pt; $BINARY flush trainer";
    let second = "trap 'exec 3>&-; sleep 1; exit 130' TERM; exec 3>trainer/w.pt; echo ha >&3; sleep 1; touch stuck; while :; do sleep 0.05; done";
    let publisher = site.start(&format!("publish trainer URL -- {first}; {second}"));
    eventually("it is in the second save", || site.dir("").has("stuck"));
    publisher.signal(Signal::SIGTERM);
    publisher.exits(130).said("left out");
    assert_eq!(site.pulled().text("w.pt"), "whole\n");
}

#[test]
fn an_install_under_way_when_the_command_exits_is_not_started_twice() {
    let site = Site::directory();
    site.dir("").write(
        "sidecar.yaml",
        format!("syncs:\n- {{publish: trainer, url: '{0}'}}\n- {{follow: worker, url: '{0}'}}", site.url),
    );
    let trainer = site.dir("trainer");
    trainer.save(1);
    // Folders need no download, so the install is long and all of it is on the disk.
    let folders = format!("trainer/{}.folders", name(1));
    (0..8000).for_each(|n| std::fs::create_dir_all(site.dir(&folders).path(&n.to_string())).unwrap());
    site.dir("next").write_files(&name(2), "first", 10);
    let save = format!("mv {folders} gone; mv next/* trainer; printf {} >trainer/{STATE}", name(2));
    let run =
        site.run(&format!("run -- until test -d worker/.ckpt-sync/scratch; do sleep 0.01; done; {save}"));
    assert!(!run.log().contains("WARN") && run.log().matches("installed").count() == 2);
    assert!(site.dir("worker").has(".finished"));
    assert_eq!(site.dir("worker").current(), Some((2, "first".into())));
}
