//! A follower beside an inference server: patterns, the link and the hooks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::weights::{suited_to, torch};
use crate::harness::{Process, Site, eventually};

fn push(site: &Site, step: u64) {
    for name in
        ["config.json", "model.safetensors", "optimizer.pt", "shards/optimizer.pt", "trainer_state.json"]
    {
        site.dir("trainer").write(&format!("checkpoint-{step}/{name}"), suited_to(name, step));
    }
    site.run("push trainer URL");
}

fn link(site: &Site, path: &str) -> Option<String> {
    Some(std::fs::read_link(site.dir("").path(path)).ok()?.to_str()?.into())
}

fn with_hook(site: &Site, line: &str, hook: &str) -> Command {
    let mut command = site.command(line);
    command.args(["--hook-command", hook]);
    command
}

#[test]
fn patterns_leave_optimizer_state_in_the_bucket() {
    let site = Site::in_process();
    push(&site, 2);
    site.run("pull URL a --exclude optimizer.* --exclude trainer_state.json");
    site.run("pull URL b --include *.{safetensors,pt},config.json --exclude *.pt");
    site.dir("").write(
        "sidecar.yaml",
        format!("syncs:\n- follow: c\n  url: {}\n  include: [config.json, '*.safetensors']\n", site.url),
    );
    site.run("run -- $BINARY wait c --timeout 0s");
    for dir in ["a", "b", "c"] {
        assert_eq!(
            site.dir(dir).names(),
            ["checkpoint-2", "checkpoint-2/config.json", "checkpoint-2/model.safetensors"]
        );
    }
    assert_eq!(site.proxy().count(|seen| seen.is("GET", "optimizer.pt")), 0);
    site.fails("follow URL d --include *.gguf", 2).said("check --include");
}

#[test]
fn the_link_always_leads_to_a_whole_checkpoint_also_through_a_rollback() {
    let site = Site::directory();
    push(&site, 2);
    let _follower = site.start("follow URL worker --link current --keep 1 --grace 0s").ready();
    let leads_to = |name: &str| {
        eventually(name, || {
            let target = link(&site, "worker/current").unwrap();
            let is_whole = site.dir("worker").has(&format!("{target}/trainer_state.json"));
            assert!(is_whole || link(&site, "worker/current").unwrap() != target);
            target == name
        })
    };
    leads_to("checkpoint-2");
    push(&site, 4);
    leads_to("checkpoint-4");
    site.run("rollback URL checkpoint-2");
    leads_to("checkpoint-2");
    site.run(&format!("pull URL other --link {}/serve/model", site.root.path().display()));
    assert_eq!(link(&site, "serve/model").unwrap(), "../other/checkpoint-2");
    site.dir("taken").write("current", "the user's");
    site.fails("pull URL taken --link current", 2).said("is no symlink");
    assert_eq!(site.dir("taken").text("current"), "the user's");
}

#[test]
fn with_a_link_each_snapshot_gets_a_folder_of_its_own() {
    let site = Site::directory();
    let (trainer, worker) = (site.dir("trainer"), site.dir("worker"));
    let _follower = site.start("follow URL worker --link current --keep 2 --grace 0s");
    for step in 1..=3 {
        trainer.write("ckpt.pt", torch(step));
        trainer.write("large.bin", vec![step as u8; 2000]);
        site.run("push trainer URL");
        eventually("the link moves", || worker.read("current/ckpt.pt") == Some(torch(step)));
        assert_eq!(worker.read("current/large.bin"), trainer.read("large.bin"));
    }
    eventually("two versions are left", || {
        worker.names().iter().filter(|name| name.ends_with("ckpt.pt")).count() == 2
    });
}

#[test]
fn a_hook_gets_a_hostile_name_as_text_and_the_exit_waits_for_it() {
    let site = Site::directory();
    let name = "$(touch owned); `touch owned` '\"-2";
    site.dir("trainer").write(&format!("{name}/__0_0.distcp"), "shard");
    site.dir("trainer").write(&format!("{name}/.metadata"), "index");
    site.run("publish trainer URL -- true");
    let hook = r#"sleep 0.2; test -f "$CKPT_SYNC_INSTALLED_PATH/.metadata" && echo "$CKPT_SYNC_INSTALLED_STEP $CKPT_SYNC_INSTALLED_NAME" | tee seen"#;
    let follower = Process::start(with_hook(&site, "follow URL worker --exit-on-finished", hook)).exits(0);
    assert_eq!((site.dir("").text("seen"), follower.out()), (format!("2 {name}\n"), String::new()));
    assert!(!site.dir("").has("owned"));
}

#[test]
fn hooks_run_one_at_a_time_protect_their_checkpoint_and_skip_to_the_newest() {
    let site = Site::directory();
    let (top, worker) = (site.dir(""), site.dir("worker"));
    push(&site, 2);
    let hook = "echo $CKPT_SYNC_INSTALLED_STEP >> begun; until test -f go; do sleep 0.05; done; test $CKPT_SYNC_INSTALLED_STEP != 2";
    let follower = Process::start(with_hook(&site, "follow URL worker --keep 1 --grace 0s", hook)).ready();
    eventually("the hook begins", || top.has("begun"));
    for step in [4, 6] {
        push(&site, step);
        follower.await_log(&format!("installed \"checkpoint-{step}\""));
    }
    eventually("the one between is pruned", || !worker.has("checkpoint-4"));
    assert!(worker.has("checkpoint-2/model.safetensors"));
    assert_eq!(top.text("begun"), "2\n");
    top.write("go", "");
    follower.await_log("the hook for \"checkpoint-6\" has succeeded");
    assert_eq!(top.text("begun"), "2\n6\n");
    eventually("the first is pruned", || !worker.has("checkpoint-2"));
    follower.terminate();
}

#[test]
fn a_hook_that_hangs_is_killed_with_its_children_and_tried_again() {
    let site = Site::directory();
    push(&site, 2);
    let hook = "test -f child && exit 0; sleep 1000 & echo $! > child; wait";
    let follower = Process::start(with_hook(&site, "follow URL worker --hook-timeout 1s", hook));
    follower.await_log("has succeeded").said("raise --hook-timeout");
    let stat = format!("/proc/{}/stat", site.dir("").text("child").trim());
    eventually("the child is dead", || {
        std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z"))
    });
}

/// Answers one request, and returns its first line and its body.
fn answer(server: &TcpListener, status: u16) -> (String, Value) {
    let mut accepted = None;
    eventually("a request comes", || {
        accepted = server.accept().ok();
        accepted.is_some()
    });
    let mut stream = BufReader::new(accepted.unwrap().0);
    let head: Vec<_> =
        stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    write!(stream.get_mut(), "HTTP/1.1 {status} Whatever\r\ncontent-length: 4\r\n\r\nbusy").unwrap();
    (head[0].clone(), serde_json::from_slice(&body).unwrap())
}

#[test]
fn the_http_hook_posts_json_until_it_is_taken() {
    let site = Site::directory();
    push(&site, 2);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let (address, path) = (server.local_addr().unwrap(), site.dir("w\"{name}").path("checkpoint-2"));
    let follower =
        site.start(&format!("follow URL w\"{{name}} --hook-url http://{address}/reload?token=secret"));
    let expected = json!({ "name": "checkpoint-2", "path": path, "step": 2, "commit": site.listed("id")[0] });
    for status in [503, 200] {
        assert_eq!(answer(&server, status), ("POST /reload?token=secret HTTP/1.1".into(), expected.clone()));
    }
    assert!(!follower.await_log("has succeeded").said("answered 503").log().contains("secret"));
    follower.terminate();

    let body = "  hook_body:\n    model_path: '{path}'\n    extra: ['{step}', 'v{step}', '{other}']\n";
    let yaml =
        format!("syncs:\n- follow: w\"{{name}}\n  url: {}\n  hook_url: http://{address}/\n{body}", site.url);
    site.dir("").write("sidecar.yaml", yaml);
    let _follower = site.start("run");
    assert_eq!(answer(&server, 200).1, json!({ "model_path": path, "extra": [2, "v2", "{other}"] }));
}
