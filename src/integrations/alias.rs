//! `--alias`: a fixed key for one file of the newest checkpoint. It is a link in the manifest, so recovery and a rollback
//! copy it as they do any plain key.

use crate::config::Settings;
use crate::model::manifest::{Content, Entry, Manifest, Stored};

/// The link that stands for the alias. It is `None` if the checkpoint has no file for it.
pub fn entry(manifest: &Manifest, settings: &Settings) -> Option<Entry> {
    let path =
        settings.alias.as_ref().filter(|alias| manifest.entries.iter().all(|entry| entry.path != **alias))?;
    let is_chosen = |(entry, _): &(&Entry, &Stored)| {
        entry.run_file.is_none()
            && settings.alias_of.as_ref().is_none_or(|of| of.matches_within(entry.path.as_str()))
    };
    let Some((original, _)) =
        manifest.data_files().filter(is_chosen).max_by_key(|(_, stored)| stored.sums.size)
    else {
        tracing::warn!("no file of {:?} matches --alias-of, so {path:?} is withdrawn", manifest.name);
        return None;
    };
    let target = "../".repeat(path.ancestors().count()) + original.path.as_str();
    let link = Entry::new(&original.node(), Content::Symlink { target });
    Some(Entry { path: path.clone(), shared: true, stands_in: true, alias: true, ..link })
}
