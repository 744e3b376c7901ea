CREATE TABLE tailrace_schema (version INTEGER NOT NULL);
INSERT INTO tailrace_schema (version) VALUES (1);

CREATE TABLE tailrace_queues (
    name     TEXT PRIMARY KEY,
    kind     TEXT NOT NULL CHECK (kind IN ('work', 'parking')),
    parks_in TEXT, -- set for a subscription's queue
    paused   BOOLEAN NOT NULL DEFAULT FALSE
);

CREATE TABLE tailrace_bindings (
    topic TEXT NOT NULL,
    queue TEXT NOT NULL REFERENCES tailrace_queues (name) ON DELETE CASCADE,
    PRIMARY KEY (topic, queue)
);

-- AUTOINCREMENT never reuses an id, so a late acknowledgement cannot hit another row.
CREATE TABLE tailrace_leases (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    queue      TEXT NOT NULL,
    expires_at INTEGER NOT NULL -- Unix milliseconds
);
CREATE INDEX tailrace_leases_queue ON tailrace_leases (queue);

CREATE TABLE tailrace_messages (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    queue      TEXT NOT NULL,
    due_at     INTEGER NOT NULL,           -- Unix milliseconds; 0 in a parking queue
    size       INTEGER NOT NULL,           -- of its body, in bytes
    owner      INTEGER NOT NULL DEFAULT 0, -- its lease, if that exists
    deliveries INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX tailrace_messages_due ON tailrace_messages (queue, due_at);

-- Apart from its message, so that lending one does not rewrite its payload.
CREATE TABLE tailrace_bodies (
    id       INTEGER PRIMARY KEY REFERENCES tailrace_messages (id) ON DELETE CASCADE,
    envelope TEXT NOT NULL, -- JSON: id, key, headers and properties
    payload  BLOB
);

-- One statement stores a message with its body, so no caller's transaction can commit half of one.
-- due is JSON: the due_at for each queue that gets a copy.
CREATE VIEW tailrace_sends (due, size, envelope, payload) AS SELECT NULL, NULL, NULL, NULL WHERE FALSE;
CREATE TRIGGER tailrace_send INSTEAD OF INSERT ON tailrace_sends BEGIN
    INSERT INTO tailrace_messages (queue, due_at, size) SELECT key, value, NEW.size FROM json_each(NEW.due);
    INSERT INTO tailrace_bodies (id, envelope, payload)
        SELECT id, NEW.envelope, NEW.payload FROM tailrace_messages WHERE id > last_insert_rowid() - changes() AND changes() > 0;
END;

CREATE TABLE tailrace_journal (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    queue      TEXT NOT NULL,
    written_at INTEGER NOT NULL, -- Unix milliseconds
    record     BLOB NOT NULL
);
CREATE INDEX tailrace_journal_queue ON tailrace_journal (queue, id);
