//! `--cache` through a real nginx, in front of a private bucket on MinIO.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;

use crate::harness::nginx::Nginx;
use crate::harness::proxy::Seen;
use crate::harness::{MIB, Process, Site, model};

/// Each shard has two blocks.
const SHARD: usize = 6 * MIB;

fn start() -> (Site, Nginx) {
    let site = Site::minio();
    model::save_as(&site.dir("trainer"), "checkpoint-1", 1, SHARD);
    site.run("push trainer URL");
    site.proxy().take();
    let nginx = Nginx::before(&site.proxy().endpoint());
    (site, nginx)
}

fn is_block(seen: &Seen) -> bool {
    seen.is("GET", ".safetensors") && seen.headers["range"] != "bytes=0-0"
}

#[track_caller]
fn pull(site: &Site, dir: &str, flags: &str) -> Process {
    let pull = site.run(&format!("pull URL {dir} {flags}"));
    assert_eq!(model::step_in(&site.dir(dir).path("checkpoint-1")), Some(1));
    pull
}

/// The status of the reply.
fn ask(nginx: &Nginx, host: &str, request: &str, range: &str) -> u16 {
    let mut stream = TcpStream::connect(nginx.address.strip_prefix("http://").unwrap()).unwrap();
    write!(stream, "{request} HTTP/1.1\r\nHost: {host}\r\nRange: {range}\r\nConnection: close\r\n\r\n")
        .unwrap();
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).unwrap();
    String::from_utf8_lossy(&reply[9..12]).parse().unwrap()
}

#[test]
#[ignore = "needs MinIO and nginx"]
fn a_fleet_reads_each_block_from_the_bucket_once_and_gets_a_save_that_is_made_again() {
    let (site, nginx) = start();
    let follow = |number| {
        site.start(&format!(
            "follow URL w{number} --link current --listen 127.0.0.1:0 --cache {}",
            nginx.address
        ))
    };
    let followers = [0, 1, 2, 3].map(follow);
    (0..4).for_each(|number| site.await_model(&format!("w{number}"), 1));
    assert_eq!(site.proxy().count(is_block), 4);

    model::save_as(&site.dir("trainer"), "checkpoint-1", 2, SHARD);
    site.run("push trainer URL");
    (0..4).for_each(|number| site.await_model(&format!("w{number}"), 2));
    for follower in followers {
        assert_eq!(follower.metric("cache_failures_total", ""), Some(0.0));
        assert!(follower.metric("cached_bytes_total", "").unwrap() >= 4.0 * SHARD as f64);
    }
}

#[test]
#[ignore = "needs MinIO and nginx"]
fn the_cache_gives_a_block_only_to_a_request_that_the_store_would_answer() {
    let (site, nginx) = start();
    pull(&site, "worker", &format!("--cache {}", nginx.address));
    let seen = site.proxy().take().into_iter().find(is_block).unwrap();
    let header = |name| seen.headers[name].to_str().unwrap();
    let (path, query) = (format!("/{}/{}", site.server().bucket, seen.key), &seen.query);
    let status = |request: String| ask(&nginx, header("host"), &request, header("range"));
    assert_eq!(status(format!("GET {path}?{query}")), 206);
    assert_eq!(site.proxy().count(is_block), 0, "the block is not in the cache");

    let unsigned = query.split("&X-Amz-").next().unwrap();
    let (before, signature) = query.split_once("X-Amz-Signature=").unwrap();
    let forged = format!("{before}X-Amz-Signature={}{}", "0".repeat(64), &signature[64..]);
    let refused = [
        format!("GET {path}?{unsigned}"),
        format!("GET {path}?{forged}"),
        format!("GET {path}?{query}&tagging"),
        format!("GET {path}"),
        format!("PUT {path}?{query}"),
        "GET /.may-read".into(),
    ];
    assert_eq!(refused.map(status), [403, 403, 400, 400, 405, 404]);
    assert!(!nginx.process.log().contains("X-Amz-"));
}

#[test]
#[ignore = "needs MinIO and nginx"]
fn a_cache_that_is_wrong_or_hangs_or_is_down_costs_only_time() {
    let (site, nginx) = start();
    let flags = format!("--cache {} --stall-timeout 3s", nginx.address);
    pull(&site, "first", &format!("--cache {}", nginx.address));
    let stored = walkdir::WalkDir::new(nginx.home.path().join("blocks")).into_iter().flatten();
    for block in stored.filter(|entry| entry.metadata().unwrap().len() > MIB as u64) {
        let file = std::fs::File::options().write(true).open(block.path()).unwrap();
        file.write_all_at(b"spoiled", MIB as u64 / 2).unwrap();
    }
    pull(&site, "wrong", &format!("--cache {}", nginx.address))
        .said("it sent other bytes than the manifest has");
    nginx.process.signal(Signal::SIGSTOP);
    pull(&site, "hung", &flags).said("for one block");
    drop(nginx);
    pull(&site, "down", "--cache http://127.0.0.1:1")
        .said("since the cache at http://127.0.0.1:1/ has failed");
}

#[test]
fn a_server_that_sends_too_much_or_too_little_spoils_nothing() {
    let site = Site::in_process();
    model::save_as(&site.dir("trainer"), "checkpoint-1", 1, SHARD);
    site.run("push trainer URL");
    for bytes in [10, 7 * MIB] {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let flags = format!("--cache http://{}", server.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in server.incoming().flatten() {
                let _ = stream.read(&mut [0; 4096]);
                let _ =
                    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {bytes}\r\n\r\n{}", "x".repeat(bytes));
            }
        });
        pull(&site, &format!("worker-{bytes}"), &flags).said("reading from the bucket");
    }
}

#[test]
fn an_address_with_a_path_is_refused() {
    Site::directory().fails("pull URL worker --cache http://cache/path", 2).said("http://cache:8080");
}
