CREATE TABLE tailrace_schema (version integer PRIMARY KEY);
INSERT INTO tailrace_schema (version) VALUES (1);

CREATE TABLE tailrace_queues (
    name     text COLLATE "C" PRIMARY KEY,
    kind     text NOT NULL CHECK (kind IN ('work', 'parking')),
    parks_in text COLLATE "C", -- set for a subscription's queue
    paused   boolean NOT NULL DEFAULT false
);

CREATE TABLE tailrace_bindings (
    topic text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL REFERENCES tailrace_queues (name) ON DELETE CASCADE,
    PRIMARY KEY (topic, queue)
);

CREATE TABLE tailrace_leases (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue      text COLLATE "C" NOT NULL,
    expires_at bigint NOT NULL -- Unix milliseconds
);
CREATE INDEX tailrace_leases_queue ON tailrace_leases (queue);

-- Lending changes no indexed column, and finds room on the row's own page, so it writes to no index.
-- Vacuum never truncates these tables, which would lock them.
CREATE TABLE tailrace_messages (
    id         bigserial PRIMARY KEY,
    due_at     bigint NOT NULL,           -- Unix milliseconds; 0 in a parking queue
    owner      bigint NOT NULL DEFAULT 0, -- its lease, if that exists
    size       integer NOT NULL,          -- of its body, in bytes
    deliveries integer NOT NULL DEFAULT 0,
    queue      text COLLATE "C" NOT NULL
) WITH (fillfactor = 45, autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on, vacuum_truncate = false);
CREATE INDEX tailrace_messages_due ON tailrace_messages (queue, due_at, id);

-- Apart from its message, so that lending one does not rewrite its payload. A small one is not worth compressing.
CREATE TABLE tailrace_bodies (
    id       bigint PRIMARY KEY,
    envelope bytea NOT NULL, -- JSON in UTF-8: id, key, headers and properties
    payload  bytea
) WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
ALTER TABLE tailrace_bodies ALTER payload SET STORAGE EXTERNAL;

-- A foreign key would do this with a query for each row, and check each insert with another.
CREATE FUNCTION tailrace_delete_bodies() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM tailrace_bodies WHERE id = ANY (ARRAY(SELECT id FROM deleted));
    RETURN NULL;
END $$;
CREATE TRIGGER tailrace_delete_bodies AFTER DELETE ON tailrace_messages
    REFERENCING OLD TABLE AS deleted FOR EACH STATEMENT EXECUTE FUNCTION tailrace_delete_bodies();

CREATE TABLE tailrace_journal (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue      text COLLATE "C" NOT NULL,
    written_at bigint NOT NULL, -- Unix milliseconds
    record     bytea NOT NULL
);
CREATE INDEX tailrace_journal_queue ON tailrace_journal (queue, id);
