//! The builds that run on this node.
//!
//! Each has a task, which keeps its row in the catalog up to date and drops its work, VMs and all,
//! as soon as the catalog refuses that. Nothing that a tenant can use changes before the last write.

mod disks;
mod job;
mod workshop;

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use prometheus::{IntCounterVec, opts};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::transcript::Transcript;
use super::{Recipe, Templates};
use crate::catalog::{Build, BuildState, Catalog, CatalogError};
use crate::failure::{Code, Failure};
use crate::ids::BuildId;
use crate::oci::Login;
use crate::telemetry::register;
use crate::units::{format_duration, format_size};

const REPORT_EVERY: Duration = Duration::from_millis(200);
/// Even with no news, since that is how a build learns that it must stop.
const ASK_EVERY: Duration = Duration::from_secs(1);
/// A node that is not told of a build in this time never will be.
const BEGUN_WITHIN: Duration = Duration::from_secs(60);
/// The end of the node's term fails whatever is left.
const CLOSE_WITHIN: Duration = Duration::from_secs(5);

static BUILDS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Builds of templates that ended on this node.";
    register(IntCounterVec::new(
        opts!("thawbox_template_builds_total", help),
        &["state"],
    ))
});

pub struct Builder {
    templates: Arc<Templates>,
    running: Mutex<HashSet<BuildId>>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Builder {
    pub fn new(templates: Arc<Templates>) -> Arc<Self> {
        for state in [
            BuildState::Succeeded,
            BuildState::Failed,
            BuildState::Canceled,
        ] {
            BUILDS.with_label_values(&[state.to_string()]);
        }
        Arc::new(Self {
            templates,
            running: Mutex::default(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Runs a build that was given to this node, unless it does already, and awaits `afterwards` if that succeeds.
    pub fn begin(
        self: &Arc<Self>,
        id: BuildId,
        login: Option<Login>,
        afterwards: impl Future<Output = ()> + Send + 'static,
    ) {
        if !self.running.lock().insert(id) {
            return;
        }
        let builder = self.clone();
        let task = async move {
            let running = std::panic::AssertUnwindSafe(builder.run(id, login)).catch_unwind();
            let outcome = running
                .await
                .unwrap_or_else(|_| Err(Code::Internal.because("the build panicked")));
            let state = builder.conclude(id, outcome.err()).await;
            BUILDS.with_label_values(&[state.to_string()]).inc();
            if state == BuildState::Succeeded {
                afterwards.await;
            }
            builder.running.lock().remove(&id);
        };
        self.tasks
            .spawn(task.instrument(tracing::info_span!(parent: None, "build", build_id = %id)));
    }

    /// Fails the builds that were given to this node by one that died before it could say so.
    pub async fn fail_forgotten(&self) -> Result<(), Failure> {
        let given = self
            .catalog()
            .builds_on(&self.templates.host.node, BEGUN_WITHIN)
            .await?;
        for id in given {
            if !self.running.lock().contains(&id) {
                let failure = Code::ServiceUnavailable
                    .because("the build never reached its node: build again");
                self.catalog().end_build(id, Some(&failure)).await?;
            }
        }
        Ok(())
    }

    /// Fails every build.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        let _ = timeout(CLOSE_WITHIN, self.tasks.wait()).await;
    }

    async fn run(&self, id: BuildId, login: Option<Login>) -> Result<(), Failure> {
        let (host, catalog) = (&self.templates.host, self.catalog());
        let term = host.vault.lease.term()?;
        let recipe: Recipe = catalog.insist(|| catalog.recipe(id, &term)).await?;
        let build = catalog.insist(|| catalog.build(id)).await?;
        let build = build.ok_or_else(|| Failure::not_found("build", id))?;
        let memory = host.memory.collect(build.sandbox);
        let memory = memory.map_or_else(|| host.memory.reserve(build.shape), Ok)?;
        let transcript = Transcript::new(build.steps.clone());

        let made = tokio::select! {
            biased;
            () = self.closing.cancelled() => Err(Code::ServiceUnavailable.because(format!(
                "node {} is shutting down: build again, and the steps that ended are not run twice", host.node
            ))),
            () = sleep(recipe.timeout) => Err(Code::OperationFailed.because(format!(
                "the build's timeout of {} is over", format_duration(recipe.timeout)
            ))),
            refusal = self.keep_reporting(&build, &transcript) => Err(refusal),
            made = Box::pin(job::run(&self.templates, &build, &recipe, login, &transcript)) => made,
        };
        drop(memory);
        let outcome = match made {
            Ok(made) => self.publish(&build, &made, &transcript).await,
            Err(failure) => {
                let step = transcript.step();
                let problem = format!(
                    "step {} ({}) failed: {failure}",
                    step.number, step.description
                );
                Err(failure.code.because(problem))
            }
        };
        if let Err(failure) = &outcome {
            transcript.fail(failure.message.clone());
            // A build that must stop is refused, and has its failure all the same.
            let _ = catalog.insist(|| self.report(&build, &transcript)).await;
        }
        outcome
    }

    async fn publish(
        &self,
        build: &Build,
        made: &job::Made,
        transcript: &Transcript,
    ) -> Result<(), Failure> {
        transcript.say(format!(
            "made {}@{}, which adds {}",
            build.template,
            made.release.digest,
            format_size(made.added_bytes())
        ));
        let (catalog, product) = (self.catalog(), made.product());
        catalog.insist(|| self.report(build, transcript)).await?;
        Ok(catalog.insist(|| catalog.publish(build, &product)).await?)
    }

    async fn conclude(&self, id: BuildId, failure: Option<Failure>) -> BuildState {
        let (catalog, Some(failure)) = (self.catalog(), failure) else {
            tracing::info!("a build succeeded");
            return BuildState::Succeeded;
        };
        // Its message may hold a tenant's commands and their output.
        tracing::info!(code = ?failure.code, "a build stopped");
        if let Err(error) = catalog
            .insist(|| catalog.end_build(id, Some(&failure)))
            .await
        {
            tracing::warn!(%error, "cannot record the end of a build");
        }
        let build = catalog.build(id).await.ok().flatten();
        build
            .map(|build| build.state)
            .filter(|state| *state == BuildState::Canceled)
            .unwrap_or(BuildState::Failed)
    }

    /// Returns why the build must stop. Cancel-safe.
    async fn keep_reporting(&self, build: &Build, transcript: &Transcript) -> Failure {
        let mut asked_at = Instant::now();
        loop {
            sleep(REPORT_EVERY).await;
            if transcript.news().is_empty() && asked_at.elapsed() < ASK_EVERY {
                continue;
            }
            match self.report(build, transcript).await {
                Ok(()) => asked_at = Instant::now(),
                Err(CatalogError::Unavailable(_)) => sleep(ASK_EVERY).await,
                Err(refusal) => return refusal.into(),
            }
        }
    }

    async fn report(&self, build: &Build, transcript: &Transcript) -> Result<(), CatalogError> {
        loop {
            let news = transcript.news();
            let is_all = !news.more;
            self.catalog()
                .report_build(build.id, news.steps.as_deref(), &news.lines)
                .await?;
            transcript.reported(news);
            if is_all {
                return Ok(());
            }
        }
    }

    fn catalog(&self) -> &Catalog {
        &self.templates.host.catalog
    }
}
