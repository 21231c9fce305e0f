//! The one rule for a save that no trainer's signal has settled. Contradictions outrank a gap, a gap outranks evidence,
//! and no exit code speaks against a save.

use std::time::Duration;

use tokio::time::Instant;

use super::checkpoint::{Checkpoint, Status};
use super::context::{LastStop, SurveyContext, TrainerSeen};
use super::finding::Finding;
use super::likeness::LONGEST_PAUSE;
use super::seen::Rest;
use super::{files, numbers};
use crate::disk::ledger::Held;
use crate::model::evidence::Evidence;
use crate::model::node::Node;
use crate::model::{keys, series_id, time};

/// A trainer that has run on for this long has ended its save. It is half of NCCL's default timeout, after which a job
/// that hangs in a save is killed.
pub const LONG_REST: Duration = Duration::from_secs(300);

/// The files that date a checkpoint.
fn data(checkpoint: &Checkpoint) -> Vec<&Node> {
    let weights: Vec<_> = files::weights(&checkpoint.members).collect();
    if weights.is_empty() {
        checkpoint.files().filter(|node| !files::is_log(node)).collect()
    } else {
        weights
    }
}

/// How long the trainer is known to have run on after the checkpoint's last weights. Beside a plain sidecar only
/// its later writes, such as those to a log, show that.
pub fn outlived(context: SurveyContext, checkpoint: &Checkpoint) -> Duration {
    let data = data(checkpoint);
    let Some(last) = data
        .iter()
        .max_by_key(|node| (node.changed_ns, node.written_ns))
        .filter(|last| context.has_watched(last))
    else {
        return Duration::ZERO;
    };
    let mut memory = context.memory.lock();
    let times_ns = (last.changed_ns, last.written_ns);
    let fresh = || Rest { times_ns, since: Instant::now(), outlived: Duration::ZERO };
    let rest = memory.rests.entry(checkpoint.name.clone()).or_insert_with(fresh);
    if rest.times_ns != times_ns {
        *rest = fresh();
    }
    let known = match context.rules.trainer {
        TrainerSeen::Running => rest.since.elapsed(),
        TrainerSeen::Gone => Duration::ZERO,
        TrainerSeen::Unknown => {
            let logs =
                context.tree.nodes().iter().filter(|node| files::is_log(node) && context.has_watched(node));
            let after_ns = logs.map(|log| log.written_ns.saturating_sub(last.written_ns)).max().unwrap_or(0);
            Duration::from_nanos(after_ns.max(0) as u64).min(rest.since.elapsed() + context.rules.settle)
        }
    };
    rest.outlived = rest.outlived.max(known);
    rest.outlived
}

/// A trainer that holds a file open has not outlived its save, however long it stands still.
pub fn restart_rest(context: SurveyContext, name: &str) {
    context.memory.lock().rests.remove(name);
}

/// Gives the checkpoint its evidence, or the status that the lack of it calls for. `has_confirmed` says that a
/// confirmed save of its series is on the disk.
pub fn apply(context: SurveyContext, checkpoint: &mut Checkpoint, finding: Finding, has_confirmed: bool) {
    let finding = with_circumstances(context, checkpoint, finding);
    tracing::trace!("{:?} is found to be {finding:?}", checkpoint.name);
    let series = checkpoint.series();
    let is_in_series = |held: &&Held| !series_id::are_apart(held.series(), series.clone());
    let has_confirmed =
        has_confirmed || context.ledger.held.iter().filter(is_in_series).any(|held| held.evidence.confirms());
    let (why, may_lead) = match finding {
        Finding::Confirmed(evidence) => {
            checkpoint.needs_quiet |= matches!(evidence, Evidence::CleanEnd | Evidence::Succession);
            return checkpoint.evidence = evidence;
        }
        Finding::Contradicted(why) => return checkpoint.mark_incomplete(why),
        // The other nodes' shares may yet settle it.
        Finding::Open(why) => (why, !has_confirmed || context.holds_shares()),
        Finding::Unusual(why) | Finding::AwaitsSignal(why) | Finding::Gap(why) => (why, false),
    };
    (checkpoint.evidence, checkpoint.needs_quiet) = (Evidence::Lacking(why), true);
    if !may_lead && checkpoint.is_complete() {
        checkpoint.status = Status::Unconfirmed;
    }
}

/// Whether no numbered weights are newer, and `.finished` is.
fn is_last_save(context: SurveyContext, checkpoint: &Checkpoint) -> bool {
    let end_ns = data(checkpoint).iter().map(|node| node.written_ns).max();
    let is_later =
        |node: &&Node| Some(node.written_ns) > end_ns && numbers::read("", node.path.as_str()).is_some();
    !files::weights(context.tree.nodes()).any(|node| is_later(&node))
        && context.tree.file(keys::FINISHED).is_none_or(|marker| Some(marker.written_ns) >= end_ns)
}

/// Adds the evidence that does not lie in the save's files: an earlier commit of them, a clean end and a long rest.
fn with_circumstances(context: SurveyContext, checkpoint: &Checkpoint, finding: Finding) -> Finding {
    if matches!(finding, Finding::Confirmed(_) | Finding::Contradicted(_)) {
        return finding;
    }
    let (rules, outlived) = (context.rules, outlived(context, checkpoint));
    let committed =
        context.ledger.held.iter().rev().find(|held| held.evidence.confirms() && held.has(data(checkpoint)));
    let is_old =
        || rules.is_once && checkpoint.files().all(|node| time::age(node.written_ns) > LONGEST_PAUSE);
    let is_in_doubt =
        |node: &Node| context.ledger.held.iter().any(|held| !held.evidence.confirms() && held.has([node]));
    let is_users = || {
        rules.last_stop == LastStop::AtRest
            && !data(checkpoint).iter().any(|node| context.has_watched(node) || is_in_doubt(node))
    };
    // A run that ends well has loaded the save that it was given, and says nothing of another that it never touched.
    let is_bystander = || {
        let is_left = |node: &&Node| !context.has_watched(node) && is_in_doubt(node);
        data(checkpoint).iter().all(is_left)
            && !context.ledger.held.last().is_some_and(|base| base.has(data(checkpoint)))
    };
    match finding {
        Finding::Gap(_) if rules.is_marked_finished && is_last_save(context, checkpoint) => {
            Finding::Confirmed(Evidence::Signal)
        }
        Finding::Gap(_) => finding,
        Finding::Open(_) if let Some(held) = committed => Finding::Confirmed(held.evidence.clone()),
        _ if outlived >= LONG_REST => Finding::Confirmed(Evidence::LongRest),
        _ if rules.is_final && !rules.is_once && is_bystander() => finding,
        _ if rules.is_final => Finding::Confirmed(Evidence::CleanEnd),
        Finding::AwaitsSignal(_) if is_old() => Finding::Confirmed(Evidence::CleanEnd),
        Finding::AwaitsSignal(why) if outlived >= LONGEST_PAUSE => Finding::Open(why),
        Finding::Open(_) | Finding::Unusual(_) if rules.is_vouched || is_users() => {
            Finding::Confirmed(Evidence::CleanEnd)
        }
        finding => finding,
    }
}
