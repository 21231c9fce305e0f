//! One schedule of a generated trainer: a few lives, each from a restore to a death.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::future::pending;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::script::{Routine, Step};
use super::truth::Truth;
use crate::config::{Direction, Settings};
use crate::disk::state_dir::StateDir;
use crate::model::start::StartKind;
use crate::publish::Ending;
use crate::publish::phase::RunEnd;
use crate::session::{self, Control, Lifecycle};
use crate::simulation::process::{self, Machine, Process};
use crate::simulation::schedule::{self, RESTART};
use crate::simulation::trainer::{touch, write};
use crate::simulation::world::{Outcome, World, one_in, up_to};

/// How often head is checked, which bounds the error of each delay.
const CHECK_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Death {
    NodeLost,
    /// The launcher's exit says anything, whatever became of the save.
    Exit(Ending),
}

pub fn run(seed: u64) -> Outcome {
    let create = |root: &Path| World {
        settings: Settings::standard(&[]),
        is_checked: false,
        facts: Default::default(),
        ..schedule::create(root, false)
    };
    schedule::stage(seed, create, async |world| {
        let truth = RefCell::new(Truth::new(Routine::draw()));
        world.note(format_args!("{:?}", truth.borrow().routine));
        let watch = async {
            while world.facts.lock().violation.is_none() {
                world.require(truth.borrow_mut().check_commits(world));
                sleep(CHECK_PERIOD).await;
            }
        };
        tokio::select! {
            biased;
            () = watch => {}
            () = lives(world, &truth) => {}
        }
    })
}

async fn lives(world: &Arc<World>, truth: &RefCell<Truth>) {
    let (mut machine, has_command, count) = (Machine::new(world, "node"), !one_in(3), fastrand::u32(1..4));
    for life in 0..=count {
        let (ending, is_new_node) = (Rc::new(Cell::new(RunEnd::Stopped)), machine.boots == 0);
        machine.boots += 1;
        let mut publisher = publisher(world, &machine, has_command, ending.clone());
        let ready = publisher.ready.clone();
        while tokio::time::timeout(CHECK_PERIOD, ready.notified()).await.is_err() {
            if publisher.is_over() {
                return world.require(Err(format!("the start failed: {:?}", publisher.failure())));
            }
        }
        if life > 0 {
            world.count(if is_new_node { "resume on a new node" } else { "resume on the same disk" });
        }
        let resumed = truth.borrow().check_resume(world, &machine.dir, is_new_node);
        world.note(format_args!("it resumes from {resumed:?}"));
        let (Ok(Some(number)), true) = (&resumed, life < count) else {
            return world.require(resumed.map(drop));
        };
        let first = truth.borrow().versions.len();
        train(world, truth, &machine.dir, *number).await;
        let death = match fastrand::u8(..6) {
            0 | 1 => Death::NodeLost,
            2 => Death::Exit(Ending::Succeeded),
            3 => Death::Exit(Ending::Exited),
            _ => Death::Exit(Ending::Killed),
        };
        world.note(format_args!("{death:?}"));
        let has_saved = truth.borrow().versions.iter().any(|version| version.saved.is_some());
        if death == Death::Exit(Ending::Succeeded) && has_command && !has_saved {
            return world
                .count("exit code 0 in the very first save, which nothing can tell from a clean end");
        }
        match death {
            Death::NodeLost => drop(publisher),
            Death::Exit(how) => {
                ending.set(if has_command {
                    RunEnd::Command { how, finishes_anyway: false }
                } else {
                    RunEnd::Stopped
                });
                sleep(up_to(if has_command { 0 } else { 8000 })).await;
                let ended = publisher.terminate().await;
                world.require(ended.map(drop).ok_or("the last upload does not end".into()));
            }
        }
        sleep(CHECK_PERIOD + RESTART).await;
        if truth.borrow().was_misled {
            return;
        }
        if death != Death::NodeLost {
            truth.borrow().count_last_save(world, first);
        }
        if death == Death::NodeLost && !one_in(4) || one_in(2) {
            machine = Machine::new(world, "node");
        }
    }
}

/// It ends as `ending` says once it is told to stop.
fn publisher(world: &Arc<World>, machine: &Machine, has_command: bool, ending: Rc<Cell<RunEnd>>) -> Process {
    let (dir, boot) = (machine.dir.clone(), machine.boots.to_string());
    Process::spawn(world, "publisher", world.settings.clone(), async move |repo, stop, ready| {
        let spec = process::spec(&repo, Direction::Publish, &dir);
        let life = Lifecycle::new(&repo.settings, std::slice::from_ref(&spec), has_command);
        let start = has_command.then_some(StartKind::BeforeTrainer);
        let control = Control::new(&repo, &Arc::new(StateDir::open(&spec)?), start, boot).await?;
        life.let_syncs_start();
        let supervise = async {
            life.ready().await;
            ready.notify_one();
            stop.cancelled().await;
            if !has_command {
                life.terminated.cancel();
            }
            life.end(ending.get(), false);
            pending().await
        };
        tokio::select! {
            biased;
            published = Box::pin(session::publish(&life, 0, &control, false)) => published.map(drop),
            never = supervise => never,
        }
    })
}

/// Makes a few saves, and returns at the step at which the trainer dies.
async fn train(world: &World, truth: &RefCell<Truth>, dir: &Path, resumed: u64) {
    let last = resumed + fastrand::u64(1..=4);
    for number in resumed + 1..=last {
        let version = truth.borrow_mut().begin(number);
        let mut steps = truth.borrow().routine.steps(number, version);
        if number == last {
            let saved = steps.iter().position(|step| matches!(step, Step::Saved)).unwrap();
            let begun =
                steps.iter().position(|step| !matches!(step, Step::Pause(_) | Step::Append(_))).unwrap();
            let is_in_save = !one_in(3);
            world.count(if is_in_save { "death in a save" } else { "death between saves" });
            steps.truncate(fastrand::usize(if is_in_save {
                begun + 1..=saved - 1
            } else {
                saved + 1..=steps.len()
            }));
        }
        let mut open = None;
        for step in steps {
            if let Step::Saved = step {
                world.note(format_args!("version {version} is saved as number {number}"));
                truth.borrow_mut().versions[version].saved = Some(Instant::now());
            }
            perform(world, dir, step, &mut open).await;
        }
    }
}

async fn perform(world: &World, dir: &Path, step: Step, open: &mut Option<(File, String)>) {
    let changed = match step {
        Step::Pause(time) => return sleep(time).await,
        Step::Saved => return,
        Step::Begin(path, bytes) => {
            write(world, &dir.join(&path), &bytes);
            *open = Some((File::options().append(true).open(dir.join(&path)).unwrap(), path.clone()));
            path
        }
        Step::End(bytes) => {
            let (mut file, path) = open.take().unwrap();
            file.write_all(&bytes).unwrap();
            touch(world, &dir.join(&path));
            path
        }
        Step::Write(path, bytes) => {
            write(world, &dir.join(&path), &bytes);
            path
        }
        Step::Append(path) => {
            let lines = fs::read(dir.join(&path)).unwrap_or_default();
            return write(world, &dir.join(&path), &[&lines[..], b"loss\n"].concat());
        }
        Step::Link(path, target) => {
            std::os::unix::fs::symlink(target, dir.join(&path)).unwrap();
            touch(world, &dir.join(&path));
            path
        }
        Step::Rename(from, to) => {
            let _ = fs::remove_dir_all(dir.join(&to));
            fs::rename(dir.join(from), dir.join(&to)).unwrap();
            to
        }
        // A restore may not have brought it.
        Step::Remove(path) => {
            let _ = fs::remove_file(dir.join(&path)).or_else(|_| fs::remove_dir_all(dir.join(&path)));
            path
        }
    };
    world.note(format_args!("the trainer changes {changed}"));
    let place = dir.join(changed);
    place.parent().filter(|folder| folder.exists()).inspect(|folder| touch(world, folder));
    sleep(Duration::from_millis(5) + up_to(20)).await;
}
