-- Format 5 adds what makes a server's winner safe to export: its answers, the trials that leave out
-- its idle settings, and the figures that a verdict came from. A server's JSON also holds its
-- config file's flags and the limits that it reported.

ALTER TABLE launch ADD COLUMN answers JSON_TEXT;
ALTER TABLE trial ADD COLUMN answers TEXT;
ALTER TABLE trial ADD COLUMN trimmed_from INTEGER REFERENCES trial;
ALTER TABLE trial ADD COLUMN trimmed_to INTEGER REFERENCES trial;
ALTER TABLE trial ADD COLUMN retries INTEGER DEFAULT 0;
ALTER TABLE verdict ADD COLUMN metrics JSON_TEXT;
ALTER TABLE verdict ADD COLUMN baseline_metrics JSON_TEXT;
ALTER TABLE checklaunch ADD COLUMN cause TEXT;

-- It also adds the accuracy gate's scores and verdicts. The gate itself is in the server's JSON.
ALTER TABLE launch ADD COLUMN score JSON_TEXT;
ALTER TABLE checklaunch ADD COLUMN score JSON_TEXT;
ALTER TABLE trial ADD COLUMN is_gated INTEGER DEFAULT 0;
ALTER TABLE trial ADD COLUMN accuracy JSON_TEXT;
ALTER TABLE change ADD COLUMN accuracy JSON_TEXT;
ALTER TABLE verdict ADD COLUMN accuracy JSON_TEXT;

-- It also marks the trials that were measured in another launch's running server.
ALTER TABLE launch ADD COLUMN host_id INTEGER REFERENCES launch;
ALTER TABLE launch ADD COLUMN has_plug_in INTEGER DEFAULT 0;
ALTER TABLE launch ADD COLUMN live_settings JSON_TEXT;
