//! Counts the requests of a job and its followers with default settings, on a store that never fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{job, node};
use crate::config::pattern::Patterns;
use crate::config::{Direction, Place, Settings};
use crate::disk::state_dir::StateDir;
use crate::model::head::Head;
use crate::model::{document, keys};
use crate::session::{self, Lifecycle};
use crate::simulation::process::{self, Machine, Process};
use crate::simulation::trainer::write;
use crate::simulation::world::{CountedRequest, World, up_to};
use crate::simulation::{schedule, setting};

/// What S3 promises for each prefix, in requests a second.
const READ_RATE: u64 = 5500;
const WRITE_RATE: u64 = 3500;
/// S3 Standard's list prices in us-east-1, in dollars for one request. A DELETE is free.
const READ_PRICE: f64 = 0.0004 / 1000.0;
const WRITE_PRICE: f64 = 0.005 / 1000.0;
/// One `side_interval`.
const IDLE: Duration = Duration::from_secs(30);

/// The requests of one stretch of time.
#[derive(Debug, Default)]
struct Traffic {
    seconds: f64,
    /// By verb, without the polls of head.
    requests: BTreeMap<&'static str, u64>,
    /// In the busiest second.
    reads: u64,
    writes: u64,
    listings_by_followers: usize,
    bytes_read: u64,
    bytes_written: u64,
    dollars: f64,
}

impl Traffic {
    /// Takes all that has been counted `since` the last call.
    fn take(world: &World, since: Instant) -> Self {
        let mut facts = world.facts.lock();
        let (sent, (bytes_read, bytes_written)) =
            (std::mem::take(&mut facts.requests), std::mem::take(&mut facts.bytes));
        let (mut requests, mut seconds) = (BTreeMap::new(), BTreeMap::<_, u64>::new());
        for request in &sent {
            *seconds.entry(((request.sent - since).as_secs(), request.is_read())).or_default() += 1;
            if !(request.is_for_head && request.is_read()) {
                *requests.entry(request.verb).or_default() += 1;
            }
        }
        let busiest = |reads| {
            seconds.iter().filter(|((_, is_read), _)| *is_read == reads).map(|(_, count)| *count).max()
        };
        let price = |request: &CountedRequest| match request.verb {
            "DELETE" => 0.0,
            _ if request.is_read() => READ_PRICE,
            _ => WRITE_PRICE,
        };
        Self {
            seconds: since.elapsed().as_secs_f64(),
            requests,
            reads: busiest(true).unwrap_or(0),
            writes: busiest(false).unwrap_or(0),
            listings_by_followers: sent
                .iter()
                .filter(|sent| sent.is_from_follower && sent.verb == "LIST")
                .count(),
            bytes_read,
            bytes_written,
            dollars: sent.iter().map(price).sum(),
        }
    }
}

/// It takes the weights, and no node's optimizer.
fn follower(world: &Arc<World>, number: u64, poll: Duration) -> Process {
    let exclude = Patterns::parse("optimizer_*\nrng_state_*").unwrap();
    let dir = world.root.join(format!("worker{number}"));
    Process::spawn(
        world,
        "follower",
        Settings { poll, exclude, ..Settings::standard(&[]) },
        async move |repo, _, _| {
            sleep(up_to(5000)).await;
            let spec = process::spec(&repo, Direction::Follow, &dir);
            let life = Lifecycle::new(&repo.settings, std::slice::from_ref(&spec), false);
            Box::pin(session::follow(&life, 0, &repo, &Arc::new(StateDir::open(&spec)?), |_| ())).await
        },
    )
}

/// From the save until it is committed and every follower has it.
async fn save(world: &World, step: u64, nodes: u32, followers: u64) -> Traffic {
    let saved = Instant::now();
    for rank in (0..nodes).rev() {
        let dir = world.root.join(format!("node{rank}"));
        job::share(rank, step, 0).iter().for_each(|(path, bytes)| write(world, &dir.join(path), bytes));
    }
    let has_it =
        |number| world.root.join(format!("worker{number}/checkpoint-{step}/model.safetensors")).exists();
    while world.store.peek(keys::READY).is_none()
        || world.store.peek(keys::LOCK).is_some()
        || !(0..followers).all(has_it)
    {
        assert!(saved.elapsed() < Duration::from_secs(120), "the save has not arrived");
        sleep(Duration::from_millis(100)).await;
    }
    let head: Head = document::decode(&world.store.peek(keys::HEAD).unwrap(), "head").unwrap();
    assert_eq!(head.newest.unwrap().files, 2 * u64::from(nodes) + 4);
    Traffic::take(world, saved)
}

/// One save, and then a time in which all are idle.
async fn measure(world: &Arc<World>, nodes: u32, followers: u64, poll: Duration) -> (Traffic, Traffic) {
    let dir = |rank: u32| world.root.join(format!("node{rank}"));
    let start = |rank| {
        let settings =
            Settings { place: Some(Place { nodes, rank, savers: nodes }), ..Settings::standard(&[]) };
        // A file event would show node 0 the save at once.
        let scan = if rank == 0 { Duration::from_millis(100) } else { settings.scan };
        node::publisher(
            world,
            &Machine { dir: dir(rank), boots: 0, publisher: None, trainer: None },
            Settings { scan, ..settings },
        )
    };
    let publishers: Vec<_> = (0..nodes).map(start).collect();
    for publisher in &publishers {
        publisher.ready.notified().await;
    }
    let _followers: Vec<_> = (0..followers).map(|number| follower(world, number, poll)).collect();
    sleep(Duration::from_secs(if followers > 0 { 6 } else { 0 })).await;
    Traffic::take(world, world.started);

    let mut commit = save(world, 1, nodes, followers).await;
    if followers > 0 {
        // A follower's start ends with one listing, which no later save has.
        println!("the first save: {commit:?}");
        let committed = Instant::now();
        sleep(Duration::from_secs(10)).await;
        Traffic::take(world, committed);
        commit = save(world, 2, nodes, followers).await;
    }
    let at_rest = Instant::now();
    sleep(if followers > 0 { IDLE } else { IDLE / 3 }).await;
    (commit, Traffic::take(world, at_rest))
}

fn run(nodes: u32, followers: u64, poll: Duration) -> (Traffic, Traffic) {
    crate::daemon::raise_descriptor_limit();
    let mut measured = Default::default();
    schedule::count(async |world| measured = measure(world, nodes, followers, poll).await);
    let (commit, idle): &(Traffic, Traffic) = &measured;
    let day = 86_400.0 / idle.seconds;
    println!("{nodes} nodes, {followers} followers\n  one save: {commit:?}\n  idle: {idle:?}");
    let gigabytes = (idle.bytes_read + idle.bytes_written) as f64 * day / 1e9;
    println!("  an idle day: ${:.2} and {gigabytes:.1} GB", idle.dollars * day);
    println!("  bodies of one save: {} bytes", commit.bytes_read + commit.bytes_written);
    measured
}

#[test]
fn requests_grow_linearly_up_to_1024_nodes_and_idle_traffic_is_within_the_rates_of_s3() {
    let per_node = [16, 128, 1024].map(|nodes| {
        let (commit, idle) = run(nodes, 0, Duration::ZERO);
        assert!(idle.reads < READ_RATE / 2 && idle.writes < WRITE_RATE / 2);
        commit.requests.values().sum::<u64>() as f64 / f64::from(nodes)
    });
    assert!(per_node.is_sorted_by(|fewer, more| *more <= fewer * 1.1), "{per_node:?} requests a node");
}

/// `NODES`, `FOLLOWERS` and `POLL_MS` make it a plan for any fleet.
#[test]
fn an_idle_fleet_lists_nothing_and_each_follower_reads_once_in_a_poll() {
    let (nodes, followers) = (setting("NODES", 16), setting("FOLLOWERS", 40));
    let poll = Duration::from_millis(setting("POLL_MS", 500));
    let (save, idle) = run(nodes as u32, followers, poll);
    assert_eq!((save.listings_by_followers, idle.listings_by_followers), (0, 0));
    let polls = followers * 1000u64.div_ceil(poll.as_millis() as u64);
    assert!(idle.reads <= polls + followers / 2 + 3 * nodes, "{} reads in a second", idle.reads);
}
