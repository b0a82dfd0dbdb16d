-- Format 2 adds servers.

ALTER TABLE target ADD COLUMN server JSON_TEXT;
ALTER TABLE trial ADD COLUMN reason TEXT;
ALTER TABLE trial ADD COLUMN by_operator INTEGER DEFAULT 0;
ALTER TABLE measurement ADD COLUMN requests JSON_TEXT;
ALTER TABLE verdict ADD COLUMN metric TEXT;
ALTER TABLE verdict ADD COLUMN load REAL;
ALTER TABLE verdict ADD COLUMN baseline_load REAL;
ALTER TABLE verdict ADD COLUMN note TEXT;

CREATE TABLE launch (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    trial_id INTEGER REFERENCES trial, stage TEXT, repeat INTEGER,
    rival_id INTEGER REFERENCES trial, state TEXT, activity TEXT, command JSON_TEXT, gpus INTEGER,
    version TEXT, start_s REAL, wall_s REAL, results JSON_TEXT, cut TEXT, cause TEXT, failure TEXT,
    memory_returned INTEGER, log_tail TEXT, started_at REAL
);
CREATE INDEX launch_by_revision ON launch (revision);
