-- Version 1. Times are microseconds since the epoch; columns named *_json hold JSON.

CREATE TABLE tenants (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    key_id TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    tenant_id TEXT NOT NULL REFERENCES tenants,
    digest TEXT NOT NULL UNIQUE,
    role TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    -- Names the data directory, which tells a restart from a second node with the same name.
    home TEXT NOT NULL,
    url TEXT NOT NULL,
    -- Which snapshots its hypervisors can restore.
    fingerprints_json TEXT NOT NULL,
    lease_expires_at BIGINT NOT NULL
);

-- An upload is registered before its first object is written, so no object is ever unaccounted for.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    key_id TEXT NOT NULL,
    node TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    committed_at BIGINT
);

CREATE TABLE packs (
    id TEXT PRIMARY KEY,
    upload_id TEXT NOT NULL REFERENCES uploads,
    key_id TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX packs_by_age ON packs (key_id, created_at);

-- A release is a disk and a kernel.
CREATE TABLE releases (
    digest TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    root TEXT NOT NULL,
    disk_mib BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE tags (
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    digest TEXT NOT NULL REFERENCES releases,
    PRIMARY KEY (name, tag)
);

-- A release, booted for one shape, hypervisor and agent.
CREATE TABLE boots (
    digest TEXT NOT NULL REFERENCES releases,
    variant TEXT NOT NULL,
    root TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (digest, variant)
);

CREATE TABLE pools (
    template TEXT NOT NULL,
    shape_json TEXT NOT NULL,
    min_size BIGINT NOT NULL,
    max_size BIGINT NOT NULL,
    PRIMARY KEY (template, shape_json)
);

-- A deleted sandbox keeps its row, which describes the checkpoints that outlive it.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    tenant_id TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    template TEXT NOT NULL,
    template_digest TEXT NOT NULL,
    shape_json TEXT NOT NULL,
    env_json TEXT NOT NULL,
    metadata_json TEXT NOT NULL,
    state TEXT NOT NULL,
    setback_json TEXT NOT NULL,
    owner TEXT,
    -- Rises with every change of owner. Every write by an owner checks it.
    generation BIGINT NOT NULL,
    -- The snapshot that it would wake from, which may be another sandbox's, and may be deleted.
    head TEXT,
    emulated BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant_id, id) WHERE state <> 'deleted';
CREATE INDEX sandboxes_by_owner ON sandboxes (owner) WHERE owner IS NOT NULL;
CREATE INDEX sandboxes_by_head ON sandboxes (head);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    tenant_id TEXT NOT NULL REFERENCES tenants,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes,
    root TEXT NOT NULL,
    reason TEXT NOT NULL,
    label TEXT,
    fingerprint_json TEXT NOT NULL,
    logical_bytes BIGINT NOT NULL,
    added_bytes BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    deleted_at BIGINT
);
CREATE INDEX snapshots_by_tenant ON snapshots (tenant_id, id);
CREATE INDEX snapshots_by_sandbox ON snapshots (sandbox_id, id);

CREATE TABLE operations (
    id TEXT PRIMARY KEY,
    tenant_id TEXT NOT NULL REFERENCES tenants,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes,
    turn BIGINT NOT NULL,
    request_id TEXT NOT NULL,
    action_json TEXT NOT NULL,
    -- Runs it if the sandbox has no owner by then. Once it has started, the node that runs it.
    node TEXT NOT NULL,
    -- The fork that this create belongs to.
    part_of TEXT REFERENCES operations,
    progress TEXT NOT NULL,
    outcome_json TEXT,
    created_at BIGINT NOT NULL,
    started_at BIGINT,
    completed_at BIGINT,
    updated_at BIGINT NOT NULL,
    UNIQUE (sandbox_id, turn)
);
CREATE INDEX operations_by_fork ON operations (part_of) WHERE part_of IS NOT NULL;
CREATE INDEX open_operations ON operations (sandbox_id, turn) WHERE completed_at IS NULL;

CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    tenant_id TEXT NOT NULL REFERENCES tenants,
    sandbox_id TEXT NOT NULL REFERENCES sandboxes,
    process_id TEXT NOT NULL,
    -- The command, until it has started. Clearing it keeps a later attach from running it again.
    start_json TEXT,
    created_at BIGINT NOT NULL
);
CREATE INDEX sessions_by_age ON sessions (created_at);

CREATE TABLE idempotency_keys (
    tenant_id TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    request_digest TEXT NOT NULL,
    -- The operation or session that the first request made.
    made TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (tenant_id, name)
);
CREATE INDEX idempotency_keys_by_age ON idempotency_keys (created_at);
