//! Jobs that run in parallel and give their results in order. The first error cancels the rest.

use tokio::task::JoinSet;

use crate::error::{Error, Kind, Result};

pub struct Running<T> {
    pub tasks: JoinSet<Result<(usize, T)>>,
    results: Vec<Option<T>>,
}

impl<T> Default for Running<T> {
    fn default() -> Self {
        Self { tasks: JoinSet::new(), results: Vec::new() }
    }
}

impl<T: Send + 'static> Running<T> {
    pub fn start(&mut self, job: impl Future<Output = Result<T>> + Send + 'static) {
        let index = self.results.len();
        self.results.push(None);
        self.tasks.spawn(async move { job.await.map(|result| (index, result)) });
    }

    pub async fn next(&mut self) -> Result<()> {
        if let Some(joined) = self.tasks.join_next().await {
            let (index, result) =
                joined.map_err(|cause| Error::new(Kind::Other, format!("a transfer failed: {cause}")))??;
            self.results[index] = Some(result);
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Vec<T>> {
        while !self.tasks.is_empty() {
            self.next().await?;
        }
        Ok(self.results.into_iter().flatten().collect())
    }
}
