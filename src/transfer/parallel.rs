//! Runs jobs in parallel, no more at once than the link can use. The first error cancels the rest.

use std::ops::Range;
use std::pin::pin;

use tokio::task::JoinSet;

use super::Transfer;
use super::budget::Share;
use crate::disk::blocking;
use crate::error::{Error, Kind, Result};
use crate::model::digest;

impl Transfer {
    /// Gives their results in order.
    pub async fn each<T, Job>(
        &self,
        jobs: impl IntoIterator<Item = Job, IntoIter: Send> + Send,
    ) -> Result<Vec<T>>
    where
        T: Send + 'static,
        Job: Future<Output = Result<T>> + Send + 'static,
    {
        let mut running = Running::default();
        // Held inline, a job would add its size to the future of every caller.
        for job in jobs.into_iter().map(Box::pin) {
            while running.tasks.len() >= self.budget.jobs() {
                running.next().await?;
            }
            running.start(job);
        }
        running.finish().await
    }

    /// Runs work that keeps a core busy and holds that many bytes, once the budget has both.
    pub fn compute<T, Work>(
        &self,
        bytes: u64,
        work: Work,
    ) -> impl Future<Output = Result<T>> + Send + use<T, Work>
    where
        T: Send + 'static,
        Work: FnOnce() -> Result<T> + Send + 'static,
    {
        let budget = self.budget.clone();
        async move {
            let share = budget.take_core(bytes).await;
            blocking(move || {
                let _share = share;
                work()
            })
            .await
        }
    }

    /// Like `each`, for the blocks of a file. Each starts only once it has its share, so a file's length costs no memory.
    pub(super) async fn each_block<T, Job>(
        &self,
        size: u64,
        block_size: u64,
        job: impl Fn(usize, Range<u64>, Share) -> Job + Send,
    ) -> Result<Vec<T>>
    where
        T: Send + 'static,
        Job: Future<Output = Result<T>> + Send + 'static,
    {
        let mut running = Running::default();
        for (index, range) in digest::blocks(size, block_size).enumerate() {
            let mut share = pin!(self.budget.take(range.end - range.start, self.priority));
            let share = loop {
                tokio::select! {
                    biased;
                    ended = running.next(), if !running.tasks.is_empty() => ended?,
                    share = &mut share => break share,
                }
            };
            if size <= block_size {
                return job(index, range, share).await.map(|result| vec![result]);
            }
            running.start(job(index, range, share));
        }
        running.finish().await
    }
}

struct Running<T> {
    tasks: JoinSet<Result<(usize, T)>>,
    results: Vec<Option<T>>,
}

impl<T> Default for Running<T> {
    fn default() -> Self {
        Self { tasks: JoinSet::new(), results: Vec::new() }
    }
}

impl<T: Send + 'static> Running<T> {
    fn start(&mut self, job: impl Future<Output = Result<T>> + Send + 'static) {
        let index = self.results.len();
        self.results.push(None);
        self.tasks.spawn(async move { job.await.map(|result| (index, result)) });
    }

    async fn next(&mut self) -> Result<()> {
        if let Some(joined) = self.tasks.join_next().await {
            let (index, result) =
                joined.map_err(|cause| Error::new(Kind::Other, format!("a transfer failed: {cause}")))??;
            self.results[index] = Some(result);
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Vec<T>> {
        while !self.tasks.is_empty() {
            self.next().await?;
        }
        Ok(self.results.into_iter().flatten().collect())
    }
}
