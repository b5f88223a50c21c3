//! A fork until every copy has answered, against what its parts cost one at a time.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;

use super::guest::{Guest, Workload};
use super::report::{Figure, Goal, Row, Subject, Unit};
use super::run::Run;
use super::tenant::short_of_room;
use super::timed;

pub const SUBJECT: Subject = Subject {
    id: "fork",
    unit: Unit::Ms,
    goal: Goal::AtMost(1.3),
};

pub async fn measure(run: &Run<'_>, workload: Workload) -> Result<Row> {
    let count = run.options.forks;
    let cores = run.metrics(&run.home).await?.value("thawbox_host_cpus")?;
    let tenant = run.tenant().await?;
    let parent = Guest::working(run, &tenant, workload).await?;
    tenant.save(parent.id, "checkpoint").await?;
    // A fork into one does not have the guest sync as a checkpoint does, so neither is left anything to sync.
    let step = async || {
        parent.small_step().await?;
        tenant.exec(parent.id, &["sync"]).await
    };
    let (mut forks, mut baselines) = (Vec::new(), Vec::new());
    for _ in run.samples("fork") {
        step().await?;
        let (copies, took) = timed(async {
            let request = json!({"count": count, "node": run.home});
            let forked = tenant.act(parent.id, "fork", request).await;
            let copies = forked.map_err(short_of_room)?.sandbox_ids;
            try_join_all(copies.iter().map(|&copy| tenant.greet(copy))).await?;
            Ok(copies)
        })
        .await?;
        ensure!(
            copies.len() == count as usize,
            "the fork made {} copies",
            copies.len()
        );
        forks.push(took);
        try_join_all(copies.iter().map(|&copy| tenant.client.delete(copy))).await?;

        step().await?;
        let (saved, checkpoint) = timed(tenant.save(parent.id, "checkpoint")).await?;
        let (copy, restore) = timed(tenant.restore(&run.home, saved.id)).await?;
        baselines.push(checkpoint + restore.mul_f64(f64::from(count) / cores));
        tenant.client.delete(copy).await?;
    }
    let measure = Figure::of_times(format!("fork {count}, until each has answered"), &forks);
    let baseline = format!("a checkpoint, and {count} restores over {cores} cores");
    Ok(SUBJECT.measured(measure, Some(Figure::of_times(baseline, &baselines))))
}
