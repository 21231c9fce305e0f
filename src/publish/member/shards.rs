//! Uploads a node's shards of an export as side files, since no call ever asks for them. The leader hears that they are on
//! their way, so `.finished` waits for them.

use tokio::time::sleep;

use super::own_files;
use crate::error::Result;
use crate::layout::Layout;
use crate::model::account::NotSafe;
use crate::model::head::Head;
use crate::model::share::Message;
use crate::publish::find::share;
use crate::publish::leader_link::LeaderLink;
use crate::publish::setup::Setup;
use crate::side;

/// Returns those that could not be sent.
pub async fn send(
    setup: &Setup,
    link: &mut LeaderLink,
    generation: &str,
    head: &Head,
) -> Result<Vec<NotSafe>> {
    let Some(newest) = &head.newest else { return Ok(Vec::new()) };
    let tree = share::written_since_barrier(&setup.state).await?;
    let layout = Layout::chosen(setup.settings().layout).or(Layout::named(&newest.layout));
    // A node that has a whole set has only a copy of the leader's.
    let exports = own_files::groups(setup, &tree, layout, &newest.name)
        .into_values()
        .filter(|group| !group.has_all_shards());
    let shards = exports.flat_map(|group| group.shards().cloned().collect::<Vec<_>>());
    let shards = shards.filter(|node| !setup.state.is_synced(&node.path, node.stamp)).collect();
    let keep_saying = async {
        for count in 0.. {
            link.say(generation, Message::SendsShards(count), false).await?;
            sleep(setup.settings().lease_ttl).await;
        }
        Ok(Vec::new())
    };
    tokio::select! {
        biased;
        sent = side::send_alone(&setup.repo, &setup.state, shards, setup.trainer.state().may_be_killed()) => sent,
        failed = keep_saying => failed,
    }
}
