//! What a contender for the lease reads before anything else: head, or else whether the prefix is empty.

use futures::future::{Either, select};

use crate::error::Result;
use crate::model::head::Head;
use crate::model::keys;
use crate::repo::prefix::{HeadVersion, Repo};

pub struct FirstLook {
    pub head: Option<HeadVersion>,
    /// There is no head, and no key but a probe's.
    is_empty: bool,
}

impl FirstLook {
    /// The listing is asked for beside head, and dropped once head is found.
    pub async fn take(repo: &Repo) -> Result<Self> {
        let is_empty = async {
            let page = repo.transfer.first_page("").await;
            page.is_ok_and(|page| {
                page.next.is_none() && page.objects.iter().all(|listed| listed.key.starts_with(keys::PROBES))
            })
        };
        Ok(match select(Box::pin(repo.head()), Box::pin(is_empty)).await {
            Either::Left((head, is_empty)) => {
                let head = head?;
                Self { is_empty: head.is_none() && is_empty.await, head }
            }
            Either::Right((is_empty, head)) => {
                let head = head.await?;
                Self { is_empty: head.is_none() && is_empty, head }
            }
        })
    }

    /// The head to begin with where there is none. In an empty prefix there is nothing to take account of.
    pub fn new_head(&self) -> Head {
        Head { surveyed: self.is_empty, ..Head::default() }
    }
}
