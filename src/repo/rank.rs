//! Tells a second node of one rank from the replacement of a node that is gone. The newcomer asks, in the rank's claim, and
//! a holder that is alive answers. No commit rests on this: without it, the two would only restart the job for ever.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::prefix::Repo;
use super::this_process;
use crate::error::{Error, Kind, Result};
use crate::model::head::Holder;
use crate::model::time::Timestamp;
use crate::model::{document, id, keys, limits};
use crate::store::Etag;
use crate::transfer::Fetched;

/// A holder looks this often in its `lease_ttl`, and is given up on after two looks' time.
const LOOKS_PER_TTL: u32 = 3;
/// A claim that stays only costs the next node that wait.
const RELEASE_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ClaimState {
    Held,
    /// Another node wants the rank.
    Asked,
    /// The holder's answer once it has been told to stop.
    Stopping,
    Free,
}

#[derive(Clone, Serialize, Deserialize)]
struct ClaimRecord {
    holder: Holder,
    attempt: Option<String>,
    state: ClaimState,
    /// Unique to each write, so that an ETag never repeats.
    token: String,
}

/// What a node remembers between looks.
#[derive(Default)]
struct ClaimHistory {
    /// Whom it has asked, or seen asked, and when.
    asked: Option<(String, Instant)>,
    has_held: bool,
}

#[derive(Debug, PartialEq)]
enum Move {
    Wait,
    /// Writes the claim as ours.
    Hold(ClaimState),
    Ask,
    GiveUp,
}

pub struct RankClaim {
    repo: Repo,
    rank: u32,
    own: Holder,
    /// Cancelled once the rank is ours, or the store has refused to tell.
    pub settled: CancellationToken,
}

impl RankClaim {
    /// `id` is that of the node's directory.
    pub fn new(repo: &Repo, rank: u32, id: &str) -> Self {
        let own = this_process::holder(id, repo.settings.lease_ttl);
        Self { repo: repo.clone(), rank, own, settled: CancellationToken::new() }
    }

    /// Takes the rank and answers for it. It ends only if a node that is alive has it.
    pub async fn keep(&self, is_stopping: impl Fn() -> bool) -> Error {
        let mut history = ClaimHistory::default();
        loop {
            match self.look(&mut history, is_stopping()).await {
                Err(error) if error.kind == Kind::LeaseHeld => return error,
                // The node's own start meets the same refusal, and reports it or creates the bucket.
                Err(error) if !matches!(error.kind, Kind::Unreachable | Kind::Conflict) => {
                    self.settled.cancel()
                }
                _ => {}
            }
            let is_idle = history.has_held && history.asked.is_none();
            let between_looks = self.own.ttl() / LOOKS_PER_TTL;
            sleep(if is_idle { between_looks } else { between_looks.min(self.repo.settings.poll) }).await;
        }
    }

    pub async fn release(&self) {
        let released = async {
            match self.read().await? {
                (Some(claim), etag) if claim.holder.id == self.own.id => {
                    self.write(ClaimRecord { state: ClaimState::Free, ..claim }, etag).await
                }
                _ => Ok(()),
            }
        };
        let _ = timeout(RELEASE_PATIENCE, released).await;
    }

    async fn look(&self, history: &mut ClaimHistory, is_stopping: bool) -> Result<()> {
        let ((claim, etag), attempt) = (self.read().await?, &self.repo.settings.attempt);
        let answer = if is_stopping { ClaimState::Stopping } else { ClaimState::Held };
        let next = next_move(claim.as_ref(), (&self.own.id, attempt.as_deref(), answer), history);
        match (next, claim) {
            (Move::Hold(state), _) => {
                let holder = Holder { renewed: Timestamp::now(), ..self.own.clone() };
                self.write(
                    ClaimRecord { holder, attempt: attempt.clone(), state, token: String::new() },
                    etag,
                )
                .await?;
                *history = ClaimHistory { asked: None, has_held: true };
                self.settled.cancel();
            }
            (Move::Ask, Some(claim)) => {
                let holder = claim.holder.clone();
                self.write(ClaimRecord { state: ClaimState::Asked, ..claim }, etag).await?;
                if history.asked.replace((holder.id.clone(), Instant::now())).is_none() {
                    tracing::info!("waiting to see whether {holder}, which had rank {}, is gone", self.rank);
                }
            }
            (Move::GiveUp, Some(ClaimRecord { holder, .. })) => {
                let message =
                    format!("{holder} is already node {} of the job at {}", self.rank, self.repo.url());
                return Err(Error::new(Kind::LeaseHeld, message)
                    .remedy("give each node a --node-rank of its own, and each job a prefix of its own"));
            }
            (_, Some(claim)) if claim.state == ClaimState::Asked && claim.holder.id != self.own.id => {
                history.asked.take_if(|(id, _)| *id != claim.holder.id);
                history.asked.get_or_insert((claim.holder.id, Instant::now()));
            }
            _ => {}
        }
        Ok(())
    }

    /// A damaged claim counts as none.
    async fn read(&self) -> Result<(Option<ClaimRecord>, Option<Etag>)> {
        let key = keys::rank_claim(self.rank);
        Ok(match self.repo.transfer.fetch(&key, limits::INDEX_BYTES, None).await? {
            Fetched::Found(bytes, etag) => (document::decode(&bytes, &key).ok(), Some(etag)),
            Fetched::Absent | Fetched::Unchanged => (None, None),
        })
    }

    async fn write(&self, claim: ClaimRecord, over: Option<Etag>) -> Result<()> {
        let bytes = document::encode_sealed(&ClaimRecord { token: id::token(), ..claim })?;
        self.repo.transfer.swap(&keys::rank_claim(self.rank), bytes, over.as_ref()).await.map(drop)
    }
}

fn next_move(
    claim: Option<&ClaimRecord>,
    (id, attempt, answer): (&str, Option<&str>, ClaimState),
    history: &ClaimHistory,
) -> Move {
    let Some(claim) = claim.filter(|claim| claim.state != ClaimState::Free) else {
        return Move::Hold(answer);
    };
    let asked =
        history.asked.as_ref().filter(|(whom, _)| *whom == claim.holder.id).map(|(_, at)| at.elapsed());
    match claim.state {
        state if claim.holder.id == id => {
            let is_current = history.has_held && history.asked.is_none() && state != ClaimState::Asked;
            if is_current { Move::Wait } else { Move::Hold(answer) }
        }
        // Nodes of different attempts never meet, and the later attempt keeps the claim.
        _ if claim.attempt.as_deref() != attempt => {
            if history.has_held {
                Move::Wait
            } else {
                Move::Hold(answer)
            }
        }
        ClaimState::Held if asked.is_some() => Move::GiveUp,
        ClaimState::Asked if asked >= Some(claim.holder.ttl() * 2 / LOOKS_PER_TTL) => Move::Hold(answer),
        ClaimState::Asked => Move::Wait,
        _ => Move::Ask,
    }
}
