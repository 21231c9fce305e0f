//! What operators see: metrics, liveness, `status`, the termination log and the manual.

use nix::sys::stat::Mode;
use serde_json::{Value, json};

use crate::harness::proxy::{Fault, Gate};
use crate::harness::{Process, Site, eventually, name};

const LISTEN: &str = "--listen 127.0.0.1:0";

#[track_caller]
fn await_metric(process: &Process, metric: &str, holds: impl Fn(f64) -> bool) {
    eventually(metric, || process.metric(metric, "").is_some_and(&holds));
}

#[test]
fn a_publishers_metrics_show_an_outage_and_its_health_does_not() {
    let site = Site::in_process();
    let publisher = site.start(&format!("publish trainer URL {LISTEN} --stuck-after 5s")).ready();
    let (trainer, value) = (site.dir("trainer"), |metric| publisher.metric(metric, ""));
    assert_eq!((value("newest_commit_age_seconds"), value("checkpoints_total")), (None, Some(0.0)));
    assert_eq!(publisher.metric("lease", "held"), Some(1.0));
    trainer.save_as(1, "first", 100_000);
    site.run("flush trainer");
    assert_eq!([value("newest_commit_step"), value("checkpoints_total")], [Some(1.0); 2]);
    assert_eq!(["checkpoint_waiting_seconds", "alarm", "finished"].map(value), [Some(0.0); 3]);
    assert!((100_000.0..110_000.0).contains(&value("uploaded_bytes_total").unwrap()));
    assert!(value("throughput_bytes_per_second") > Some(0.0) && value("requests_total") > Some(5.0));

    site.proxy().spoil(Fault::Answer(503, "ServiceUnavailable"), |_| true);
    trainer.save(2);
    await_metric(&publisher, "checkpoint_waiting_seconds", |waited| waited > 6.0);
    await_metric(&publisher, "alarm", |alarm| alarm == 1.0);
    assert!(value("retries_total") > Some(0.0) && value("newest_commit_age_seconds") > Some(6.0));
    assert_eq!([publisher.probe("/livez"), publisher.probe("/readyz")], [200, 200]);
    trainer.save(3);
    await_metric(&publisher, "skipped_checkpoints_total", |skipped| skipped == 1.0);

    site.proxy().heal();
    site.run("flush trainer --finish");
    assert_eq!(["newest_commit_step", "finished"].map(value), [Some(3.0), Some(1.0)]);
    await_metric(&publisher, "checkpoint_waiting_seconds", |waited| waited == 0.0);
    await_metric(&publisher, "alarm", |alarm| alarm == 0.0);
    let standby = site.start(&format!("publish standby URL {LISTEN}"));
    eventually("it waits", || standby.metric("lease", "waiting") == Some(1.0));
    assert_eq!(standby.metric("lease", "held"), Some(0.0));
}

#[test]
fn a_store_that_is_away_from_the_start_raises_the_alarm_and_fails_a_watch() {
    let site = Site::in_process();
    site.proxy().spoil(Fault::Cut, |_| true);
    let publisher = site.start(&format!("publish trainer URL {LISTEN}"));
    site.fails("status URL --watch --timeout 2s", 13);
    await_metric(&publisher, "alarm", |alarm| alarm == 1.0);
    site.proxy().heal();
    assert_eq!(publisher.ready().metric("alarm", ""), Some(0.0));
}

#[test]
fn a_followers_metrics_show_its_lag_and_what_it_passed_over() {
    let (site, gate) = (Site::in_process(), Gate::new());
    site.push([1]);
    let mut command = site.command(&format!("follow URL {LISTEN}"));
    command.arg("a \"b\"\\\n} 1");
    let follower = Process::start(command).ready();
    assert_eq!(follower.metric("installed_step", r#"/a \"b\"\\\n} 1",url="s3://"#), Some(1.0));

    let held = format!("{}.index", name(2));
    site.proxy().spoil(Fault::Hold(gate.clone()), move |seen| seen.is("GET", &held));
    site.push([2]);
    await_metric(&follower, "follower_lag_seconds", |lag| lag > 0.0);
    site.push([3, 4]);
    assert_eq!(follower.metric("installed_step", ""), Some(1.0));
    gate.cancel();
    await_metric(&follower, "installed_step", |step| step == 4.0);
    let values = ["follower_lag_seconds", "skipped_checkpoints_total", "checkpoints_total"];
    assert_eq!(values.map(|metric| follower.metric(metric, "").unwrap()), [0.0, 1.0, 3.0]);
    assert!(follower.metric("downloaded_bytes_total", "") > Some(3000.0));

    site.proxy().spoil(Fault::Silence, |_| true);
    await_metric(&follower, "follower_poll_age_seconds", |age| age > 1.0);
}

#[test]
fn livez_fails_while_the_disk_does_not_answer() {
    let site = Site::directory();
    let publisher = site.start(&format!("publish trainer URL {LISTEN} --stuck-after 1s")).ready();
    // To open a pipe that nobody reads is to hang, as on a dead mount.
    let pipe = site.dir("trainer").path(".ckpt-sync/state.new");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    site.dir("trainer").save(1);
    eventually("it is stuck", || publisher.get("/livez").contains("has been stuck"));
    assert_eq!(publisher.probe("/livez"), 503);
    let moved = site.dir("").path("pipe");
    std::fs::rename(&pipe, &moved).unwrap();
    std::fs::read(moved).unwrap();
    eventually("it is alive", || publisher.probe("/livez") == 200);
}

#[test]
fn status_says_whether_the_run_is_safe_and_a_watch_says_each_change_once() {
    let site = Site::directory();
    let glance = || site.run("status URL").out().lines().next().unwrap().to_owned();
    assert!(glance().contains("NO, nothing"));
    let watch = site.start("status URL --watch --json");
    let seen = || -> Vec<Value> {
        let states = watch.out().lines().flat_map(serde_json::from_str).collect::<Vec<Value>>();
        states.iter().map(|state| json!([state["safe"], state["step"]])).collect()
    };
    eventually("the watch has begun", || seen() == [json!([false, null])]);
    site.push([4]);
    assert!(glance().contains("yes, up to step 4") && glance().contains("no publisher"));
    eventually("the watch shows the commit", || seen().last() == Some(&json!([true, 4])));

    drop(site.start("publish trainer URL --lease-ttl 1s").ready());
    eventually("the watch shows the death", || seen().last() == Some(&json!([false, 4])));
    assert!(glance().contains("ONLY up to step 4"));
    watch.terminate();
    assert_eq!(site.run("status URL --watch --json --timeout 2500ms").out().lines().count(), 1);
}

#[test]
fn a_fatal_error_goes_to_a_termination_log_that_exists() {
    let site = Site::directory();
    site.fails("pull URL model --termination-log log", 10);
    assert!(!site.dir("").has("log"));
    site.dir("").write("log", "");
    site.fails("run -c missing.yaml --termination-log log --log-format json", 2);
    assert!(site.dir("").text("log").starts_with("cannot read \"missing.yaml\""));
}

#[test]
#[ignore = "needs MinIO"]
fn a_missing_bucket_is_created_only_on_request() {
    let site = Site::minio();
    site.dir("trainer").save(1);
    site.fails("push trainer s3://new/run", 13).said("--create-bucket");
    let _follower = site.start("follow s3://new/run worker --create-bucket");
    let _publisher = site.start("publish trainer s3://new/run --create-bucket");
    site.dir("worker").await_checkpoint(1);
    site.proxy().take();
    site.run("push trainer s3://new/other --create-bucket --state-dir state");
    assert_eq!(site.proxy().count(|seen| seen.is_write() && seen.key.is_empty()), 0);
}

#[test]
fn bash_completes_commands_and_flags_and_each_command_has_a_man_page() {
    let site = Site::directory();
    site.dir("").write("completions", site.run("completions bash").out());
    let mut bash = site.program("bash");
    let script = "source ./completions; function=$(complete -p ckpt-sync | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        try() { COMP_WORDS=(\"$@\"); COMP_CWORD=$(($# - 1)); $function \"$1\" \"${@: -1}\" \"${@: -2:1}\"; echo \"${COMPREPLY[@]}\"; }
        try ckpt-sync rollb; try ckpt-sync publish --lease-t";
    bash.args(["-c", script]);
    assert_eq!(Process::start(bash).exits(0).out(), "rollback\n--lease-ttl\n");
    assert!(site.run("man").out().contains(".TH ckpt-sync 1"));
    site.run("man pages");
    let page = site.dir("pages").text("ckpt-sync-exec.1");
    assert!(page.contains("save\\-signal") && page.contains("python train.py"), "{page}");
}
