//! The promise that a restored directory is the trainer's at one of its saves, logs aside.

use std::collections::BTreeMap;
use std::path::Path;

use super::script::{self, BEST, CURSOR, METRICS, STEP_COUNTS};
use crate::simulation::checker::{Verdict, ensure};
use crate::simulation::trainer::{Files, read_files};
use crate::simulation::world::World;

pub const EVENTS: &[&str] =
    &["restore with state as at the save", "restore that takes state back", "restore with an export"];

const STATE: [&str; 4] = [CURSOR, METRICS, STEP_COUNTS[0], STEP_COUNTS[1]];
/// No schedule has more saves than this.
const MOST_VERSIONS: usize = 20;

#[derive(Default)]
pub struct RunState {
    /// By version: the directory when that save was done, and after each change from then until the training went on.
    moments: BTreeMap<usize, Vec<Files>>,
    deaths: Vec<LastState>,
}

struct LastState {
    files: Files,
    /// The trainer said that its run had ended well.
    is_clean_end: bool,
    confirmed: Option<usize>,
}

pub fn is_run_file(path: &str) -> bool {
    STATE.contains(&path) || BEST.contains(&path)
}

fn export_of(files: &Files) -> [Option<&Vec<u8>>; 2] {
    BEST.map(|path| files.get(path))
}

/// The version after which the export was written, if it is whole.
pub fn whole_export(files: &Files) -> Option<usize> {
    (0..MOST_VERSIONS).find(|version| export_of(files) == script::best(*version).each_ref().map(Some))
}

impl RunState {
    pub fn note(&mut self, version: usize, dir: &Path) {
        self.moments.entry(version).or_default().push(read_files(dir));
    }

    /// `confirmed` is the newest version that has a confirmed commit.
    pub fn note_death(&mut self, dir: &Path, is_clean_end: bool, confirmed: Option<usize>) {
        self.deaths.push(LastState { files: read_files(dir), is_clean_end, confirmed });
    }

    /// `files` hold that version of the checkpoint.
    pub fn check(&mut self, world: &World, files: &Files, version: usize) -> Verdict {
        let moments = self.moments.entry(version).or_default();
        // A trainer that ends well has the last word on its reports.
        let clean_ends = |path: &str| {
            let is_report = path == METRICS;
            self.deaths.iter().filter(move |death| death.is_clean_end && is_report).map(|death| &death.files)
        };
        let is_left_so =
            |death: &&LastState| STATE.iter().all(|path| death.files.get(*path) == files.get(*path));
        let fault = STATE.iter().find(|path| {
            moments.iter().chain(clean_ends(path)).all(|moment| moment.get(**path) != files.get(**path))
        });
        match (fault, self.deaths.iter().rfind(is_left_so)) {
            (None, None) if self.deaths.last().is_some() => world.count("restore that takes state back"),
            (None, _) => world.count("restore with state as at the save"),
            (_, Some(death)) if death.confirmed < Some(version) && moments.is_empty() => {
                world.count("restore of a save that died before its last state, as the trainer left it")
            }
            (_, Some(death)) if death.confirmed < Some(version) => {
                world.count("restore of a save with no confirmed commit, as the trainer left it")
            }
            (Some(path), _) => {
                let text =
                    |files: &Files| files.get(*path).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
                let known: Vec<_> = moments.iter().map(text).collect();
                return Err(format!(
                    "version {version} comes with {path} {:?}, and had {known:?}",
                    text(files)
                ));
            }
        }
        let (export, at_save) = (whole_export(files), moments.first().and_then(whole_export));
        // No restore touches a directory whose save has no commit yet.
        let is_left_torn = |death: &LastState| {
            export_of(&death.files) == export_of(files)
                && (death.is_clean_end || at_save.is_none() || death.confirmed < Some(version))
        };
        ensure(
            export >= at_save && (export.is_some() || !files.contains_key(BEST[1]))
                || self.deaths.iter().any(is_left_torn),
            || {
                format!(
                    "version {version} comes with the export {export:?}, and had {at_save:?}: {:?}",
                    export_of(files).map(|file| file.map(Vec::len))
                )
            },
        )?;
        export.inspect(|_| world.count("restore with an export"));
        // The trainer goes on from here, so this is now the directory at that save.
        moments.push(files.clone());
        Ok(())
    }
}
