CREATE TABLE IF NOT EXISTS tailrace_once_v1 (
  subscription TEXT NOT NULL,
  id TEXT NOT NULL,
  -- Who is handling the message. It is empty once that has succeeded.
  holder TEXT NOT NULL,
  -- Unix milliseconds, on the database's clock.
  expires BIGINT NOT NULL,
  PRIMARY KEY (subscription, id)
);
CREATE INDEX IF NOT EXISTS tailrace_once_v1_expires ON tailrace_once_v1 (expires);
