-- Format 4 adds the estimator's forecast, and the records of `optimize`. Its JSON columns also hold
-- new settings, devices that name their node, and a served model's config.

CREATE TABLE forecast (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    subject TEXT, objective TEXT, limits_ms JSON_TEXT, is_open_loop INTEGER, options JSON_TEXT,
    notes JSON_TEXT
);

CREATE TABLE phase (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    name TEXT, state TEXT, budget_s REAL, spent_s REAL, note TEXT, attempt INTEGER,
    is_skipped_by_operator INTEGER, was_short_of_time INTEGER, facts JSON_TEXT, verdict JSON_TEXT,
    activity TEXT
);

CREATE TABLE change (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    name TEXT, source TEXT, params JSON_TEXT, files TEXT, signs JSON_TEXT, projected REAL,
    state TEXT, reason TEXT, answers TEXT, use TEXT, verdict JSON_TEXT
);

CREATE TABLE checklaunch (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    attempt INTEGER, stage TEXT, change_ids JSON_TEXT, repeat INTEGER, gpus INTEGER, version TEXT,
    results JSON_TEXT, answers JSON_TEXT, signs_seen JSON_TEXT, failure TEXT, wall_s REAL,
    ended_at REAL
);
CREATE INDEX checklaunch_revision ON checklaunch (revision);
