-- Format 4 adds the estimator's forecast. Its JSON columns also hold new settings, devices that
-- name their node, and a served model's config.

CREATE TABLE forecast (
    id INTEGER PRIMARY KEY, revision INTEGER NOT NULL,
    subject TEXT, objective TEXT, limits_ms JSON_TEXT, is_open_loop INTEGER, options JSON_TEXT,
    notes JSON_TEXT
);
