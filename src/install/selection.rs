//! The part of a commit that a reader wants, and where it goes. A state file always comes along, and a
//! commit that a link is to lead to is always one folder or one file.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::pattern::Patterns;
use crate::config::{Place, Restore, Settings, StateFormat};
use crate::disk::ledger::Ledger;
use crate::error::{Error, Kind, Result};
use crate::layout::{self, Layout};
use crate::model::id::CommitId;
use crate::model::manifest::{Content, Manifest, Stored};
use crate::model::path::RelPath;

#[derive(Clone, Default)]
pub struct Selection {
    include: Patterns,
    exclude: Patterns,
    is_linked: bool,
    /// Leaves out what belongs to the newest checkpoint alone.
    pub(super) is_companion: bool,
    /// For the newest of another series, which keeps all of that but for these paths.
    taken: Option<Arc<BTreeSet<RelPath>>>,
    state_file: Option<Layout>,
    /// Leaves out what is another node's own.
    share_of: Option<Place>,
}

impl Selection {
    pub fn of(settings: &Settings) -> Self {
        let (include, exclude) = (settings.include.clone(), settings.exclude.clone());
        Self { include, exclude, is_linked: settings.link.is_some(), ..Self::for_trainer(settings) }
    }

    /// Every file, whatever the patterns.
    pub fn for_trainer(settings: &Settings) -> Self {
        let state_file = settings.state_file.map(|format| match format {
            StateFormat::Coach => Layout::Coach,
            StateFormat::Tensorflow => Layout::Tensorflow,
        });
        Self { state_file, ..Self::default() }
    }

    /// What a publisher brings back of its own run.
    pub fn for_restore(settings: &Settings) -> Self {
        Self { share_of: settings.place.filter(|_| settings.restore == Restore::Share), ..Self::default() }
    }

    /// With `restore: share`, keeps this node's files and those of every node. A commit that was saved by another
    /// number of nodes stays whole, since any node may then need any file.
    fn narrow(&self, mut manifest: Arc<Manifest>) -> Arc<Manifest> {
        let is_sharing = |place: &Place| manifest.nodes == Some(place.savers) && place.rank < place.savers;
        if let Some(place) = self.share_of.filter(is_sharing) {
            let entries = &mut Arc::make_mut(&mut manifest).entries;
            entries.retain(|entry| !entry.alias && entry.node.is_none_or(|node| node == place.rank));
        }
        manifest
    }

    pub(super) fn for_companion(&self) -> Self {
        Self { is_companion: true, ..self.clone() }
    }

    pub(super) fn beside(&self, taken: &BTreeSet<RelPath>) -> Self {
        Self { taken: Some(Arc::new(taken.clone())), state_file: None, ..self.for_companion() }
    }

    /// Gives the commit the state file of the reader's kind, in place of its own.
    fn convert(&self, whole: Arc<Manifest>) -> Result<Arc<Manifest>> {
        let Some(layout) = self.state_file.filter(|layout| layout.name() != whole.layout) else {
            return Ok(whole);
        };
        let mut manifest = Arc::unwrap_or_clone(whole);
        let refusal = Error::new(
            Kind::Usage,
            format!(
                "a {} state file cannot name {:?}, of the {} layout",
                layout.name(),
                manifest.name,
                manifest.layout
            ),
        );
        let path = layout.state_path().and_then(|path| RelPath::new(path).ok());
        let state = manifest.entries.iter_mut().find(|entry| entry.state && Layout::is_state(&entry.path));
        let (Some(state), Some(path), Some(bytes)) =
            (state, path, layout::state_naming(layout, &manifest.name))
        else {
            return Err(refusal.remedy("leave --state-file out"));
        };
        (state.path, state.content) = (path, Content::File(Stored::inline(bytes, true)));
        (manifest.layout, manifest.needs) = (layout.name().into(), Vec::new());
        Ok(Arc::new(manifest))
    }

    pub fn is_whole(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty() && !self.is_linked && !self.is_companion
    }

    pub fn wants(&self, path: &RelPath) -> bool {
        (self.include.is_empty() || self.include.matches_within(path.as_str()))
            && !self.exclude.matches_within(path.as_str())
    }

    /// Also returns what it has put before each path: a folder named for `id`, or nothing.
    pub fn apply(
        &self,
        whole: Arc<Manifest>,
        id: &CommitId,
        ledger: &Ledger,
    ) -> Result<(Arc<Manifest>, String)> {
        let whole = self.convert(self.narrow(whole))?;
        if self.is_whole() {
            return Ok((whole, String::new()));
        }
        let mut manifest = Arc::unwrap_or_clone(whole);
        let is_free = |path: &RelPath| self.taken.as_ref().is_some_and(|taken| !taken.contains(path));
        manifest
            .entries
            .retain(|entry| !self.is_companion || !entry.state && !entry.shared || is_free(&entry.path));
        let leaves = manifest.entries.iter().filter(|entry| entry.content != Content::Directory);
        let folders: BTreeSet<_> =
            leaves.filter(|entry| self.wants(&entry.path)).flat_map(|entry| entry.path.ancestors()).collect();
        let has_patterns = !self.include.is_empty() || !self.exclude.is_empty();
        manifest.entries.retain(|entry| match entry.content {
            Content::Directory => !has_patterns || folders.contains(&entry.path),
            _ => entry.state || self.wants(&entry.path),
        });
        let kept: BTreeSet<_> = manifest.files().map(|(entry, _)| entry.path.as_str().to_owned()).collect();
        manifest.entries.retain(|entry| !entry.alias || kept.contains(&entry.original()));
        if manifest.data_files().next().is_none() {
            return Err(Error::new(
                Kind::Usage,
                format!("no file of {:?} is left to install", manifest.name),
            )
            .remedy("check --include and --exclude; a pattern without '/' matches a name at any depth"));
        }
        let is_one_thing = manifest
            .entries
            .iter()
            .all(|entry| entry.state || entry.shared || entry.path.is_at_or_inside(&manifest.name));
        if !self.is_linked || is_one_thing && manifest.step.is_some() {
            return Ok((Arc::new(manifest), String::new()));
        }
        manifest.name = format!("commit-{id}");
        // Versions of a fixed name are ordered as they arrive, so that the last few stay.
        let known = ledger.held.iter().find(|held| held.name == manifest.name).and_then(|held| held.step);
        let next =
            ledger.held.iter().filter_map(|held| held.step).max().map_or(0, |step| step.saturating_add(1));
        manifest.step = manifest.step.or(known).or(Some(next));
        let folder = format!("{}/", manifest.name);
        for entry in &mut manifest.entries {
            let nested = RelPath::new(format!("{folder}{}", entry.path.as_str()));
            entry.path =
                nested.map_err(|fault| Error::new(Kind::Other, fault).remedy("follow without --link"))?;
        }
        Ok((Arc::new(manifest), folder))
    }
}
