-- Format 1. Each table holds one class of records.py, a column per field; columns of type
-- JSON_TEXT hold JSON. `revision` grows with every write, so a reader fetches only what has changed.

CREATE TABLE run (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    inputs JSON_TEXT, settings JSON_TEXT, created_by TEXT, created_at REAL, environment JSON_TEXT,
    roof JSON_TEXT, paused INTEGER, ending TEXT, failure TEXT, refusal TEXT, elapsed_s REAL
);
CREATE TABLE target (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    paused INTEGER, pruned INTEGER, pinned INTEGER,
    family TEXT, spec JSON_TEXT, name TEXT, source TEXT, objective TEXT, maximize INTEGER,
    device_count INTEGER, state TEXT, failure TEXT, spent_s REAL, search_ended_by TEXT,
    cost JSON_TEXT, profiled_us REAL, recoverable_us REAL
);
CREATE TABLE trial (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    paused INTEGER, pruned INTEGER, pinned INTEGER,
    target_id INTEGER REFERENCES target, provider TEXT, params JSON_TEXT, is_baseline INTEGER,
    state TEXT, failure_kind TEXT, failure TEXT, error REAL, results JSON_TEXT, origin TEXT,
    bundle INTEGER, executions INTEGER, disturbed JSON_TEXT, times_disturbed JSON_TEXT
);
CREATE TABLE measurement (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    trial_id INTEGER REFERENCES trial, stage TEXT, load REAL, repeat INTEGER, metrics JSON_TEXT,
    samples JSON_TEXT, conditions JSON_TEXT, devices JSON_TEXT, disturbance TEXT, origin TEXT,
    taken_at REAL
);
CREATE TABLE verdict (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    trial_id INTEGER REFERENCES trial, outcome TEXT, speedup REAL, speedup_low REAL,
    speedup_high REAL, value REAL, baseline_value REAL, pairs INTEGER, repeat INTEGER, alpha REAL
);
CREATE TABLE rule (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    conditions JSON_TEXT, target_id INTEGER REFERENCES target, pruned INTEGER
);
CREATE TABLE action (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    verb TEXT, subject_kind TEXT, subject_id INTEGER, before JSON_TEXT, undone INTEGER,
    taken_at REAL
);
CREATE TABLE event (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    text TEXT, level TEXT, taken_at REAL
);
CREATE TABLE profile (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    source TEXT, roof JSON_TEXT, total_us REAL, steps INTEGER, min_share REAL, rows JSON_TEXT,
    notes JSON_TEXT
);
CREATE TABLE reading (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    device INTEGER, name TEXT, source TEXT, metrics JSON_TEXT, other_processes JSON_TEXT,
    disturbance TEXT, taken_at REAL
);

CREATE INDEX target_by_revision ON target (revision);
CREATE INDEX trial_by_revision ON trial (revision);
CREATE INDEX measurement_by_trial ON measurement (trial_id);
