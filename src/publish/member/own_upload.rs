//! The upload of this node's share, from its start to its commit. At most one runs, and it is of the leader's present call.

use std::future::pending;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::delivery::{Delivered, OrderedUpload, SentBefore};
use crate::error::{Error, Kind, Result};
use crate::model::id::CommitId;
use crate::model::share::Answer;
use crate::model::team::Call;
use crate::publish::send::sender::FileSender;
use crate::retry::Backoff;

enum Sending {
    UnderWay(AbortOnDropHandle<Result<Delivered>>),
    Over(Answer),
}

#[derive(Default)]
pub struct OwnUpload {
    sending: Option<(CommitId, Sending)>,
    pub sent: SentBefore,
    /// The sender and the start of the last upload, until it is committed.
    pub uncommitted: Option<(FileSender, Instant)>,
    /// Why the last upload failed, and the pause before the next.
    pub refusal: Option<Error>,
    refusals: Backoff,
}

impl OwnUpload {
    pub fn start(&mut self, upload: OrderedUpload) {
        let id = upload.call.id.clone();
        let task = AbortOnDropHandle::new(tokio::spawn(upload.run().in_current_span()));
        self.sending = Some((id, Sending::UnderWay(task)));
    }

    pub fn drop_unless_for(&mut self, call: Option<&Call>) {
        self.sending.take_if(|(id, _)| call.is_none_or(|call| call.id != *id));
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.sending, Some((_, Sending::UnderWay(_))))
    }

    /// `None` if an upload may start.
    pub fn answer(&self) -> Option<Answer> {
        match &self.sending {
            Some((_, Sending::Over(answer))) => Some(answer.clone()),
            Some((_, Sending::UnderWay(_))) => Some(Answer::Sending),
            None if self.refusals.left().is_zero() => None,
            None => Some(Answer::Waiting("its last upload failed; see its log".into())),
        }
    }

    /// Never returns while none is under way.
    pub async fn end(&mut self) -> Result<Delivered> {
        let Some((_, Sending::UnderWay(task))) = &mut self.sending else { return pending().await };
        task.await.unwrap_or_else(|cause| Err(Error::new(Kind::Other, cause.to_string())))
    }

    pub fn note_end(&mut self, outcome: Result<Delivered>) {
        let answer = match outcome {
            Ok(Delivered { delivery, sent, sender, started }) => {
                self.refusals.succeed();
                (self.refusal, self.sent, self.uncommitted) = (None, sent, Some((sender, started)));
                Answer::Delivered(delivery)
            }
            Err(error) => {
                tracing::warn!("discarding the upload of this node's share: {error}");
                if error.kind != Kind::Changed {
                    self.refusals.fail();
                    self.refusal = Some(error.clone());
                }
                Answer::Waiting(error.to_string())
            }
        };
        if let Some((_, sending)) = &mut self.sending {
            *sending = Sending::Over(answer);
        }
    }
}
