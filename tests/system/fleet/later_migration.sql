-- What a later release might add: nothing that an older build's statements must know of.
ALTER TABLE sandboxes ADD COLUMN later TEXT NOT NULL DEFAULT '';
ALTER TABLE snapshots ADD COLUMN later BIGINT;
ALTER TABLE operations ADD COLUMN later TEXT;
ALTER TABLE nodes ADD COLUMN later TEXT;
CREATE TABLE later_things (id TEXT PRIMARY KEY, sandbox_id TEXT NOT NULL REFERENCES sandboxes);
CREATE INDEX sandboxes_by_later ON sandboxes (later);
