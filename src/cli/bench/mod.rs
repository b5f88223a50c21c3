//! `thawbox bench`: measures a running fleet through its API, as a user's program would see it.
//!
//! Each row is a ratio to a baseline from the same run, so it means the same on any hardware.

mod warm_create;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::Action;
use super::client::Client;
use super::output::{self, Output, Progress};

#[derive(clap::Args)]
pub struct Bench {
    /// How often each measure is taken
    #[arg(long, value_name = "COUNT", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
}

#[derive(Serialize)]
struct Row {
    id: &'static str,
    measure: Timing,
    baseline: Timing,
    /// Of the two medians.
    ratio: f64,
    at_most: f64,
    reached: bool,
}

#[derive(Serialize)]
struct Timing {
    name: &'static str,
    p50_ms: f64,
    p95_ms: f64,
    samples: usize,
}

impl Timing {
    fn of(name: &'static str, mut times: Vec<Duration>) -> Self {
        times.sort();
        let nearest_rank = |percent: usize| {
            times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
        };
        Self {
            name,
            p50_ms: nearest_rank(50),
            p95_ms: nearest_rank(95),
            samples: times.len(),
        }
    }

    fn cells(&self, ratio: String, reach: String) -> [String; 6] {
        let [p50, p95] = [self.p50_ms, self.p95_ms].map(|ms| format!("{ms:.1} ms"));
        [
            self.name.into(),
            p50,
            p95,
            self.samples.to_string(),
            ratio,
            reach,
        ]
    }
}

impl Row {
    fn new(id: &'static str, measure: Timing, baseline: Timing, at_most: f64) -> Self {
        let ratio = measure.p50_ms / baseline.p50_ms;
        Self {
            id,
            measure,
            baseline,
            ratio,
            at_most,
            reached: ratio <= at_most,
        }
    }

    fn lines(&self) -> [[String; 6]; 2] {
        let reach = format!(
            "at most {}x: {}",
            self.at_most,
            if self.reached { "reached" } else { "missed" }
        );
        [
            self.measure.cells(format!("{:.2}x", self.ratio), reach),
            self.baseline.cells("baseline".into(), String::new()),
        ]
    }
}

impl Action for Bench {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let progress = Progress::start();
        let rows = [warm_create::measure(client, self.samples, &progress).await?];
        drop(progress);
        let lines: Vec<_> = rows.iter().flat_map(Row::lines).collect();
        let table = output::table(
            ["MEASURE", "P50", "P95", "SAMPLES", "RATIO", "GOAL"],
            &lines,
        );
        output.either(&json!({ "rows": rows }), table)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_compares_medians_and_says_when_it_misses() {
        let timing = |unit: u64| {
            Timing::of(
                "",
                (1..=20)
                    .rev()
                    .map(|n| Duration::from_secs(n * unit))
                    .collect(),
            )
        };
        let row = Row::new("", timing(2), timing(1), 1.5);
        assert_eq!(
            (row.baseline.p50_ms, row.baseline.p95_ms),
            (10_000.0, 19_000.0)
        );
        assert_eq!((row.ratio, row.reached), (2.0, false));
    }
}
