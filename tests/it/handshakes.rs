//! Inputs, handshakes and run ids: what must be there before a program starts.

use crate::harness::proxy::{Fault, Gate};
use crate::harness::{Site, assert_order, eventually, on_each_server};

on_each_server!(
    a_missing_input_is_the_users_error_only_if_it_is_required,
    a_marker_follows_its_file_on_both_sides_and_is_withdrawn_by_the_next_publisher,
);

const HANDSHAKE: &str = "--handshake ip/ip.json,ip/done";

fn announce(dir: &str, address: &str) -> String {
    format!("mkdir -p {dir}/ip; echo '\"{address}\"' >{dir}/ip/ip.json; printf done >{dir}/ip/done")
}

fn a_missing_input_is_the_users_error_only_if_it_is_required(site: Site) {
    let line = |reward: &str| {
        format!(
            "publish trainer URL --inputs trainer/reward.py=s3://bucket/{reward} --optional-inputs preset.py=s3://bucket/none.py \
             --log-format json --timeout 1m -- cat trainer/reward.py; test ! -e preset.py"
        )
    };
    let last_line =
        |log: String| serde_json::from_str::<serde_json::Value>(log.lines().last().unwrap()).unwrap();
    let error = last_line(site.fails(&line("reward.py"), 2).said("does not exist").log());
    assert_eq!((error["fault"].as_str(), error["code"].as_u64()), (Some("user"), Some(400)));
    assert!(site.keys("").is_empty());

    site.put("custom/r.py", "reward");
    site.proxy().spoil(Fault::Cut, |seen| seen.key.ends_with("none.py"));
    // Only the limit ends the retries. It must leave a busy machine the time to store the first input.
    let error = last_line(site.fails(&line("run/model/custom/r.py").replace("1m", "15s"), 13).log());
    assert_eq!((error["fault"].as_str(), error["code"].as_u64()), (Some("system"), Some(500)));
    site.proxy().spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.key.ends_with("none.py"));
    site.fails(&line("run/model/custom/r.py"), 13);
    site.proxy().heal();
    assert_eq!(site.run(&line("run/model/custom/r.py")).out(), "reward");
    assert!(!site.has("reward.py"));
}

#[test]
fn nothing_reports_ready_before_the_inputs_are_in() {
    let (site, gate) = (Site::in_process(), Gate::new());
    site.put("a=b.py", "input");
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("GET", "a=b.py"));
    let yaml = format!(
        "inputs:\n  in/a=b.py: {0}a=b.py\nlisten: 127.0.0.1:0\nsyncs:\n- {{publish: trainer, url: '{0}'}}",
        site.url
    );
    site.dir("").write("sidecar.yaml", yaml);
    let publisher = site.start("run");
    site.proxy().await_request(|seen| seen.is("GET", "a=b.py"));
    assert_eq!(publisher.probe("/readyz"), 503);
    site.fails("wait trainer --for ready --timeout 0s", 14);
    gate.cancel();
    site.run("wait trainer --for ready");
    assert_eq!((site.dir("in").names(), publisher.probe("/readyz")), (vec!["a=b.py".into()], 200));
}

fn a_marker_follows_its_file_on_both_sides_and_is_withdrawn_by_the_next_publisher(site: Site) {
    let (worker, gate) = (site.dir("worker"), Gate::new());
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("GET", "ip.json"));
    worker.write("ip/done", "stale");
    let follower = site.start(&format!("follow URL worker {HANDSHAKE}"));
    follower.await_log("waiting for the handshake");
    let script = format!("echo w >trainer/w.pt; {}", announce("trainer", "first"));
    site.run(&format!("publish trainer URL {HANDSHAKE} -- {script}"));
    assert_order(&site.plain_writes(), &["PUT ip/ip.json", "PUT ip/done", "PUT .finished"]);
    assert!(!worker.has("ip/done") && !follower.log().contains("INFO ready"));
    gate.cancel();
    let _follower = follower.ready();
    assert_eq!((worker.text("ip/ip.json"), worker.text("ip/done")), ("\"first\"\n".into(), "done".into()));

    let script = format!(
        "test ! -e trainer/ip/done && until test -e go; do sleep 0.02; done; {}",
        announce("trainer", "second")
    );
    let second = site.start(&format!("publish trainer URL {HANDSHAKE} -- {script}")).ready();
    assert!(!site.has("ip/done"));
    eventually("the worker's is withdrawn", || !worker.has("ip/done"));
    site.dir("").write("go", "");
    second.exits(0);
    worker.await_text("ip/done", "done");
    assert_eq!((worker.text("ip/ip.json"), site.listed("id").len()), ("\"second\"\n".into(), 1));
}

#[test]
fn a_sidecar_that_restarts_keeps_its_trainers_handshake_and_a_new_pod_does_not() {
    let site = Site::directory();
    let (trainer, line) = (site.dir("trainer"), format!("publish trainer URL --layout none {HANDSHAKE}"));
    trainer.write("ip/ip.json", "1");
    trainer.write("ip/done", "done");
    site.start(&line).ready().terminate();
    site.start(&line).ready().terminate();
    assert!(site.has("ip/done") && trainer.has("ip/done"));
    site.reboot("trainer");
    site.start(&line).ready().terminate();
    assert!(!site.has("ip/done") && !trainer.has("ip/done"));
}

#[test]
fn a_marker_without_its_file_stays_behind() {
    let site = Site::directory();
    site.fails(&format!("publish t URL --layout none {HANDSHAKE} -- mkdir t/ip; touch t/ip/done"), 2)
        .said("\"ip/ip.json\" is not");
    assert!(!site.has("ip/done"));
    site.run(&format!(
        "publish t URL --layout none {HANDSHAKE} -- {}; $BINARY flush t; rm t/ip/ip.json",
        announce("t", "a")
    ));
    assert!(site.has("ip/done"));
}

#[test]
fn the_wait_for_a_handshake_ends_with_a_line_that_deepracer_reads() {
    let site = Site::directory();
    let line = format!(
        "follow {}/é worker {HANDSHAKE} --handshake-timeout 200ms --log-format simapp -- touch started",
        site.url
    );
    let log = site.fails(&line, 14).said("waiting for the handshake").log();
    let shape = r#"^\{"simapp_exception": \{"date": "\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}", "function": "[^"]+::\d+", "message": "no handshake at .*\\u00e9.*", "exceptionType": "s3_datastore\.exceptions", "eventType": "system_error", "errorCode": "503"\}\}$"#;
    assert!(regex::Regex::new(shape).unwrap().is_match(log.lines().last().unwrap()), "{log}");
    assert!(!site.dir("").has("started"));
}

#[test]
fn errors_before_the_start_say_whose_they_are_too() {
    let site = Site::directory();
    for line in [
        "pull URL --log-format json",
        "pull URL d --keep 0 --log-format=json",
        "pull URL d --log-format json",
    ] {
        let mut run = site.start(line);
        let (code, error) = (run.code(), serde_json::from_str::<serde_json::Value>(&run.log()).unwrap());
        assert_eq!(
            (&error["fault"], &error["code"], &error["exit_code"]),
            (&"user".into(), &400.into(), &code.into())
        );
    }
    site.dir("").write(
        "sidecar.yaml",
        "log_format: simapp # for DeepRacer\r\nsyncs: [{publish: a, url: '${UNSET}'}]",
    );
    site.fails("run", 2).said("simapp_exception");
    let mut command = site.command("publish trainer URL --log-format simapp");
    command.args(["--", "no-such-trainer"]);
    crate::harness::Process::start(command)
        .exits(127)
        .said(r#""eventType": "user_error", "errorCode": "400"}}"#);
}

#[test]
fn a_worker_with_a_run_id_acts_on_no_marker_of_an_earlier_run() {
    let site = Site::directory();
    site.dir("trainer").save(1);
    let publish = |id: &str| format!("publish trainer URL {HANDSHAKE} --ready-when trainer --run-id {id}");
    site.run(&format!("{} -- {}; touch trainer/.ready", publish("one"), announce("trainer", "old")));
    site.run("follow URL worker --exit-on-finished");
    assert!(site.has(".ready") && site.has("ip/done") && site.dir("worker").has(".finished"));

    site.fails("wait URL --for finished --run-id two --timeout 0s", 14);
    let mut plain = site.start("follow URL worker --run-id two --exit-on-finished");
    let shaking = site.start(&format!("follow URL other {HANDSHAKE} --run-id two -- cat other/ip/ip.json"));
    plain.await_log("no publisher with our run id");
    shaking.await_log("another run id");
    assert!(!site.dir("worker").has(".finished") && !site.dir("worker").has(".ready"));
    let script = format!(
        "test ! -e trainer/.ready && {} && until test -e go; do sleep 0.02; done",
        announce("trainer", "new")
    );
    let trainer = site.start(&format!("{} -- {script}", publish("two")));
    assert_eq!(shaking.exits(0).out(), "\"new\"\n");
    plain.await_log("INFO ready");
    assert!(plain.is_running() && !site.has(".ready") && site.status()["run_id"] == "two");
    site.dir("").write("go", "");
    trainer.exits(0);
    plain.exits(0);
}

#[test]
fn a_worker_gives_up_when_its_own_run_finishes_with_no_checkpoint() {
    let site = Site::directory();
    site.fails("publish trainer URL --run-id a --finish-on-any-exit -- false", 1);
    site.fails("follow URL worker --run-id a -- true", 10).said("the run has finished");
}
