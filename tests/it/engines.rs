//! `--reload`: what an engine is asked, and what a follower says and keeps while the engine has not loaded its install.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::engine::{Engine, Product};
use crate::harness::model::{self, step_in};
use crate::harness::{Process, Site, eventually};

const PAUSE: &str = "/pause?mode=keep";

fn follow(site: &Site, engine: &Engine, flags: &str) -> Process {
    site.start(&format!("follow URL worker --listen 127.0.0.1:0 {} {flags}", engine.flag()))
}

#[test]
fn vllm_is_paused_reloaded_and_resumed() {
    let (site, engine) = (Site::directory(), Engine::start(Product::Vllm));
    site.push_models([1]);
    let follower = follow(&site, &engine, "");
    follower.await_log("has succeeded");
    assert_eq!(engine.inside().requests, [PAUSE, "/collective_rpc", "/update_weight_version", "/resume"]);
    site.push_models([2]);
    engine.await_serving(2);
    assert_eq!(engine.inside().version.as_deref(), Some("checkpoint-2"));
    site.await_model("worker", 2);
}

#[test]
fn a_refused_load_raises_the_alarm_is_tried_again_and_costs_the_engine_no_folder() {
    for product in [Product::Vllm, Product::Sglang] {
        let (site, engine) = (Site::directory(), Engine::start(product));
        site.push_models([1]);
        let follower = follow(&site, &engine, "--keep 1 --grace 0s");
        let metrics = || {
            ["installed_step", "loaded_step", "loaded", "hook_failing", "alarm"]
                .map(|name| follower.metric(name, ""))
        };
        follower.await_log("has succeeded");
        assert_eq!((metrics(), follower.probe("/loadedz")), ([1.0, 1.0, 1.0, 0.0, 0.0].map(Some), 200));
        engine.inside().refuses = vec![2, 3, 4];
        for step in 2..=4 {
            site.push_models([step]);
            follower.await_log(&format!("the hook for \"checkpoint-{step}\" failed"));
        }
        eventually("those between are pruned", || !site.dir("worker").has("checkpoint-3"));
        assert_eq!(metrics(), [4.0, 1.0, 0.0, 1.0, 1.0].map(Some));
        assert_eq!(["/readyz", "/loadedz", "/livez"].map(|path| follower.probe(path)), [200, 503, 200]);
        follower.said("CUDA out of memory");
        engine.await_serving(1);
        // What the engine serves outlives the follower that told it.
        drop(follower);
        let follower = follow(&site, &engine, "--keep 1 --grace 0s");
        follower.await_log("the hook for \"checkpoint-4\" failed");
        assert_eq!(step_in(&site.dir("worker").path("checkpoint-1")), Some(1));
        engine.inside().refuses.clear();
        follower.await_log("has succeeded");
        assert_eq!((follower.metric("alarm", ""), follower.probe("/loadedz")), (Some(0.0), 200));
        eventually("the first is pruned", || !site.dir("worker").has("checkpoint-1"));
    }
}

#[test]
fn a_paused_engine_is_resumed_after_a_timeout_a_stop_and_a_kill() {
    let (site, engine) = (Site::in_process(), Engine::start(Product::Vllm));
    site.push_models([1]);
    engine.inside().hangs = true;
    let follower = follow(&site, &engine, "--hook-timeout 1s");
    follower.await_log("raise --hook-timeout");
    assert_eq!(engine.inside().requests[..3], [PAUSE, "/collective_rpc", "/resume"]);
    follower.terminate();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        engine.inside().requests.clear();
        let mut follower = follow(&site, &engine, "");
        engine.await_requests("/collective_rpc", 1);
        follower.signal(signal);
        follower.code();
        assert_eq!(engine.inside().is_paused, signal == Signal::SIGKILL);
    }
    // With no tag it has nothing to install, and must still resume.
    let _follower = follow(&site, &engine, "--tag prod");
    eventually("the engine is resumed", || !engine.inside().is_paused);
}

#[test]
fn the_token_comes_from_the_environment_or_a_file_and_is_never_shown() {
    let (site, engine) = (Site::directory(), Engine::start(Product::Sglang));
    site.push_models([1]);
    engine.inside().token = Some("first-secret".into());
    follow(&site, &engine, "").await_log("answered 401").said("CKPT_SYNC_HOOK_TOKEN");
    let mut command = site.command(&format!("follow URL worker {}", engine.flag()));
    command.env("CKPT_SYNC_HOOK_TOKEN", "first-secret");
    Process::start(command).await_log("has succeeded");

    site.dir("").write("token", "\u{feff}first-secret\r\n");
    let follower = follow(&site, &engine, "--hook-token-file token --name worker");
    follower.await_log("has succeeded");
    engine.inside().token = Some("second-secret".into());
    site.push_models([2]);
    follower.await_log("answered 401");
    site.dir("").write("token", "second-secret");
    engine.await_serving(2);
    assert!(!follower.terminate().log().contains("-secret"));
    assert_eq!(site.dir("").files_holding("-secret"), [site.dir("").path("token")]);

    site.dir("").write("token", "Bearer second-secret\n");
    follow(&site, &engine, "--hook-token-file token").exits(2).said("without the word Bearer");
    follow(&site, &engine, "--hook-token-file absent").exits(2).said("absent");
}

#[test]
fn vllm_without_its_routes_is_told_from_one_that_has_yet_to_start() {
    let (site, engine) = (Site::directory(), Engine::start(Product::VllmWithoutDevMode));
    site.push_models([1]);
    follow(&site, &engine, "").await_log("VLLM_SERVER_DEV_MODE=1");
    let follower =
        site.start("follow URL other --reload vllm=http://127.0.0.1:1 --listen 127.0.0.1:0").ready();
    follower.await_log("waiting for the server");
    assert_eq!((follower.metric("alarm", ""), follower.probe("/loadedz")), (Some(0.0), 503));
}

#[test]
fn a_list_of_requests_reloads_an_engine_that_we_do_not_know() {
    let (site, engine) = (Site::directory(), Engine::start(Product::Vllm));
    site.push_models([1]);
    let at = |path: &str| format!("http://{}{path}", engine.address);
    let requests = json!([
        { "url": at("/resume"), "always": true },
        { "url": at(PAUSE), "headers": { "authorization": "Bearer own" } },
        { "url": at("/collective_rpc?of={name}"), "body": { "method": "reload_weights", "kwargs": { "weights_path": "{path}" } } },
        { "url": at("/update_weight_version"), "body": { "new_version": "v{step}" }, "expect": { "new_version": "v1" } },
    ]);
    site.dir("").write(
        "sidecar.yaml",
        format!("syncs:\n- follow: worker\n  url: {}\n  reload: {requests}\n", site.url),
    );
    let follower = site.start("run --keep 1 --grace 0s");
    follower.await_log("has succeeded");
    assert_eq!(
        engine.inside().requests,
        [PAUSE, "/collective_rpc?of=checkpoint-1", "/update_weight_version", "/resume"]
    );
    site.push_models([2]);
    follower.await_log("without \"new_version\": \"v1\"");
    // The engine has taken that one before the request that failed, so it stays.
    engine.inside().refuses = vec![3, 4];
    for step in 3..=4 {
        site.push_models([step]);
        follower.await_log(&format!("the hook for \"checkpoint-{step}\" failed"));
    }
    eventually("the one between is pruned", || !site.dir("worker").has("checkpoint-3"));
    assert_eq!(step_in(&site.dir("worker").path("checkpoint-2")), Some(2));
}

#[test]
fn no_folder_changes_under_an_engine_when_its_name_is_saved_again_or_the_run_goes_back() {
    let (site, engine) = (Site::directory(), Engine::start(Product::Sglang));
    site.push_models(1..=2);
    let follower = follow(&site, &engine, "--grace 0s");
    engine.await_serving(2);
    engine.inside().refuses = vec![1, 2, 7];
    site.dir("trainer").write("checkpoint-2/extra.safetensors", model::shard(2, 0, 100));
    site.run("push trainer URL");
    eventually("it is installed", || site.dir("worker").has("current/extra.safetensors"));
    assert!(!site.dir("worker").has("checkpoint-2/extra.safetensors"));
    model::save_as(&site.dir("trainer"), "checkpoint-2", 7, model::SMALL);
    site.run("push trainer URL");
    site.await_model("worker", 7);
    follower.await_log("CUDA out of memory");
    site.run("rollback URL checkpoint-1");
    follower.await_log("the hook for \"checkpoint-1\" failed");
    assert_eq!(step_in(&site.dir("worker").path("checkpoint-2")), Some(2));
    engine.inside().refuses.clear();
    engine.await_serving(1);
    let folders =
        || site.dir("worker").names().into_iter().filter(|name| !name.contains('/')).collect::<Vec<_>>();
    eventually("the others are gone", || folders() == ["checkpoint-1", "current"]);
}

#[test]
fn a_load_that_outlasts_its_timeout_may_have_ended_so_its_folder_stays() {
    let site = Site::directory();
    site.dir("").write("hook", "case $CKPT_SYNC_INSTALLED_STEP in 1) ;; 2|3) sleep 100;; *) false; esac");
    site.dir("").set_mode("hook", 0o755);
    let follower =
        site.start("follow URL worker --keep 1 --grace 0s --hook-command ./hook --hook-timeout 1s");
    for step in 1..=5 {
        site.push_models([step]);
        follower.await_log(&format!("the hook for \"checkpoint-{step}\""));
    }
    eventually("the refused one is pruned", || !site.dir("worker").has("checkpoint-4"));
    assert!(
        (1..=3).all(|step| step_in(&site.dir("worker").path(&format!("checkpoint-{step}"))) == Some(step))
    );
}

#[test]
fn a_follower_that_is_killed_as_it_starts_still_keeps_the_engines_folder() {
    let (site, engine) = (Site::directory(), Engine::start(Product::Sglang));
    site.push_models([1]);
    follow(&site, &engine, "").await_log("has succeeded");
    let is_installing = || site.dir("worker").text(".ckpt-sync/state.json").contains("installing_since");
    eventually("a kill meets its install", || {
        let follower = follow(&site, &engine, "");
        while !is_installing() && !follower.log().contains("INFO ready") {}
        drop(follower);
        is_installing()
    });
    engine.inside().refuses = vec![2];
    site.push_models([2]);
    follow(&site, &engine, "").await_log("the hook for \"checkpoint-2\" failed");
    assert_eq!(step_in(&site.dir("worker").path("checkpoint-1")), Some(1));
}
