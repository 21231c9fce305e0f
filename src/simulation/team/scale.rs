//! Counts the requests of a job with default settings, on a store that never fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{job, node};
use crate::config::{Place, Settings};
use crate::model::head::Head;
use crate::model::{document, keys};
use crate::simulation::process::Machine;
use crate::simulation::schedule;
use crate::simulation::trainer::write;
use crate::simulation::world::World;

/// What S3 promises for each prefix, in requests a second.
const READ_RATE: u64 = 5500;
const WRITE_RATE: u64 = 3500;
const IDLE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
struct Traffic {
    /// From the save to the end of the commit, by verb, without the polls of head.
    commit: BTreeMap<&'static str, u64>,
    #[expect(dead_code, reason = "it is printed")]
    commit_took: Duration,
    /// In the busiest second of an idle stretch.
    idle_reads: u64,
    idle_writes: u64,
}

async fn measure(world: &Arc<World>, nodes: u32) -> Traffic {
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
    let saved = Instant::now();
    for rank in (0..nodes).rev() {
        job::share(rank, 1, 0).iter().for_each(|(path, bytes)| write(world, &dir(rank).join(path), bytes));
    }
    while world.store.peek(keys::READY).is_none() || world.store.peek(keys::LOCK).is_some() {
        assert!(saved.elapsed() < Duration::from_secs(120), "nothing was committed");
        sleep(Duration::from_millis(100)).await;
    }
    let committed = Instant::now();
    let head: Head = document::decode(&world.store.peek(keys::HEAD).unwrap(), "head").unwrap();
    assert_eq!(head.newest.unwrap().files, 2 * u64::from(nodes) + 4);
    sleep(IDLE).await;

    let (mut traffic, mut seconds) =
        (Traffic { commit_took: committed - saved, ..Traffic::default() }, BTreeMap::new());
    for (sent, verb, is_for_head) in world.facts.lock().requests.iter().filter(|(sent, ..)| *sent >= saved) {
        if *sent >= committed {
            // S3 prices a listing as a write, and names no rate for it.
            *seconds.entry(((*sent - committed).as_secs(), matches!(*verb, "GET" | "HEAD"))).or_default() +=
                1;
        } else if !(*is_for_head && *verb == "GET") {
            *traffic.commit.entry(verb).or_default() += 1;
        }
    }
    let busiest =
        |reads| seconds.iter().filter(|((_, is_read), _)| *is_read == reads).map(|(_, count)| *count).max();
    (traffic.idle_reads, traffic.idle_writes) = (busiest(true).unwrap(), busiest(false).unwrap());
    traffic
}

#[test]
fn requests_grow_linearly_up_to_1024_nodes_and_idle_traffic_is_within_the_rates_of_s3() {
    crate::daemon::raise_descriptor_limit();
    let per_node = [16, 128, 1024].map(|nodes| {
        let mut traffic = Traffic::default();
        let create = |root: &_| World { is_checked: false, ..schedule::create(root, false) };
        let calm = async |world: &Arc<World>| {
            world.facts.lock().fault_rate = 0.0;
            traffic = measure(world, nodes).await;
        };
        schedule::stage(0, create, calm);
        let requests: u64 = traffic.commit.values().sum();
        println!("{nodes} nodes: {requests} requests, {traffic:?}");
        assert!(traffic.idle_reads < READ_RATE / 2 && traffic.idle_writes < WRITE_RATE / 2);
        requests as f64 / f64::from(nodes)
    });
    assert!(per_node.is_sorted_by(|fewer, more| *more <= fewer * 1.1), "{per_node:?} requests a node");
}
