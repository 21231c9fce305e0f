//! The habits of one generated trainer, and the steps in which it writes a save. It does no I/O.

use std::time::Duration;

use crate::simulation::trainer::Files;
use crate::simulation::world::{one_in, up_to};
use crate::weights;

pub const LOG: &str = "train.log";
pub const POINTER: &str = "latest";
pub const CURSOR: &str = "data_cursor.json";
/// The first is named as a report, and the second as state.
pub const STEP_COUNTS: [&str; 2] = ["progress.json", "sampler.json"];
pub const METRICS: &str = "metrics.json";
pub const BEST: [&str; 2] = ["best/config.json", "best/model.safetensors"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// Each save writes over the last.
    Fixed,
    Folder,
    /// The step is in the name of each file.
    Files,
    /// Each file is in a numbered folder of its own, as with an actor and a critic.
    FolderEach,
    /// The first file is numbered, and the others are written over.
    FirstFile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Writing {
    InPlace,
    RenameEachFile,
    RenameFolder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum When {
    Never,
    Before,
    After,
}

#[derive(Clone, Copy, Debug)]
struct SavedFile {
    name: &'static str,
    extension: &'static str,
    /// It is in the file's name. A file without one is written by rank 0.
    rank: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Routine {
    pub naming: Naming,
    /// `{}` stands for the step.
    stem: &'static str,
    stride: u64,
    /// In the order of writing.
    files: Vec<SavedFile>,
    writing: Writing,
    /// `Before` is a mark that is removed when the save is done.
    marker: When,
    pointer: When,
    points_by_link: bool,
    rotation: When,
    keeps: u64,
    /// The longest pause between two files.
    pause: Duration,
    adds_notes: bool,
    /// The folder that gets an export after every other save.
    exports: Option<&'static str>,
    logs: bool,
    /// When the third save of fixed names, and every fifth after it, keeps a numbered copy of its first file.
    copies: When,
    /// When it writes its data cursor: before the save's files, or just after its pointer.
    cursor: When,
    /// A small file that it rewrites at every step.
    step_count: Option<&'static str>,
    /// It writes over the folder `best` after some saves.
    exports_best: bool,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Leaves the file open, with the first part of its bytes.
    Begin(String, Vec<u8>),
    End(Vec<u8>),
    Write(String, Vec<u8>),
    Append(String),
    Link(String, String),
    Rename(String, String),
    Remove(String),
    Pause(Duration),
    /// All that a resume needs has been written.
    Saved,
}

/// The bytes of the files in `BEST`, as they are written after that version.
pub fn best(version: usize) -> [Vec<u8>; 2] {
    [format!(r#"{{"version": {version}}}"#).into(), weights::safetensors(u64::MAX / 2 - version as u64)]
}

fn any<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

impl Routine {
    pub fn draw(seed: u64, nodes: u32) -> Self {
        use {Naming::*, When::*};
        let namings = [Fixed, Fixed, Folder, Folder, Folder, Files, Files, FolderEach, FirstFile];
        // Several nodes cannot share a fixed name.
        let naming = any(if nodes == 1 { &namings } else { &namings[2..8] });
        let extension = any(&["pt", "pt", "safetensors", "pkl", "msgpack"]);
        let count = fastrand::usize(if naming == FolderEach { 2..=2 } else { 1..=3 });
        let names =
            if naming == FolderEach { ["actor", "critic", ""] } else { ["model", "optimizer", "scheduler"] };
        let of_each_rank = |name: &&'static str| {
            let (name, is_single) = (*name, nodes == 1 || *name == "model" && count > 1);
            let ranks = if is_single { vec![None] } else { (0..nodes).map(Some).collect() };
            ranks.into_iter().map(move |rank| SavedFile { name, extension, rank })
        };
        let mut files: Vec<_> = names[..count].iter().flat_map(of_each_rank).collect();
        let meta = SavedFile { name: "meta", extension: "json", rank: None };
        match any(&[Never, Never, Before, After]) {
            _ if naming == FolderEach => {}
            Before => files.insert(0, meta),
            After => files.push(meta),
            Never => {}
        }
        let has_folder = naming == Folder;
        Self {
            naming,
            stem: any(&[
                "step_{}",
                "ckpt-{}",
                "epoch_{}",
                "iter{}",
                "global_step_{}",
                "checkpoint-{}",
                "ep0-ba{}",
                "save_{}",
            ]),
            stride: any(&[1, 100, 250]),
            files,
            writing: any(&[
                Writing::InPlace,
                Writing::InPlace,
                Writing::RenameEachFile,
                Writing::RenameFolder,
            ][..3 + usize::from(has_folder)]),
            marker: if has_folder { any(&[Never, Never, Before, After]) } else { Never },
            pointer: if naming == Fixed || naming == FolderEach {
                Never
            } else {
                any(&[Never, Never, Before, After, After])
            },
            points_by_link: one_in(2),
            rotation: if naming == Fixed { Never } else { any(&[Never, Before, After]) },
            keeps: fastrand::u64(1..3),
            pause: Duration::from_secs(any(&[0, 0, 0, 0, 4, 4, 4, 4, 9, 40])),
            adds_notes: one_in(3),
            exports: one_in(4).then(|| any(&["exports", "full"])),
            logs: one_in(2),
            copies: if naming == Fixed { [After, Never, Before, Never][seed as usize % 4] } else { Never },
            cursor: Never,
            step_count: None,
            exports_best: false,
        }
    }

    /// The same trainer, with files beside its checkpoints.
    pub fn with_run_files(self) -> Self {
        let cursor = any(&[When::Never, When::Before, When::After, When::After]);
        Self { cursor, step_count: one_in(2).then(|| any(&STEP_COUNTS)), exports_best: one_in(2), ..self }
    }

    /// For how many saves its number may pass for a rank's or a fold's, since no word says that it is a step.
    pub fn doubtful_saves(&self) -> u64 {
        let is_save_word = self.stem.starts_with("ckpt") || self.stem.starts_with("checkpoint");
        match (self.stem.starts_with("save"), self.stride) {
            (true, 1) => 10,
            (true, _) => 2,
            (false, 1) if matches!(self.naming, Naming::Files | Naming::FirstFile) && is_save_word => 3,
            _ => 0,
        }
    }

    /// Whether its rotation has passed the `earlier` save by the time of that `number`.
    pub fn would_have_deleted(&self, earlier: u64, number: u64) -> bool {
        self.rotation != When::Never && earlier + self.keeps <= number
    }

    fn label(&self, number: u64) -> String {
        self.stem.replace("{}", &(number * self.stride).to_string())
    }

    /// The files that a resume from that save reads, in the order of writing.
    pub fn paths(&self, number: u64) -> Vec<String> {
        let label = self.label(number);
        let path = |&SavedFile { name, extension, rank }: &SavedFile| {
            let end = format!("{}.{extension}", rank.map(|rank| format!("_rank{rank}")).unwrap_or_default());
            match self.naming {
                Naming::FirstFile if name == "model" => format!("{name}_{label}{end}"),
                Naming::Fixed | Naming::FirstFile => format!("{name}{end}"),
                Naming::Folder => format!("{label}/{name}{end}"),
                Naming::Files => format!("{name}_{label}{end}"),
                Naming::FolderEach => format!("{name}/{label}/weights{end}"),
            }
        };
        self.files.iter().map(path).collect()
    }

    /// The folders or files that bear that save's number.
    pub fn names(&self, number: u64) -> Vec<String> {
        let mut names = self.paths(number);
        if self.naming == Naming::FirstFile {
            names.retain(|name| name.starts_with("model"));
        } else if self.naming != Naming::Files {
            names.iter_mut().for_each(|path| path.truncate(path.rfind('/').unwrap_or(path.len())));
            names.dedup();
        }
        names
    }

    /// What rotation deletes, one at a time.
    fn own_paths(&self, number: u64) -> Vec<String> {
        let files = self.paths(number).into_iter().filter(|_| self.naming != Naming::FirstFile);
        files.chain(self.names(number)).collect()
    }

    /// What the pointer holds for that save.
    pub fn pointed(&self, number: u64) -> Option<String> {
        let mut names = self.names(number).into_iter().filter(|_| self.pointer != When::Never);
        names.find(|name| !name.ends_with(".json"))
    }

    /// No two versions have a file in common.
    pub fn content(&self, number: u64, version: usize) -> Files {
        let bytes = |(index, path): (usize, String)| {
            let (step, tag) = (number * self.stride, format!("{version:04}{index:04}"));
            let bytes = match self.files[index].extension {
                "pt" => weights::torch_with(step, &[("version", &tag)], 2),
                "safetensors" => weights::safetensors((version * 16 + index) as u64),
                "json" => format!(r#"{{"step": {step}, "version": "{tag}"}}"#).into(),
                "pkl" => weights::pickle(&[&tag.repeat(700)]),
                _ => tag.repeat(700).into(),
            };
            (path, bytes)
        };
        self.paths(number).into_iter().enumerate().map(bytes).collect()
    }

    /// The training before a save, the save, and what that rank does after it. Rank 0 waits for no other before its signal.
    pub fn steps(&self, number: u64, version: usize, rank: u32) -> Vec<Step> {
        let Self { marker, pointer, adds_notes, exports, .. } = *self;
        let (marker, pointer) = if rank == 0 { (marker, pointer) } else { (When::Never, When::Never) };
        let (label, mut steps) = (self.label(number), Vec::new());
        let note = |path: &str, step: usize| {
            Step::Write(path.into(), format!(r#"{{"version": {version}, "step": {step}}}"#).into())
        };
        for step in 0..3 {
            steps.push(Step::Pause(Duration::from_secs(1) + self.pause / 3 + up_to(2000)));
            steps.extend(self.logs.then(|| Step::Append(LOG.into())));
            steps.extend(self.step_count.map(|path| note(path, step)));
        }
        steps.extend((self.cursor == When::Before).then(|| note(CURSOR, 3)));
        let rotate = |when| {
            let old = number.checked_sub(self.keeps + u64::from(when == When::Before));
            let old = old.filter(|old| *old > 0 && self.rotation == when).into_iter();
            old.flat_map(|old| self.own_paths(old)).map(Step::Remove).collect::<Vec<_>>()
        };
        let point = |when| match self.pointed(number).filter(|_| pointer == when) {
            Some(name) if self.points_by_link => {
                vec![Step::Remove(POINTER.into()), Step::Link(POINTER.into(), name)]
            }
            Some(name) => vec![Step::Begin(POINTER.into(), Vec::new()), Step::End(name.into())],
            None => Vec::new(),
        };
        steps.extend(rotate(When::Before).into_iter().chain(point(When::Before)));
        let folder =
            if self.writing == Writing::RenameFolder { format!("{label}.tmp") } else { label.clone() };
        steps.extend(
            (marker == When::Before).then(|| Step::Write(format!("{folder}/.incomplete"), Vec::new())),
        );
        steps.extend(self.copy(number, version, When::Before));
        steps.extend(self.writes(number, version, rank, &folder));
        steps.extend(match marker {
            When::Before => Some(Step::Remove(format!("{folder}/.incomplete"))),
            When::After => Some(Step::Write(format!("{folder}/DONE"), Vec::new())),
            When::Never => None,
        });
        steps.extend((folder != label).then(|| Step::Rename(folder, label.clone())));
        steps.extend(point(When::After));
        if self.cursor == When::After {
            steps.extend([Step::Pause(up_to(300)), note(CURSOR, 3)]);
        }
        steps.extend([Step::Saved].into_iter().chain(rotate(When::After)));
        steps.extend(self.copy(number, version, When::After));
        if adds_notes && rank == 0 {
            let place =
                if self.naming == Naming::Folder { format!("{label}/eval.json") } else { METRICS.into() };
            steps.extend([
                Step::Pause(up_to(4000)),
                Step::Write(place, format!(r#"{{"loss": {version}}}"#).into()),
            ]);
        }
        if let Some(folder) = exports.filter(|_| number.is_multiple_of(2) && rank == 0) {
            let place = if self.naming == Naming::Fixed {
                "best.safetensors".into()
            } else {
                format!("{folder}/{label}/model.safetensors")
            };
            let bytes = weights::safetensors(u64::MAX - version as u64);
            steps.extend([Step::Begin(place, bytes[..100].into()), Step::End(bytes[100..].into())]);
        }
        if self.exports_best && !one_in(3) {
            let [config, bytes] = best(version);
            steps.extend([
                Step::Pause(up_to(3000)),
                Step::Write(BEST[0].into(), config),
                Step::Begin(BEST[1].into(), bytes[..100].into()),
                Step::Pause(up_to(600)),
                Step::End(bytes[100..].into()),
            ]);
        }
        steps
    }

    /// Whether the first thing that this save writes is a numbered copy, which is the first of its kind.
    pub fn opens_with_first_copy(&self, number: u64) -> bool {
        self.copies == When::Before && number == 3
    }

    fn copy(&self, number: u64, version: usize, when: When) -> Vec<Step> {
        let mut files =
            self.content(number, version).into_iter().filter(|_| self.copies == when && number % 5 == 3);
        let Some((path, bytes)) = files.find(|(path, _)| path.starts_with("model")) else {
            return Vec::new();
        };
        let (start, end) = bytes.split_at(bytes.len() / 2);
        let name = path.replacen("model", &format!("model_{}", self.label(number)), 1);
        vec![Step::Begin(name, start.into()), Step::Pause(up_to(600)), Step::End(end.into())]
    }

    /// `folder` is the name that the save's folder has meanwhile.
    fn writes(&self, number: u64, version: usize, rank: u32, folder: &str) -> Vec<Step> {
        let (content, mut steps) = (self.content(number, version), Vec::new());
        let own = self.paths(number).into_iter().zip(&self.files);
        for (index, (path, _)) in own.filter(|(_, file)| file.rank.unwrap_or(0) == rank).enumerate() {
            steps.extend(
                (index > 0).then(|| Step::Pause(self.pause / 2 + up_to(self.pause.as_millis() as u64 / 2))),
            );
            let bytes = &content[&path];
            let (start, end) = bytes.split_at(fastrand::usize(..bytes.len()));
            let draft = match self.writing {
                Writing::InPlace => path.clone(),
                Writing::RenameEachFile => format!("{path}.tmp"),
                Writing::RenameFolder => path.replacen(&self.label(number), folder, 1),
            };
            steps.extend([
                Step::Begin(draft.clone(), start.into()),
                Step::Pause(up_to(600)),
                Step::End(end.into()),
            ]);
            steps.extend((self.writing == Writing::RenameEachFile).then_some(Step::Rename(draft, path)));
        }
        steps
    }
}
