//! The demo's table: each step's time, its logical bytes, and what it really cost the store.
//!
//! The cost is read from the node's own counters, outside the time that is shown.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::node::{Node, Traffic};
use crate::cli::output;
use crate::units::format_size;

pub fn header() -> Result<()> {
    columns("STEP", ["TIME", "LOGICAL", "ADDED", "FETCHED"])
}

pub struct Step {
    title: String,
    pub time: Duration,
    /// Absent for a step that stops its node, and so cannot ask it.
    pub traffic: Option<Traffic>,
}

impl Step {
    /// Times `work`, which has no node to measure.
    pub async fn time<T>(title: &str, work: impl Future<Output = Result<T>>) -> Result<(Self, T)> {
        let start = Instant::now();
        let outcome = work.await;
        let outcome = outcome.with_context(|| format!("the step \"{title}\" failed"))?;
        let step = Self {
            title: title.into(),
            time: start.elapsed(),
            traffic: None,
        };
        Ok((step, outcome))
    }

    pub async fn measure<T>(
        title: &str,
        node: &Node,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(Self, T)> {
        let before = node.traffic().await?;
        let (mut step, outcome) = Self::time(title, work).await?;
        let after = node.traffic().await?;
        step.traffic = Some(Traffic {
            added: after.added - before.added,
            fetched: after.fetched - before.fetched,
        });
        Ok((step, outcome))
    }

    pub fn print(self, logical: impl Into<Option<u64>>) -> Result<()> {
        let time = format!("{:.2} s", self.time.as_secs_f64());
        let (added, fetched) = self.traffic.map(|t| (t.added, t.fetched)).unzip();
        let [logical, added, fetched] =
            [logical.into(), added, fetched].map(|size| size.map_or("-".into(), format_size));
        columns(&self.title, [&time, &logical, &added, &fetched])
    }
}

/// Something that the last step showed to be true.
pub fn finding(text: impl std::fmt::Display) -> Result<()> {
    output::line(format_args!("    {text}"))
}

fn columns(step: &str, [time, logical, added, fetched]: [&str; 4]) -> Result<()> {
    output::line(format_args!(
        "{step:<37}{time:>9}{logical:>11}{added:>11}{fetched:>11}"
    ))
}
