//! A build's three calls: to name it, to start it, and to follow it.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::history::{BuildUuid, Status};
use super::recipe::{Recipe, step_name};
use super::{DEFAULT_TAG, TemplateId, name_and_tag, our_tags};
use crate::api::e2b::control::snapshots::origin;
use crate::api::e2b::control::unsupported;
use crate::api::extract::{Posted, Query};
use crate::api::v1::limits;
use crate::api::witness::Target;
use crate::api::{Node, Result};
use crate::catalog::{Build, BuildPlan, Caller, LogLine, LogStream, StepState};
use crate::failure::{Code, Failure};
use crate::fleet::{Call, Origin};
use crate::ids::BuildId;
use crate::template::DEFAULT_SHAPE;

const MOST_LINES: i64 = 100;
const LARGEST_DISK_MIB: i64 = 131_072;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<i64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<i64>,
    min_free_disk_mb: Option<i64>,
    max_cpu_count: Option<i64>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<i64>,
}

#[derive(Serialize)]
struct Requested {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: BuildUuid,
    public: bool,
    names: [String; 1],
    aliases: [String; 1],
    tags: Vec<String>,
}

pub async fn request(fleet: Node, Posted(call, body): Posted<Request>) -> Result<Response> {
    for (field, most) in [
        ("maxCpuCount", body.max_cpu_count),
        ("maxMemoryMB", body.max_memory_mb),
    ] {
        if most.is_some() {
            let what = "a template's largest shape: a create may ask for any within the quota";
            return Err(unsupported::refuse(what, Some(field)).into());
        }
    }
    let (template, tag) = name_and_tag("name", &body.name)?;
    match origin(&fleet, call.tenant, &template).await {
        Ok(Origin::Snapshot { .. }) => {
            return Err(Failure::invalid("name", "it stands for a snapshot").into());
        }
        Err(failure) if failure.code != Code::NotFound => return Err(failure.into()),
        _ => {}
    }
    let mut tags = body.tags.unwrap_or_default();
    let tag = tag
        .or(tags.is_empty().then_some(DEFAULT_TAG))
        .map(String::from);
    tags.extend(tag.filter(|tag| !tags.contains(tag)));
    let size = |field, value: Option<i64>, range| {
        value
            .map(|value| limits::number::<u32>(field, value, range))
            .transpose()
    };
    let usual = DEFAULT_SHAPE.disk_mib;
    let free = size(
        "minFreeDiskMb",
        body.min_free_disk_mb,
        0..=LARGEST_DISK_MIB - i64::from(usual),
    )?;
    let plan = BuildPlan {
        template,
        tags: our_tags(&tags)?,
        vcpu: size("cpuCount", body.cpu_count, limits::VCPUS)?,
        memory_mib: size("memoryMB", body.memory_mb, limits::MEMORY_MIB)?,
        disk_mib: free.map(|free| usual + free),
    };
    let id = fleet.plan_build(call.tenant, &plan).await?;
    let requested = Requested {
        build_id: id.into(),
        public: false,
        names: [plan.template.clone()],
        aliases: [plan.template.clone()],
        template_id: plan.template,
        tags,
    };
    Ok((
        StatusCode::ACCEPTED,
        Extension(Target(id.into())),
        Json(requested),
    )
        .into_response())
}

enum Stage {
    Planned(BuildPlan),
    Begun(Box<Build>),
}

async fn find(fleet: &Node, caller: Caller, template: &str, id: BuildId) -> Result<Stage> {
    // In this order, since the one becomes the other.
    let stage = match fleet.build_plan(caller.tenant, id).await? {
        Some(plan) => Stage::Planned(plan),
        None => Stage::Begun(fleet.build(caller.tenant, id, Duration::ZERO).await?.into()),
    };
    match &stage {
        Stage::Planned(plan) if plan.template == template => Ok(stage),
        Stage::Begun(build) if build.template == template => Ok(stage),
        _ => Err(Failure::not_found("build", format!("{id} of {template}")).into()),
    }
}

pub async fn start(
    fleet: Node,
    caller: Caller,
    TemplateId(template): TemplateId,
    uuid: BuildUuid,
    Posted(call, recipe): Posted<Recipe>,
) -> Result<Response> {
    let id = uuid.into();
    let Stage::Planned(plan) = find(&fleet, caller, &template, id).await? else {
        return Err(Code::Conflict
            .because(format!("{id} has already begun"))
            .into());
    };
    let new = recipe.check(&fleet, caller.tenant, id, plan).await?;
    // Its id lets it begin only once, and the request's digest would let a password be guessed.
    let call = Call {
        idempotency: None,
        ..call
    };
    fleet.build_template(call, new).await?;
    Ok((StatusCode::ACCEPTED, Extension(Target(id.into()))).into_response())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LogWindow {
    logs_offset: Option<i64>,
    limit: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: BuildUuid,
    status: Status,
    /// E2B leaves it empty too.
    logs: [(); 0],
    log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

#[derive(Serialize)]
struct LogEntry {
    timestamp: Timestamp,
    message: String,
    level: &'static str,
    step: String,
}

#[derive(Serialize)]
struct Reason {
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

pub async fn status(
    fleet: Node,
    caller: Caller,
    TemplateId(template): TemplateId,
    uuid: BuildUuid,
    Query(window): Query<LogWindow>,
) -> Result<Json<Progress>> {
    let after = limits::number("logsOffset", window.logs_offset.unwrap_or(0), 0..=i64::MAX)?;
    let limit = limits::number("limit", window.limit.unwrap_or(MOST_LINES), 0..=MOST_LINES)?;
    let stage = find(&fleet, caller, &template, uuid.into()).await?;
    let mut progress = Progress {
        template_id: template,
        build_id: uuid,
        status: Status::Waiting,
        logs: [],
        log_entries: Vec::new(),
        reason: None,
    };
    let Stage::Begun(build) = stage else {
        return Ok(Json(progress));
    };
    // After the build, since an SDK stops once one that has ended shows no more lines.
    let (lines, _) = fleet
        .build_log(caller.tenant, build.id, after, limit, Duration::ZERO)
        .await?;
    let name = |step| step_name(step, build.steps.len());
    let entry = |line: LogLine| LogEntry {
        timestamp: line.at,
        level: match line.stream {
            LogStream::Failure => "error",
            LogStream::Build | LogStream::Stdout | LogStream::Stderr => "info",
        },
        message: line.text,
        step: name(line.step),
    };
    let failed = build
        .steps
        .iter()
        .find(|step| step.state == StepState::Failed);
    progress.status = build.state.into();
    progress.log_entries = lines.into_iter().map(entry).collect();
    progress.reason = (progress.status == Status::Error).then(|| Reason {
        message: match &build.failure {
            Some(failure) => failure.message.clone(),
            None => "the build was canceled".into(),
        },
        step: failed.map(|step| name(step.number)),
    });
    Ok(Json(progress))
}
