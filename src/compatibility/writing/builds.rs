//! A tenant's builds: one that made a release, one that failed, one under way and one only planned.

use serde_json::json;

use super::{Writer, tenants, typed};
use crate::catalog::{
    Build, BuildPlan, BuildState, LogLine, LogStream, NewRelease, Product, Release, Upload,
};
use crate::compatibility::guest::BOOT_VARIANT;
use crate::compatibility::images::Images;
use crate::failure::Failure;
use crate::ids::{BuildId, SandboxId};
use crate::store::{Image, PAGE_SIZE};
use crate::template::{DEFAULT_SHAPE, Recipe, release_attributes};
use crate::vault::Contents;

const NAME: &str = "tool";
const INPUT: &str = "sha256:input";
const STEP: &str = "step";

impl Writer<'_> {
    pub(super) async fn builds(&mut self, base: &Release) {
        let (catalog, recipe) = (self.node.catalog(), recipe(self, base));
        self.input().await;
        let build = self.submit(&recipe).await;
        self.run(&build, &recipe, base).await;

        let failed = self.submit(&recipe).await;
        let failure = Failure::invalid("steps[0]", "it exited with 1");
        assert!(catalog.end_build(failed.id, Some(&failure)).await.unwrap());
        self.submit(&recipe).await;
        let plan = BuildPlan {
            template: NAME.into(),
            tags: vec!["next".into()],
            vcpu: Some(2),
            memory_mib: Some(1024),
            disk_mib: None,
        };
        let planned = catalog.plan_build(self.tenant.id, &plan).await;
        self.unlisted.build_plans.push(planned.unwrap());
    }

    async fn input(&mut self) {
        let (catalog, tenant, len) = (self.node.catalog(), self.tenant.id, PAGE_SIZE as u64);
        let mut images = Images::default();
        images.resize(Image::Disk, len);
        images.fill(Image::Disk, [0], 6);
        let contents = Contents {
            attributes: json!({ "kind": "input" }),
            ..images.contents(None)
        };
        let commit =
            |upload: Upload| async move { catalog.add_input(tenant, INPUT, len, &upload).await };
        let author = self.author(Some(tenant));
        let written = self.node.vault.write(&author, contents, commit);
        written.await.unwrap();
        self.unlisted.inputs.push(INPUT.into());
    }

    async fn submit(&self, recipe: &Recipe) -> Build {
        let build = Build {
            id: BuildId::generate(),
            tenant: self.tenant.id,
            template: NAME.into(),
            tags: vec!["latest".into(), "removed".into()],
            origin: "base".into(),
            node: self.node.term().node,
            sandbox: SandboxId::generate(),
            shape: DEFAULT_SHAPE,
            state: BuildState::Building,
            steps: recipe.outline("base").into_iter().take(2).collect(),
            digest: None,
            added_bytes: 0,
            failure: None,
            created_at: self.node.tick(),
            completed_at: None,
        };
        let catalog = self.node.catalog();
        let submitted = catalog.submit_build(&build, recipe.owner, recipe, None);
        submitted.await.unwrap();
        build
    }

    async fn run(&mut self, build: &Build, recipe: &Recipe, base: &Release) {
        let (vault, catalog) = (&self.node.vault, self.node.catalog());
        let (author, base) = (self.author(recipe.owner), vault.open_root(base.root).await);
        let base = base.unwrap();
        let mut images = Images::read(&base);
        images.fill(Image::Disk, 9000..9003, 7);
        // An image that is all zeros has no tree.
        images.pages(Image::Modules).clear();
        let contents = Contents {
            attributes: json!({ "kind": "step" }),
            ..images.contents(Some(&base))
        };
        let commit = |upload: Upload| async move { catalog.cache_step(build, STEP, &upload).await };
        let step = vault.write(&author, contents, commit).await.unwrap();
        self.unlisted.cached_steps.push(STEP.into());
        let line = LogLine {
            number: 1,
            at: self.node.tick(),
            step: 1,
            stream: LogStream::Stdout,
            text: "made ✓".into(),
        };
        catalog.report_build(build.id, None, &[line]).await.unwrap();

        let contents = Contents {
            attributes: release_attributes(NAME, &recipe.settings),
            ..images.contents(Some(&step.snapshot))
        };
        let disk = vault.write_interim(&author, contents).await.unwrap();
        let release = self.release(recipe.owner, NAME, disk.snapshot.root(), &recipe.settings);
        self.expect(format!("release of {NAME}"), &images);
        let contents = self.boot(&release, &disk.snapshot);
        let boot = vault.write_interim(&author, contents).await.unwrap();
        let product = Product {
            release: &release,
            new: Some(NewRelease {
                likeness: "likeness",
                variant: BOOT_VARIANT,
                boot: boot.snapshot.root(),
            }),
        };
        catalog.publish(build, &product).await.unwrap();
        let removed = catalog.remove_tag(recipe.owner, NAME, "removed");
        assert!(removed.await.unwrap());
    }
}

/// It has every kind of step, and every setting.
fn recipe(writer: &Writer<'_>, base: &Release) -> Recipe {
    let e2b = |instruction| json!({"e2b": {"instruction": instruction, "force": false}});
    typed(json!({
        "owner": writer.tenant.id,
        "source": {"release": {"digest": base.digest}},
        "settings": {
            "shape": DEFAULT_SHAPE, "env": {"MODE": "test"}, "user": "app", "workdir": "/srv",
            "start": ["serve", "--port=80"], "ready": "test -e /run/ready",
            "ready_timeout": {"secs": 30, "nanos": 0},
            "network": tenants::policy(), "build": BuildId::generate(),
        },
        "steps": [
            {"run": {"command": "make", "user": "root"}},
            {"copy": {"input": INPUT, "path": "src", "to": "/srv", "owner": "app"}},
            {"env": {"A": "b"}},
            {"workdir": "/srv"},
            {"user": "app"},
            e2b(json!({"prepare": {"from_image": true}})),
            e2b(json!({"run": {"line": "make", "user": "root"}})),
            e2b(json!({"copy": {"input": INPUT, "path": "src", "to": "/srv", "owner": "app", "mode": 420}})),
            e2b(json!({"env": {"A": "b"}})),
            e2b(json!({"workdir": "/srv"})),
            e2b(json!({"user": "app"})),
            e2b(json!("finish")),
        ],
        "timeout": {"secs": 3600, "nanos": 0},
        "no_cache": false,
    }))
}
