//! The collector's series in the default Prometheus registry. Each node counts its own passes.

use std::sync::LazyLock;

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, register_int_counter, register_int_counter_vec,
    register_int_gauge,
};

use super::{CollectError, Report, Result};

struct Metrics {
    passes: IntCounterVec,
    deleted_objects: IntCounterVec,
    deleted_bytes: IntCounterVec,
    written_bytes: IntCounter,
    behind: IntGauge,
    last_success: IntGauge,
}

static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("each series is valid and registered once"));

/// Makes every series appear, at zero, before its first event.
pub fn register() {
    for outcome in ["done", "failed", "behind"] {
        METRICS.passes.with_label_values(&[outcome]);
    }
    count(&Report::default());
}

/// A pass that failed may still have deleted much.
pub fn record(report: &Report, outcome: &Result<()>, now: jiff::Timestamp) {
    let label = match outcome {
        Ok(()) => "done",
        Err(CollectError::Behind(_)) => "behind",
        Err(_) => "failed",
    };
    if label != "failed" {
        METRICS.behind.set((label == "behind").into());
    }
    if report.dry_run {
        return;
    }
    METRICS.passes.with_label_values(&[label]).inc();
    count(report);
    if outcome.is_ok() {
        METRICS.last_success.set(now.as_second());
    }
}

fn count(report: &Report) {
    for (kind, deleted) in report.by_kind() {
        METRICS
            .deleted_objects
            .with_label_values(&[kind])
            .inc_by(deleted.count);
        METRICS
            .deleted_bytes
            .with_label_values(&[kind])
            .inc_by(deleted.bytes);
    }
    METRICS
        .written_bytes
        .inc_by(report.compaction.written_bytes);
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        Ok(Self {
            passes: register_int_counter_vec!(
                "thawbox_gc_passes_total",
                "Passes of the collector on this node, dry runs aside.",
                &["outcome"]
            )?,
            deleted_objects: register_int_counter_vec!(
                "thawbox_gc_deleted_objects_total",
                "Objects that the collector deleted.",
                &["kind"]
            )?,
            deleted_bytes: register_int_counter_vec!(
                "thawbox_gc_deleted_bytes_total",
                "Bytes that the collector deleted.",
                &["kind"]
            )?,
            written_bytes: register_int_counter!(
                "thawbox_gc_written_bytes_total",
                "Bytes that compaction wrote."
            )?,
            behind: register_int_gauge!(
                "thawbox_gc_catalog_behind",
                "1 if this node's last pass stopped because the catalog is behind the bucket."
            )?,
            last_success: register_int_gauge!(
                "thawbox_gc_last_success_timestamp_seconds",
                "When this node last finished a pass."
            )?,
        })
    }
}
