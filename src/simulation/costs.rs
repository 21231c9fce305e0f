//! Counts what one publisher sends, on a store that never fails and takes the same time for every request.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::process::{self, Machine, Process};
use super::schedule;
use super::trainer::write;
use super::world::World;
use crate::config::{Direction, Settings};
use crate::disk::state_dir::StateDir;
use crate::model::head::Head;
use crate::model::{document, keys};
use crate::session;

/// Longer than any pause of a push, and short enough that no renewal of the lease falls into one.
const ROUND_TRIP: Duration = Duration::from_millis(200);

fn save(world: &World, step: u64, bytes: usize) {
    let dir = world.root.join("trainer");
    write(world, &dir.join(format!("{step}_Step-{step}.ckpt.index")), &[step as u8; 20]);
    write(world, &dir.join(format!("{step}_Step-{step}.ckpt.data")), &vec![step as u8; bytes]);
    write(world, &dir.join(".coach_checkpoint"), format!("{step}_Step-{step}.ckpt").as_bytes());
}

fn newest_step(world: &World) -> Option<u64> {
    document::decode::<Head>(&world.store.peek(keys::HEAD)?, "head").unwrap().newest?.step
}

/// In how many round trips it sends any request.
async fn push(world: &Arc<World>) -> usize {
    let (dir, settings) =
        (world.root.join("trainer"), Settings { part_size: Some(400), ..Settings::standard(&[]) });
    let mut push = Process::spawn(world, "push", settings, async move |repo, _, _| {
        let state = Arc::new(StateDir::open(&process::spec(&repo, Direction::Publish, &dir))?);
        Box::pin(session::push(&repo, &state, "boot".into(), pending())).await.map(drop)
    });
    *push.link.lag.lock() = ROUND_TRIP;
    while !push.is_over() {
        sleep(ROUND_TRIP).await;
    }
    assert!(push.failure().is_none());
    let requests = std::mem::take(&mut world.facts.lock().requests);
    let round = |sent| Duration::as_millis(&(sent - requests[0].sent)) / ROUND_TRIP.as_millis();
    requests.iter().map(|request| round(request.sent)).collect::<BTreeSet<_>>().len()
}

#[test]
fn a_push_takes_ten_round_trips_around_that_of_its_parts() {
    schedule::count(async |world| {
        for step in 1..=3 {
            save(world, step, 1000);
            let round_trips = push(world).await;
            assert!(
                newest_step(world) == Some(step) && round_trips <= 10 + 1,
                "push {step} took {round_trips}"
            );
        }
    });
}

/// The bytes and the requests of each of 64 commits that follow those which fill the catalog.
fn commit_costs(kept: u64, settings: Settings) -> (u64, u64) {
    const SAMPLE: u64 = 64;
    let mut costs = (0, 0);
    schedule::count(async |world| {
        let settings = Settings { scan: Duration::from_millis(200), grace: Some(Duration::ZERO), ..settings };
        let machine = Machine { dir: world.root.join("trainer"), boots: 0, publisher: None, trainer: None };
        let publisher = Process::publisher(world, "publisher", &machine, settings, false);
        publisher.ready.notified().await;
        for step in 1..=kept + SAMPLE {
            save(world, step, 20);
            while newest_step(world) != Some(step) {
                sleep(Duration::from_millis(500)).await;
            }
            for suffix in ["index", "data"] {
                let _ =
                    std::fs::remove_file(machine.dir.join(format!("{0}_Step-{0}.ckpt.{suffix}", step - 1)));
            }
            let mut facts = world.facts.lock();
            let ((read, written), requests) =
                (std::mem::take(&mut facts.bytes), std::mem::take(&mut facts.requests));
            if step > kept {
                costs = (costs.0 + read + written, costs.1 + requests.len() as u64);
            }
        }
    });
    println!("with {kept} kept: {} bytes and {} requests", costs.0 / SAMPLE, costs.1 / SAMPLE);
    costs
}

#[test]
fn a_commit_costs_about_the_same_however_many_are_kept() {
    let [few, many] = [10, 600]
        .map(|kept| commit_costs(kept, Settings { keep: Some(kept as usize), ..Settings::standard(&[]) }));
    assert!(many.0 < 2 * few.0 && many.1 <= few.1, "{many:?} against {few:?}");
}
