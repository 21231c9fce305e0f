//! One schedule of a generated trainer: a few lives, each from a restore to a death.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::future::pending;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout};

use super::run_state::RunState;
use super::safety;
use super::script::{POINTER, Routine, Step};
use super::truth::{self, Truth};
use crate::config::{Direction, Place, Settings};
use crate::disk::state_dir::StateDir;
use crate::model::start::StartKind;
use crate::publish::phase::RunEnd;
use crate::publish::{Ending, Handle};
use crate::session::{self, Control, Lifecycle};
use crate::simulation::checker::{Verdict, ensure};
use crate::simulation::process::{self, Machine, Process};
use crate::simulation::schedule::{self, RESTART};
use crate::simulation::trainer::{touch, write};
use crate::simulation::world::{Outcome, World, one_in, up_to};

/// How often head is checked, which bounds the error of each delay.
const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// Far more than it takes to outwait a dead holder's lease, or a lost node for each series.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Death {
    NodeLost,
    /// The launcher's exit says anything, whatever became of the save.
    Exit(Ending),
}

impl Death {
    fn draw() -> Self {
        match fastrand::u8(..6) {
            0 | 1 => Self::NodeLost,
            2 => Self::Exit(Ending::Succeeded),
            3 => Self::Exit(Ending::Exited),
            _ => Self::Exit(Ending::Killed),
        }
    }
}

/// Which node a launcher gives each of the trainer's ranks.
#[derive(Clone, Copy)]
enum RankOrder {
    AsOurs,
    /// Another one at each start, as with torchrun's c10d rendezvous. The first start has this offset.
    Moving(u32),
}

impl RankOrder {
    fn of(seed: u64) -> Self {
        match seed % 9 {
            1 => Self::Moving(0),
            2 => Self::Moving(1),
            _ => Self::AsOurs,
        }
    }

    fn place(self, machines: &[Machine], life: u32) -> Vec<&Machine> {
        let offset = if let Self::Moving(first) = self { first + life } else { 0 };
        machines.iter().cycle().skip(offset as usize).take(machines.len()).collect()
    }
}

pub fn run(seed: u64, nodes: u32) -> Outcome {
    stage(seed, nodes, || Truth::new(Routine::draw(seed, nodes), None))
}

/// On one node, with files beside the checkpoints and a user who asks whether all is safe.
pub fn run_with_run_files(seed: u64) -> Outcome {
    stage(seed, 1, || Truth::new(Routine::draw(seed, 1).with_run_files(), Some(RunState::default())))
}

fn stage(seed: u64, nodes: u32, draw: impl Fn() -> Truth + Sync) -> Outcome {
    let create = |root: &Path| World {
        settings: Settings::standard(&[]),
        is_checked: false,
        facts: Default::default(),
        ..schedule::create(root, false)
    };
    schedule::stage(seed, create, async |world| {
        let truth = RefCell::new(draw());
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
            lived = lives(world, &truth, nodes, RankOrder::of(seed)) => world.require(lived),
        }
    })
}

async fn lives(world: &Arc<World>, truth: &RefCell<Truth>, nodes: u32, order: RankOrder) -> Verdict {
    let new_machine = |rank: u32| Machine::new(world, &format!("node{rank}-"));
    let mut machines: Vec<_> = (0..nodes).map(new_machine).collect();
    let (has_command, count) = (!one_in(3), fastrand::u32(1..4));
    for life in 0..=count {
        let mut publishers = Vec::new();
        for (rank, machine) in (0..).zip(&mut machines) {
            machine.boots += 1;
            let place = (nodes > 1).then_some(Place { nodes, rank, savers: nodes });
            publishers.push(Publisher::start(world, machine, place, has_command));
        }
        let mut resumed = BTreeSet::new();
        for (publisher, machine) in publishers.iter_mut().zip(&machines) {
            publisher.until_ready().await?;
            let is_new_node = machine.boots == 1;
            if life > 0 {
                world.count(if is_new_node { "resume on a new node" } else { "resume on the same disk" });
            }
            let number = truth.borrow().check_resume(world, &machine.dir, is_new_node)?;
            truth.borrow_mut().check_run_state(world, &machine.dir, number)?;
            resumed.insert(number);
        }
        world.note(format_args!("it resumes from {resumed:?}"));
        ensure(resumed.len() == 1, || format!("the nodes resume from {resumed:?}"))?;
        let goes_on = life < count && !truth.borrow().was_misled;
        let (Some(Some(number)), true) = (resumed.first(), goes_on) else { break };
        machines.iter().for_each(|machine| date_rewritten_pointer(world, &machine.dir));
        let first = truth.borrow().versions.len();
        train(world, truth, (&order.place(&machines, life), &publishers[0]), *number).await?;
        let common = (nodes > 1 && one_in(3)).then(Death::draw);
        let deaths: Vec<_> = machines.iter().map(|_| common.unwrap_or_else(Death::draw)).collect();
        world.note(format_args!("{deaths:?}"));
        let has_saved = truth.borrow().versions.iter().any(|version| version.saved.is_some());
        if deaths.iter().all(|death| *death == Death::Exit(Ending::Succeeded)) && has_command && !has_saved {
            world.count("exit code 0 in the very first save, which nothing can tell from a clean end");
            break;
        }
        let is_clean_end = has_command && deaths == [Death::Exit(Ending::Succeeded)];
        truth.borrow_mut().note_death(&machines[0].dir, is_clean_end);
        let ends = publishers.into_iter().zip(&deaths).map(|(publisher, death)| publisher.end(*death));
        let is_called_safe = try_join_all(ends).await? == [true];
        sleep(CHECK_PERIOD + RESTART).await;
        if truth.borrow().was_misled {
            break;
        }
        let begun =
            truth.borrow().versions.last().filter(|last| last.saved.is_none()).map(|last| last.number);
        let is_in_copy = begun.is_some_and(|number| truth.borrow().routine.opens_with_first_copy(number));
        if is_clean_end && is_in_copy && truth.borrow().run_state.is_some() {
            world.count(
                "exit code 0 in a save that opens with a first numbered copy, which passes for a last save",
            );
            break;
        }
        if is_called_safe
            && (is_clean_end || truth::head(world).not_safe.is_empty())
            && truth.borrow().run_state.is_some()
        {
            world.count("exit that says safe");
            safety::check_restore(world, truth, &machines[0].dir).await?;
        }
        if is_clean_end && begun.is_some() && truth.borrow().run_state.is_some() {
            world.count("exit code 0 before a save is done, which teaches a wrong order of its files");
            break;
        }
        if !deaths.contains(&Death::NodeLost) {
            truth.borrow().count_last_save(world, first);
        }
        for ((rank, machine), death) in (0..).zip(&mut machines).zip(deaths) {
            if death == Death::NodeLost && !one_in(4) || one_in(2) {
                *machine = new_machine(rank);
            }
        }
    }
    Ok(())
}

/// A pointer that the start has set right bears the real time, and so would look later than every save that is to come.
fn date_rewritten_pointer(world: &World, dir: &Path) {
    let age = || fs::symlink_metadata(dir.join(POINTER)).ok()?.modified().ok()?.elapsed().ok();
    if age().is_some_and(|age| age < Duration::from_secs(86_400)) {
        touch(world, &dir.join(POINTER));
    }
}

struct Publisher {
    process: Process,
    has_command: bool,
    /// How the run ends, once the process is told to stop.
    ending: Rc<Cell<RunEnd>>,
    /// It is set once the publisher is ready.
    handle: Rc<RefCell<Option<Handle>>>,
}

impl Publisher {
    fn start(world: &Arc<World>, machine: &Machine, place: Option<Place>, has_command: bool) -> Self {
        let (dir, boot) = (machine.dir.clone(), machine.boots.to_string());
        let (settings, role) =
            (Settings { place, ..world.settings.clone() }, dir.file_name().unwrap().to_owned());
        let ending = Rc::new(Cell::new(RunEnd::Stopped));
        let handle = Rc::new(RefCell::new(None));
        let (end, own_handle) = (ending.clone(), handle.clone());
        let process =
            Process::spawn(world, &role.to_string_lossy(), settings, async move |repo, stop, ready| {
                let spec = process::spec(&repo, Direction::Publish, &dir);
                let life = Lifecycle::new(&repo.settings, std::slice::from_ref(&spec), has_command);
                let start = has_command.then_some(StartKind::BeforeTrainer);
                let control = Control::new(&repo, &Arc::new(StateDir::open(&spec)?), start, boot).await?;
                life.let_syncs_start();
                let supervise = async {
                    life.ready().await;
                    own_handle.replace(Some(control.when_ready().await.0));
                    ready.notify_one();
                    stop.cancelled().await;
                    if !has_command {
                        life.terminated.cancel();
                    }
                    life.end(end.get(), false);
                    pending().await
                };
                tokio::select! {
                    biased;
                    published = Box::pin(session::publish(&life, 0, &control, false)) => published.map(drop),
                    never = supervise => never,
                }
            });
        Self { process, has_command, ending, handle }
    }

    async fn until_ready(&mut self) -> Verdict {
        let (ready, begun) = (self.process.ready.clone(), Instant::now());
        while timeout(CHECK_PERIOD, ready.notified()).await.is_err() {
            if self.process.is_over() || begun.elapsed() > LONGEST_WAIT {
                return Err(format!("the start failed: {:?}", self.process.failure()));
            }
        }
        Ok(())
    }

    /// Says whether it has told the user that all is safe, as its exit code would.
    async fn end(self, death: Death) -> Verdict<bool> {
        let Death::Exit(how) = death else { return Ok(false) };
        if self.has_command {
            self.ending.set(RunEnd::Command { how, finishes_anyway: false });
        }
        sleep(up_to(if self.has_command { 0 } else { 8000 })).await;
        self.process
            .terminate_within(LONGEST_WAIT)
            .await
            .map(|exit| exit.is_ok() && (!self.has_command || how == Ending::Succeeded))
            .ok_or("the last upload does not end".into())
    }
}

/// Makes a few saves, and returns at the step at which the trainer dies.
async fn train(
    world: &Arc<World>,
    truth: &RefCell<Truth>,
    (machines, publisher): (&[&Machine], &Publisher),
    resumed: u64,
) -> Verdict {
    let last = resumed + fastrand::u64(1..=4);
    for number in resumed + 1..=last {
        let version = truth.borrow_mut().begin(number);
        let of_rank = |rank| truth.borrow().routine.steps(number, version, rank);
        let mut ranks: Vec<_> = (0..machines.len() as u32).map(of_rank).collect();
        if number == last {
            cut_short(world, &mut ranks);
        }
        let unsaved = Cell::new(ranks.len());
        let save = async |(steps, machine): (Vec<Step>, &Machine)| {
            let mut open = None;
            for step in steps {
                if matches!(step, Step::Saved) && unsaved.replace(unsaved.get() - 1) == 1 {
                    world.note(format_args!("version {version} is saved as number {number}"));
                    truth.borrow_mut().versions[version].saved = Some(Instant::now());
                }
                let is_heard =
                    truth.borrow().run_state.is_some() && !matches!(step, Step::Pause(_) | Step::Saved);
                if is_heard {
                    // The scan comes when the step has been made, since that takes no time.
                    world.facts.lock().file_events.notify_one();
                }
                perform(world, &machine.dir, step, &mut open).await;
                let Truth { versions, run_state, .. } = &mut *truth.borrow_mut();
                if let Some(state) = run_state.as_mut().filter(|_| versions[version].saved.is_some()) {
                    state.note(version, &machine.dir);
                }
            }
        };
        join_all(ranks.into_iter().zip(machines.iter().copied()).map(save)).await;
        if number < last && truth.borrow().run_state.is_some() {
            let handle = publisher.handle.borrow().clone().unwrap();
            Box::pin(safety::ask(world, truth, &machines[0].dir, &handle)).await?;
        }
    }
    Ok(())
}

/// Ends each rank's steps where it dies. A death in a save cuts the share of at least one.
fn cut_short(world: &World, ranks: &mut [Vec<Step>]) {
    let is_in_save = !one_in(3);
    world.count(if is_in_save { "death in a save" } else { "death between saves" });
    let victim = if ranks.len() == 1 { 0 } else { fastrand::usize(..ranks.len()) };
    for (rank, steps) in ranks.iter_mut().enumerate() {
        let saved = steps.iter().position(|step| matches!(step, Step::Saved)).unwrap();
        let begun = steps.iter().position(|step| !matches!(step, Step::Pause(_) | Step::Append(_))).unwrap();
        let is_cut = is_in_save && (rank == victim || one_in(3));
        steps.truncate(fastrand::usize(if is_cut { begun + 1..=saved - 1 } else { saved + 1..=steps.len() }));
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
