//! Trainers that save in step, as Hugging Face's do: each writes its own files, and the trainer's rank 0 writes the
//! marker without waiting for the others. That rank may be on another node in each generation. One that loses a peer stops at its next step.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::config::Place;
use crate::model::digest::Digest;
use crate::model::keys;
use crate::simulation::checker::{Verdict, ensure};
use crate::simulation::trainer::{EXPORT, Files, MARKER, Save, export, read_files, write};
use crate::simulation::world::{World, one_in, up_to};
use crate::weights;

const STEP: Duration = Duration::from_millis(100);

struct Step {
    number: u64,
    version: usize,
    /// How long the nodes train before it.
    pause: Duration,
    is_last: bool,
    /// By rank, whether it has been saved.
    done: Vec<bool>,
}

/// The saves of each generation.
#[derive(Clone, Default)]
pub struct Job {
    steps: Rc<RefCell<BTreeMap<String, Vec<Step>>>>,
    /// Whether the launcher orders the nodes anew for each generation.
    pub shuffles: bool,
}

impl Job {
    /// That version of the checkpoint, with the files that differ between nodes as this one wrote them.
    pub fn as_written_on(&self, place: Place, version: usize, mut save: Save) -> Save {
        let steps = self.steps.borrow();
        let generation = steps.iter().find(|(_, steps)| steps.iter().any(|step| step.version == version));
        let rank = generation.map(|(generation, _)| self.rank_on(place, generation));
        if let Some(rank) = rank.filter(|rank| *rank < place.savers && place.savers > 1) {
            save.files.extend(share(rank, save.number, version));
        }
        save
    }

    /// The trainer's rank on a node. Its rank 0 and node 0's have changed places.
    pub fn rank_on(&self, place: Place, generation: &str) -> u32 {
        let first =
            if self.shuffles { (Digest::of(generation).short() % u64::from(place.nodes)) as u32 } else { 0 };
        match place.rank {
            0 => first,
            rank if rank == first => 0,
            rank => rank,
        }
    }
}

/// In the order of writing. Two files are on every node, and one of those differs.
pub fn share(rank: u32, number: u64, version: usize) -> Vec<(String, Vec<u8>)> {
    let torch = |what: &str| {
        weights::torch_with(number, &[(what, &format!("{version:04}{version:04} of {rank}"))], 2)
    };
    let json = |of: u32| format!(r#"{{"version": "{version:04}{version:04}", "of": {of}}}"#).into_bytes();
    let mut files = vec![
        (format!("optimizer_{rank}.pt"), torch("moments")),
        ("config.json".into(), json(0)),
        ("host.json".into(), json(rank)),
        (format!("rng_state_{rank}.pth"), torch("seed")),
    ];
    if rank == 0 {
        files.insert(0, ("model.safetensors".into(), weights::safetensors(version as u64 * 257)));
        files.push((MARKER.into(), json(0)));
    }
    files.into_iter().map(|(file, bytes)| (format!("checkpoint-{number}/{file}"), bytes)).collect()
}

/// The directory's highest checkpoint is all of `base` that the node is meant to have, and no more.
pub fn check_resume(dir: &Path, place: Place, restores_share: bool, base: Option<&Save>) -> Verdict {
    let number = |name: &str| name.strip_prefix("checkpoint-")?.parse::<u64>().ok();
    let folders = fs::read_dir(dir).into_iter().flatten().flatten();
    let highest = folders.filter_map(|folder| number(folder.file_name().to_str()?)).max();
    ensure(highest == base.map(|save| save.number), || format!("{dir:?} would resume from {highest:?}"))?;
    let Some(base) = base else { return Ok(()) };
    let is_narrow = restores_share && place.rank < place.savers && place.savers > 1;
    let is_others = |path: &str| {
        let owner = path.rsplit_once('_').and_then(|(_, end)| end.split('.').next()?.parse::<u32>().ok());
        is_narrow && owner.is_some_and(|owner| owner != place.rank)
    };
    let wanted: Files = base.files.clone().into_iter().filter(|(path, _)| !is_others(path)).collect();
    let mut files = read_files(dir);
    files.retain(|path, _| path.starts_with(&format!("{}/", base.name)));
    let wrong = files.keys().chain(wanted.keys()).find(|path| files.get(*path) != wanted.get(*path));
    ensure(wrong.is_none(), || {
        let is_wanted = wrong.is_some_and(|path| wanted.contains_key(path));
        format!(
            "in {dir:?}, {wrong:?} is {}",
            if is_wanted { "not the commit's" } else { "not for this node" }
        )
    })
}

pub struct Trainer {
    pub world: Arc<World>,
    pub job: Job,
    pub dir: PathBuf,
    /// With the trainer's own rank.
    pub place: Place,
    pub generation: String,
    /// The number of the checkpoint that it resumes from.
    pub base: u64,
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.world.facts.lock().running_trainers.remove(&self.dir);
    }
}

impl Trainer {
    pub async fn run(self) {
        self.world.facts.lock().running_trainers.insert(self.dir.clone());
        if self.place.rank >= self.place.savers {
            return std::future::pending().await;
        }
        let (keeps, mut on_disk) = (fastrand::usize(1..5), Vec::new());
        for index in 0.. {
            let (number, version, pause, is_last) = self.plan(index);
            let is_new = on_disk.last().copied().unwrap_or(self.base) != number;
            sleep(pause + up_to(if is_new && one_in(4) { 3000 } else { 200 })).await;
            self.world.note(format_args!("node {} begins version {version} of {number}", self.place.rank));
            for (path, bytes) in share(self.place.rank, number, version) {
                sleep(up_to(100)).await;
                write(&self.world, &self.dir.join(&path), &bytes[..bytes.len() / 2]);
                sleep(up_to(200)).await;
                write(&self.world, &self.dir.join(&path), &bytes);
            }
            self.note_saved(index);
            on_disk.retain(|earlier| *earlier != number);
            on_disk.push(number);
            for old in on_disk.drain(..on_disk.len().saturating_sub(keeps)).collect::<Vec<_>>() {
                for (path, _) in share(self.place.rank, old, 0) {
                    fs::remove_file(self.dir.join(path)).unwrap();
                    sleep(up_to(100)).await;
                }
                fs::remove_dir_all(self.dir.join(format!("checkpoint-{old}"))).unwrap();
            }
            while self.job.steps.borrow()[&self.generation][index].done.contains(&false) {
                sleep(STEP).await;
            }
            if is_last {
                return self.finish(version).await;
            }
        }
    }

    /// A step is saved again only once it is committed: before that, nothing tells two saves of it apart.
    fn plan(&self, index: usize) -> (u64, usize, Duration, bool) {
        let mut job = self.job.steps.borrow_mut();
        let steps = job.entry(self.generation.clone()).or_default();
        if steps.len() == index {
            let mut facts = self.world.facts.lock();
            let newest = facts.memo.head.newest.as_ref().and_then(|newest| facts.memo.version_of(newest));
            let is_committed = steps.last().map_or(self.base > 0, |last| Some(last.version) == newest);
            let saves_again = is_committed && one_in(3);
            *facts.tally.entry("saved again").or_default() += u64::from(saves_again);
            steps.push(Step {
                number: steps.last().map_or(self.base, |last| last.number) + u64::from(!saves_again),
                version: facts.saves.len(),
                pause: if one_in(3) { up_to(300) } else { up_to(12_000) },
                is_last: facts.wants_finish,
                done: vec![false; self.place.savers as usize],
            });
            facts.saves.push(None);
        }
        let step = &steps[index];
        (step.number, step.version, step.pause, step.is_last)
    }

    fn note_saved(&self, index: usize) {
        let mut job = self.job.steps.borrow_mut();
        let step = &mut job.get_mut(&self.generation).unwrap()[index];
        step.done[self.place.rank as usize] = true;
        if !step.done.contains(&false) {
            let files = (0..self.place.savers)
                .rev()
                .flat_map(|rank| share(rank, step.number, step.version))
                .collect();
            let save = Save { name: format!("checkpoint-{}", step.number), number: step.number, files };
            self.world.facts.lock().saves[step.version] = Some(save);
        }
    }

    async fn finish(&self, version: usize) {
        if self.place.rank == 0 {
            while self.world.facts.lock().memo.head.plain.is_none() {
                sleep(STEP).await;
            }
            write(&self.world, &self.dir.join(EXPORT), &export(version));
            self.world.facts.lock().last = Some(version);
            write(&self.world, &self.dir.join(keys::FINISHED), b"");
        }
        std::future::pending().await
    }
}
