//! The followers, as `status` shows them and as `wait --for loaded` counts them. Both go by the followers' own reports, so one
//! with no name or no write access is in neither.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::output;
use crate::error::Result;
use crate::model::commit::{CheckpointLabel, Commit};
use crate::model::fleet::{FleetMember, FollowerState, GONE_AFTER, Goal};
use crate::model::text::MOST_NAMED;
use crate::model::time::spoken;
use crate::repo::fleet::FleetReader;
use crate::repo::{HeadVersion, Repo, View, tags};

/// What is amiss with it, in words.
fn condition(view: &View, member: &FleetMember) -> String {
    let report = &member.report;
    let target = member.target(&view.head);
    let label = |label: &Option<CheckpointLabel>| match label {
        Some(own)
            if target.is_some_and(|target| target.name == own.name && *target.version() != own.version) =>
        {
            format!("another version of {}", own.name)
        }
        Some(own) => own.name.clone(),
        None => "nothing since its start".into(),
    };
    let wanted = match (target, &report.tag) {
        (Some(target), Some(tag)) => format!("{tag} is on {}", target.name),
        (Some(target), None) => format!("the newest is {}", target.name),
        (None, Some(tag)) => format!("there is no tag {tag}"),
        (None, None) => "nothing is committed".into(),
    };
    let has = format!("has installed {} and loaded {}", label(&report.installed), label(&report.loaded));
    match (member.state(&view.head), &report.alarm) {
        (FollowerState::Silent, _) => {
            format!("{} has been silent for {}; it {has}", report.name, spoken(member.age))
        }
        _ if report.is_name_shared => {
            format!("{} is the name of more than one follower; give each a --name of its own", report.name)
        }
        (_, Some(alarm)) => format!("{} {has}: {alarm}", report.name),
        (_, None) if report.is_loading => {
            format!("{} {has}, and is waiting for its server; {wanted}", report.name)
        }
        (_, None) => format!("{} {has}; {wanted}", report.name),
    }
}

/// The JSON of `status`, and its rows.
pub fn describe(view: &View, mut members: Vec<FleetMember>) -> (Value, Vec<(&'static str, String)>) {
    members.retain(|member| !member.report.has_left);
    let state = |member: &FleetMember| member.state(&view.head);
    let in_state = |wanted| members.iter().filter(move |member| state(member) == wanted);
    let label = |label: &Option<CheckpointLabel>| label.as_ref().map(|label| output::label(view, label));
    let mut versions = BTreeMap::new();
    for loaded in members.iter().filter(|member| !member.is_silent()).flat_map(|member| &member.report.loaded)
    {
        versions.entry(&loaded.version).or_insert((loaded, 0)).1 += 1;
    }
    let mut versions: Vec<_> = versions.into_values().collect();
    versions.sort_by_key(|(label, _)| std::cmp::Reverse((label.step, label.created)));
    let versions: Vec<_> =
        versions.into_iter().map(|(label, count)| (output::label(view, label), count)).collect();
    let states = [
        ("current", FollowerState::Current),
        ("behind", FollowerState::Behind),
        ("failing", FollowerState::Failing),
        ("silent", FollowerState::Silent),
    ];
    let follower = |member: &FleetMember| {
        let report = &member.report;
        json!({
            "name": report.name,
            "tag": report.tag,
            "state": state(member),
            "installed": label(&report.installed),
            "loaded": label(&report.loaded),
            "alarm": report.alarm,
            "age_seconds": member.age.as_secs_f64(),
        })
    };
    let mut value = json!({
        "followers": Vec::from_iter(members.iter().map(follower)),
        "loaded": Vec::from_iter(versions.iter().map(|(label, count)| json!({ "commit": label, "followers": count }))),
    });
    states.iter().for_each(|(word, wanted)| value[word] = in_state(*wanted).count().into());
    let counts =
        states.iter().filter(|(word, _)| value[word] != 0).map(|(word, _)| format!("{} {word}", value[word]));
    let mut rows = vec![("followers", format!("{}: {}", members.len(), Vec::from_iter(counts).join(", ")))];
    rows.extend(
        versions
            .iter()
            .map(|(label, count)| ("loaded", format!("{count} on {}", output::name_and_id(label)))),
    );
    for (word, wanted) in states.into_iter().skip(1) {
        rows.extend(in_state(wanted).take(MOST_NAMED).map(|member| (word, condition(view, member))));
        let more = in_state(wanted).count().saturating_sub(MOST_NAMED);
        rows.extend((more > 0).then(|| (word, format!("and {more} more, which --json lists"))));
    }
    (value, if members.is_empty() { Vec::new() } else { rows })
}

/// One `wait --for loaded`.
#[derive(Default)]
pub struct LoadWait {
    /// The checkpoint that was named, if one was.
    name: Option<String>,
    count: Option<u32>,
    /// Its commit; or with no name, the newest when we first saw one. It stays, so that a fast trainer cannot outrun the wait.
    goal: Option<Commit>,
    head: Option<HeadVersion>,
    view: View,
    reader: FleetReader,
    /// The names of those that have loaded it.
    pub loaded: Vec<String>,
    /// How far the wait has got.
    pub progress: Option<String>,
}

impl LoadWait {
    pub fn new(name: Option<&str>, count: Option<u32>) -> Self {
        Self { name: name.map(|name| name.trim_end_matches('/').into()), count, ..Self::default() }
    }

    pub async fn is_over(&mut self, repo: &Repo) -> Result<bool> {
        self.head = repo.head_since(self.head.as_ref()).await?;
        let head = self.head.as_ref().map(|version| version.head.clone()).unwrap_or_default();
        self.view = repo.view_of(head, &self.view).await?;
        let (view, head) = (&self.view, &self.view.head);
        self.goal = match self.name.as_deref().filter(|name| *name != "last") {
            Some(name) => view
                .resolve_any(name)
                .ok()
                .filter(|commit| commit.is_current() || head.protects(&commit.id))
                .cloned()
                .or(self.goal.take()),
            // After a rollback the followers go back from it.
            None => self
                .goal
                .take()
                .filter(|goal| head.followed().is_some_and(|now| now.step >= goal.step))
                .or(head.followed().cloned()),
        };
        let goal = self.goal.as_ref().map(Goal::Committed).or(self.name.as_deref().map(Goal::Named));
        let mut members = self.reader.look(repo).await?;
        let reporting = members.iter().filter(|member| member.is_expected()).count();
        members.retain(|member| match (&repo.settings.tag, &member.report.tag) {
            (Some(wanted), own) => own.as_ref() == Some(wanted),
            (None, Some(_)) if self.name.is_some() => member
                .target(head)
                .zip(self.goal.as_ref())
                .is_some_and(|(own, goal)| own.version() == goal.version()),
            (None, _) => true,
        });
        let (loaded, mut lacking): (Vec<_>, Vec<_>) = members.into_iter().partition(|member| {
            let (is_tagged, own) = (member.report.tag.is_some(), member.report.loaded.as_ref());
            let is_abandoned =
                own.and_then(|own| view.of_version(&own.version)).is_some_and(|own| own.abandoned.is_some());
            (is_tagged || !is_abandoned)
                && member.has_loaded(head, goal.filter(|_| self.name.is_some() || !is_tagged))
        });
        let gone: Vec<_> =
            lacking.extract_if(.., |member| !member.is_expected()).filter(FleetMember::is_silent).collect();
        let needed = self.count.map_or((loaded.len() + lacking.len()).max(1), |count| count as usize);
        let why = match (&lacking[..], &repo.settings.tag) {
            ([], Some(tag)) if head.tags.get(tag).is_none() => tags::absent(repo, head, tag).to_string(),
            ([], _) if reporting > loaded.len() => {
                "the others follow another tag or checkpoint, as `ckpt-sync status` shows".into()
            }
            ([], _) => {
                "no other follower reports; one does if it has a --name and may write to the prefix".into()
            }
            _ => Vec::from_iter(lacking.iter().take(MOST_NAMED).map(|member| condition(view, member)))
                .join("; "),
        };
        self.progress = Some(format!("{} of {needed} followers have loaded it: {why}", loaded.len()));
        self.loaded = loaded.into_iter().map(|member| member.report.name).collect();
        let is_over = self.loaded.len() >= needed;
        if is_over && self.count.is_none() && !gone.is_empty() {
            let names =
                Vec::from_iter(gone.iter().take(MOST_NAMED).map(|member| member.report.name.as_str()));
            tracing::warn!(
                "not counting {}, which fell silent more than {} ago",
                names.join(", "),
                spoken(GONE_AFTER)
            );
        }
        Ok(is_over)
    }
}
