//! Holds a follower's markers back until the side files that were in the bucket before them are in the
//! directory. It holds back no checkpoint, and `.ready` only briefly.

use tokio::time::Instant;

use crate::model::id::CommitId;
use crate::repo::Latest;
use crate::side::{MARKER_PATIENCE, Rounds, Ticket};

/// `.ready`, and the commit that `.finished` follows.
type Occasion = (bool, Option<Option<CommitId>>);

pub struct Gate {
    pub rounds: Rounds,
    asked: Option<(Occasion, Ticket, Instant)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    Closed,
    AllButFinished,
    Open,
}

impl Gate {
    pub fn new(rounds: Rounds) -> Self {
        Self { rounds, asked: None }
    }

    /// `was_ready` says that `.ready` has nothing new to wait for.
    pub fn passage(&mut self, latest: &Latest, was_ready: bool) -> Passage {
        let occasion =
            (latest.ready, latest.finished.then(|| latest.source.as_ref().map(|source| source.id().clone())));
        if was_ready && !latest.finished {
            self.asked = None;
            return Passage::Open;
        }
        let asked = self.asked.take().filter(|(known, ..)| *known == occasion);
        let (_, ticket, since) =
            self.asked.insert(asked.unwrap_or_else(|| (occasion, self.rounds.ask(), Instant::now())));
        match self.rounds.outcome(*ticket) {
            Some(Ok(_)) => Passage::Open,
            None if !was_ready && since.elapsed() < MARKER_PATIENCE => Passage::Closed,
            _ if latest.finished => Passage::AllButFinished,
            _ => Passage::Open,
        }
    }

    /// Resolves when a round that it waits for has ended, and otherwise never.
    pub async fn news(&self) {
        match self.asked.as_ref().filter(|(_, ticket, _)| self.rounds.outcome(*ticket).is_none()) {
            Some((_, ticket, _)) => self.rounds.answered(*ticket).await,
            None => std::future::pending().await,
        }
    }
}
