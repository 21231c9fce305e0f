//! One schedule of a job: disasters on any of its nodes, then calm, in which commits must keep coming and the
//! run must finish.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::job::Job;
use super::node::Node;
use crate::config::Place;
use crate::error::Kind;
use crate::simulation::checker::{STRANGER, ensure};
use crate::simulation::link::Health;
use crate::simulation::process::Process;
use crate::simulation::schedule::{self, RESTART, SECOND, TTL};
use crate::simulation::trainer::Style;
use crate::simulation::world::{Outcome, World, one_in, up_to};
use crate::store::{Condition, Payload, Store};

pub fn run(seed: u64) -> Outcome {
    let create = |root: &_| {
        schedule::perhaps_with_deltas(World {
            style: Style::Folder,
            is_foreign: false,
            ..schedule::create(root, false)
        })
    };
    schedule::stage(seed, create, direct)
}

struct Director {
    world: Arc<World>,
    job: Job,
    nodes: Vec<Node>,
    /// Nodes that have been replaced, and may still be running.
    deposed: Vec<Node>,
    follower: Option<Process>,
}

async fn direct(world: &Arc<World>) {
    world.store.put(STRANGER, Payload::from_bytes("not ours"), Condition::Always).await.unwrap();
    let mut job = Job::default();
    job.shuffles = one_in(2);
    let count = fastrand::u32(2..5);
    let savers = if one_in(5) { fastrand::u32(1..=count) } else { count };
    let nodes = (0..count).map(|rank| Node::new(world, &job, Place { nodes: count, rank, savers })).collect();
    let mut director = Director { world: world.clone(), job, nodes, deposed: Vec::new(), follower: None };
    for _ in 0..fastrand::u32(1..5) {
        director.pass(5 * SECOND + up_to(25_000)).await;
        director.strike().await;
    }
    director.finish().await;
}

impl Director {
    /// Lets time pass, and restarts what has ended, as an orchestrator would.
    async fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end && self.world.facts.lock().violation.is_none() {
            schedule::keep_following(&self.world, &mut self.follower).await;
            for rank in 0..self.nodes.len() {
                if self.nodes[rank].machine.publisher.as_ref().is_none_or(Process::is_over) && one_in(3) {
                    self.recover(rank).await;
                }
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn recover(&mut self, rank: usize) {
        let (world, node) = (&self.world, &mut self.nodes[rank]);
        let failure = node.machine.publisher.take().and_then(|mut publisher| publisher.failure());
        if let Some(error) =
            failure.as_ref().filter(|error| !matches!(error.kind, Kind::LeaseHeld | Kind::Superseded))
        {
            world.require(Err(format!("a publisher exited with: {error}")));
        }
        world.facts.lock().fuses.remove(&node.machine.dir);
        let may_rejoin = failure.as_ref().map_or(!one_in(3), |error| error.kind == Kind::LeaseHeld);
        if may_rejoin && node.machine.is_training(world) {
            world.count("sidecar restarted alone");
            sleep(RESTART).await;
            return node.start_publisher(world);
        }
        node.machine.power_off();
        sleep(RESTART).await;
        if one_in(3) {
            world.count("node replaced");
            *node = Node::new(world, &self.job, node.place);
            return;
        }
        node.boot(world, &self.job);
        if let Some(publisher) =
            node.machine.publisher.as_ref().filter(|_| one_in(8) && !world.facts.lock().is_calm)
        {
            world
                .facts
                .lock()
                .fuses
                .insert(node.machine.dir.clone(), (fastrand::u32(1..6), publisher.link.clone()));
        }
    }

    async fn strike(&mut self) {
        let (world, rank, soon) =
            (self.world.clone(), fastrand::usize(..self.nodes.len()), fastrand::u32(1..40));
        let Some(link) = self.nodes[rank].machine.publisher.as_ref().map(|publisher| publisher.link.clone())
        else {
            return;
        };
        match fastrand::u8(..15) {
            0..=2 => link.arm(soon, Health::Dead),
            3 => {
                if let Some(follower) = &self.follower {
                    world
                        .facts
                        .lock()
                        .fuses
                        .insert(world.worker(), (fastrand::u32(1..10), follower.link.clone()));
                }
            }
            4..=6 => {
                link.arm(soon, Health::Paused);
                let _ = timeout(20 * SECOND, link.until(|health| health != Health::Running)).await;
                if one_in(2) {
                    let next = Node::new(&world, &self.job, self.nodes[rank].place);
                    self.deposed.push(std::mem::replace(&mut self.nodes[rank], next));
                }
                self.pass(TTL + up_to(25_000)).await;
                link.set(Health::Running);
                self.pass(8 * SECOND).await;
                self.deposed.clear();
            }
            7 => {
                world.count("outage");
                world.facts.lock().outage_until = Some(Instant::now() + up_to(30_000));
            }
            8 | 9 => {
                world.count("trainer killed alone");
                self.nodes[rank].machine.stop_trainer();
                self.pass(up_to(15_000)).await;
                self.nodes[rank].machine.power_off();
            }
            10 => {
                if let Some(publisher) =
                    self.nodes[rank].machine.publisher.take().filter(|publisher| !publisher.is_over())
                {
                    publisher.terminate().await;
                }
            }
            11 => schedule::pin(&world).await,
            12 => self.follower.iter().for_each(|follower| follower.link.arm(soon, Health::Dead)),
            13 => {
                world.count("new pod beside the old");
                let next = Node::new(&world, &self.job, self.nodes[rank].place);
                std::mem::replace(&mut self.nodes[rank], next).machine.shut_down().await;
            }
            _ => {
                self.leader().machine.shut_down().await;
                schedule::roll_back(&world).await;
            }
        }
    }

    fn leader(&mut self) -> &mut Node {
        let rank = self.world.facts.lock().memo.head.team.as_ref().map_or(0, |team| team.leader);
        &mut self.nodes[rank as usize]
    }

    async fn pass_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        for _ in 0..400 {
            if holds(self) || self.world.facts.lock().violation.is_some() {
                break;
            }
            self.pass(SECOND).await;
        }
        self.world.require(ensure(holds(self), || format!("in the calm, it never came that {what}")));
    }

    async fn finish(mut self) {
        let world = self.world.clone();
        self.pass(5 * SECOND).await;
        let publishers = self.nodes.iter().filter_map(|node| node.machine.publisher.as_ref());
        publishers.chain(&self.follower).for_each(|process| process.link.set(Health::Running));
        world.calm();
        self.pass(20 * SECOND).await;
        world.note("calm");
        let sequence = world.facts.lock().memo.head.sequence;
        self.pass_until("all nodes train, and commits keep coming", |director| {
            let head = world.facts.lock().memo.head.clone();
            let generation = head.live_team().map(|team| team.generation.clone());
            let is_in = |node: &Node| node.machine.is_training(&world) && node.generation() == generation;
            head.sequence >= sequence + 2 && director.nodes.iter().all(is_in)
        })
        .await;
        world.facts.lock().wants_finish = true;
        self.pass_until("the run finishes", |_| world.has_finished()).await;
        self.leader().machine.shut_down().await;
        let generations = world.facts.lock().memo.bases.len() as u64;
        world.facts.lock().tally.insert("generation", generations);
        schedule::prune_and_check(&world).await;
    }
}
