-- Format 3 adds what is discovered about a stack, and what the search has learnt.

ALTER TABLE target ADD COLUMN importance JSON_TEXT;

CREATE TABLE discovery (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    target_id INTEGER REFERENCES target, consumer TEXT, spec JSON_TEXT, listed JSON_TEXT,
    facts JSON_TEXT, is_tuned INTEGER, note TEXT
);
CREATE INDEX discovery_by_revision ON discovery (revision);
