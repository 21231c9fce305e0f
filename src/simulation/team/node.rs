//! One node of the job: a disk, a publisher, and a trainer that starts once the publisher is ready. A publisher
//! whose generation is over exits, where the daemon would restart its command.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use super::job::{self, Job, Trainer};
use crate::config::{Place, Restore, Settings};
use crate::disk::ledger::Ledger;
use crate::model::{document, keys};
use crate::simulation::process::{Machine, Process};
use crate::simulation::world::{World, one_in, up_to};

pub struct Node {
    pub machine: Machine,
    pub place: Place,
    restores_share: bool,
    lag: Duration,
}

pub fn publisher(world: &Arc<World>, machine: &Machine, settings: Settings) -> Process {
    Process::publisher(world, &format!("rank{}", settings.place.unwrap().rank), machine, settings, false)
}

impl Node {
    pub fn new(world: &Arc<World>, job: &Job, place: Place) -> Self {
        let machine = Machine::new(world, &format!("node{}-", place.rank));
        let lag = if one_in(3) { up_to(600) } else { Duration::ZERO };
        let mut node = Self { machine, place, restores_share: one_in(3) && !job.shuffles, lag };
        node.boot(world, job);
        node
    }

    pub fn generation(&self) -> Option<String> {
        generation_of(&self.machine.dir)
    }

    /// In the same boot, as a sidecar beside a running trainer would.
    pub fn start_publisher(&mut self, world: &Arc<World>) {
        let settings = Settings {
            place: Some(self.place),
            restore: if self.restores_share { Restore::Share } else { Restore::Whole },
            ..world.settings.clone()
        };
        let publisher = publisher(world, &self.machine, settings);
        *publisher.link.lag.lock() = self.lag;
        self.machine.publisher = Some(publisher);
    }

    pub fn boot(&mut self, world: &Arc<World>, job: &Job) {
        self.machine.boots += 1;
        self.start_publisher(world);
        let ready = self.machine.publisher.as_ref().unwrap().ready.clone();
        let (world, job, dir, place, restores_share) =
            (world.clone(), job.clone(), self.machine.dir.clone(), self.place, self.restores_share);
        self.machine.trainer = Some(AbortOnDropHandle::new(spawn_local(async move {
            ready.notified().await;
            let generation = generation_of(&dir).unwrap();
            let base = {
                let facts = world.facts.lock();
                let commit = facts.memo.bases[&generation].as_ref();
                let version = commit.and_then(|commit| facts.memo.version_of(commit));
                version.and_then(|version| {
                    Some(job.as_written_on(place, version, facts.saves[version].clone()?))
                })
            };
            world.note(format_args!(
                "node {} is ready with {:?}",
                place.rank,
                base.as_ref().map(|save| &save.name)
            ));
            world.require(job::check_resume(&dir, place, restores_share, base.as_ref()));
            if restores_share && base.is_some() {
                world.count("share restored");
            }
            let place = Place { rank: job.rank_on(place, &generation), ..place };
            Trainer { world, job, dir, place, generation, base: base.map_or(0, |save| save.number) }
                .run()
                .await;
        })));
    }
}

fn generation_of(dir: &std::path::Path) -> Option<String> {
    let bytes = std::fs::read(dir.join(keys::PRIVATE).join("state.json")).ok()?;
    Some(document::decode::<Ledger>(&bytes, "the ledger").unwrap().membership?.generation)
}
